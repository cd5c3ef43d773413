"""`POST /v1/chat/completions`."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response

from gateway.api import openai
from gateway.api.body import read
from gateway.api.openai import Json, refuse
from gateway.api.reply import Reply
from gateway.errors import Invalid, Unsupported, quote
from gateway.generation.events import Candidate, Text
from gateway.text.conversation import Conversation, Message


class Part(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class Turn(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None


class Body(openai.Body, kw_only=True):
    messages: Annotated[list[Turn], Meta(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: openai.TopLogprobs | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    tools: list[Any] | None = None
    tool_choice: str | Json | None = None
    functions: list[Any] | None = None
    modalities: list[str] | None = None
    audio: Json | None = None
    web_search_options: Json | None = None


async def create(http: Request) -> Response:
    body = await read(http, Body)
    refuse(
        tools=body.tools and body.tool_choice != "none",
        tool_choice=body.tool_choice not in (None, "none", "auto"),
        functions=body.functions,
        modalities=body.modalities not in (None, [], ["text"]),
        audio=body.audio,
        web_search_options=body.web_search_options is not None,
    )
    if body.top_logprobs and not body.logprobs:
        raise Invalid("`top_logprobs` needs `logprobs: true`", param="top_logprobs")
    variables = {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
    conversation = Conversation(
        [_message(turn) for turn in body.messages], variables | (body.chat_template_kwargs or {})
    )
    request = body.request([conversation], (body.top_logprobs or 0) if body.logprobs else None)
    return Reply(request, ChatCompletion(body), stream=bool(body.stream))


def _message(turn: Turn) -> Message:
    refuse(tool_calls=turn.tool_calls)
    content = turn.content
    if content is None and turn.role != "assistant":
        raise Invalid(f"a {turn.role} message needs `content`", param="messages")
    if isinstance(content, list):
        content = "".join(map(_text, content))
    return Message("system" if turn.role == "developer" else turn.role, content or "", turn.name)


def _text(part: Part) -> str:
    if part.type not in ("text", "refusal"):
        raise Unsupported(
            f"content of type {quote(part.type)} is not supported; send text", param="messages"
        )
    text = part.text if part.type == "text" else part.refusal
    if text is None:
        raise Invalid(f"a {part.type} part needs `{part.type}`", param="messages")
    return text


class ChatCompletion(openai.Completion):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Body) -> None:
        super().__init__(body)
        self._with_logprobs = body.logprobs
        self._begun: set[int] = set()

    def choice(self, text: Text, reason: str) -> Json:
        return {
            "index": text.choice,
            "message": {"role": "assistant", "content": text.text, "refusal": None},
            "logprobs": _logprobs(text) if self._with_logprobs else None,
            "finish_reason": reason,
        }

    def delta(self, text: Text, reason: str | None) -> Json:
        delta = {} if reason else {"content": text.text}
        if text.choice not in self._begun:
            self._begun.add(text.choice)
            delta = {"role": "assistant", "content": text.text}
        return {
            "index": text.choice,
            "delta": delta,
            "logprobs": _logprobs(text) if text.logprobs else None,
            "finish_reason": reason,
        }


def _logprobs(text: Text) -> Json:
    content = [
        _candidate(entry.chosen) | {"top_logprobs": [_candidate(other) for other in entry.top]}
        for entry in text.logprobs
    ]
    return {"content": content, "refusal": None}


def _candidate(candidate: Candidate) -> Json:
    return {"token": candidate.text, "logprob": candidate.logprob, "bytes": list(candidate.piece)}
