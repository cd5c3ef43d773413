"""One reply in the making: a worker's tokens in, events out."""

from collections import deque

from gateway.errors import RequestError
from gateway.fleet.model import Serving
from gateway.generation.events import Candidate, Event, Finished, Text, TokenLogprobs
from gateway.generation.request import Request
from gateway.text.conversation import Conversation
from gateway.text.detokenize import Detokenizer
from gateway.text.stops import Stops
from protocol.frames import Logprobs, Output


class Choice:
    """Knows nothing of which worker speaks, so another can take over at any token."""

    def __init__(self, index: int, request: Request, serving: Serving) -> None:
        self.index = index
        self.tokens = 0
        self.cached = 0
        self.finished = False
        self._tokenizer = serving.checkpoint.tokenizer
        self._detokenizer = Detokenizer(
            self._tokenizer,
            hidden=self._tokenizer.special_ids.union(serving.ready.eos_ids),
            opening=isinstance(request.prompts[index // request.n], Conversation),
        )
        self._stops = Stops(request.stops)
        self._decoded = 0  # characters
        self._released = 0
        self._logprobs: deque[TokenLogprobs] = deque()  # each waits for its token's text

    def advance(self, output: Output) -> list[Event]:
        if output.finish == "error":
            raise RequestError(f"the model failed on this request: {output.error}")
        if output.start != self.tokens:
            raise RequestError(f"the worker sent token {output.start}; expected {self.tokens}")
        if not self.tokens:
            self.cached = output.cached

        text = ""
        eos_at = len(output.tokens) - 1 if output.finish == "stop" else None
        for position, token in enumerate(output.tokens):
            self.tokens += 1
            if position == eos_at:
                break
            if output.logprobs:
                self._logprobs.append(self._describe(token, output.logprobs[position]))
            characters = self._detokenizer.push(token)
            self._decoded += len(characters)
            text += self._stops.push(characters)
            if self._stops.matched:
                break
        if output.finish and not self._stops.matched:
            text += self._stops.push(self._detokenizer.flush()) + self._stops.flush()

        stop = self._stops.matched
        reason = "stop" if stop else output.finish
        events = self._release(text, everything=bool(reason and not stop))
        if reason:
            self.finished = True
            events.append(Finished(self.index, reason, stop))
        return events

    def _release(self, text: str, *, everything: bool) -> list[Event]:
        self._released += len(text)
        logprobs = []
        while self._logprobs and (everything or self._logprobs[0].offset < self._released):
            logprobs.append(self._logprobs.popleft())
        return [Text(self.index, text, logprobs)] if text or logprobs else []

    def _describe(self, token: int, logprobs: Logprobs) -> TokenLogprobs:
        piece = self._tokenizer.piece
        top = [Candidate(piece(other), logprob) for other, logprob in logprobs.top]
        return TokenLogprobs(Candidate(piece(token), logprobs.chosen), top, self._decoded)
