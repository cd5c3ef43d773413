"""The one event stream.

`Started` comes first and `Usage` last. Between them each choice has any number of `Text` and then
one `Finished`. A failure is a `RequestError` raised in place of the next event.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct


class Candidate(Struct):
    piece: bytes  # may be a part of a character
    logprob: float

    @property
    def text(self) -> str:
        return self.piece.decode(errors="replace")


class TokenLogprobs(Struct):
    chosen: Candidate
    top: list[Candidate]
    offset: int  # of the token in the choice's text, in characters


class Started(Struct):
    model: str
    prompt_tokens: int


class Waiting(Struct):
    """Nothing has happened for a while, and the client should be told that we are still here."""


class Text(Struct):
    choice: int
    text: str
    logprobs: Sequence[TokenLogprobs] = ()


class Finished(Struct):
    choice: int
    reason: Literal["stop", "length"]
    stop: str | None = None  # the stop string, if one ended it


class Usage(Struct):
    prompt_tokens: int  # cached ones included
    cached_tokens: int
    completion_tokens: int


Event = Started | Waiting | Text | Finished | Usage
