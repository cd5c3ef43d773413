"""Anthropic's turns and content blocks, to the messages of a conversation."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, Literal

from msgspec import Struct

from gateway.errors import Invalid, Unsupported, quote
from gateway.text import images
from gateway.text.conversation import Message, ToolCall

# Claude Code's notes to Anthropic. They change all the time, and would spoil the prefix cache.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_COUNTER = re.compile(r"\n{0,2}<total_tokens>\w{1,20} tokens left</total_tokens>")


class Source(Struct):
    type: str
    data: str | None = None
    url: str | None = None


class Block(Struct):
    """Every kind in one, so that a kind we don't serve is refused in our own words."""

    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "str | list[Block] | None" = None
    is_error: bool | None = None
    tool_name: str | None = None
    tool: "Block | None" = None
    source: Source | str | None = None
    detail: str | None = None  # of an image, as at OpenAI

    def need(self, field: str) -> Any:
        if (value := getattr(self, field)) is None:
            raise Invalid(f"a {self.type} block needs `{field}`", param="messages")
        return value

    @property
    def loads(self) -> str | None:
        """The deferred tool that this block brings into the conversation, if it does."""
        if self.type == "tool_addition" and self.tool:
            return self.tool.name
        return self.tool_name if self.type == "tool_reference" else None


Content = str | list[Block] | None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


def messages(system: Content, turns: Sequence[Turn]) -> list[Message]:
    """Neighbouring turns of one side are one turn, and a system turn is on the user's side.

    It stays in its place: at the front it would change the prefix of everything after it.
    """
    instructions = _paragraphs(map(_instruction, _blocks(system)))
    found = [Message("system", instructions)] if instructions else []
    for answers, run in groupby(turns, lambda turn: turn.role == "assistant"):
        found += (_assistant if answers else _user)(run)
    return found


def loaded_tools(turns: Sequence[Turn]) -> list[str]:
    blocks = (block for turn in turns for block in _blocks(turn.content))
    nested = (each for block in blocks for each in (block, *_blocks(block.content)))
    return [block.loads for block in nested if block.loads]


def _assistant(turns: Iterable[Turn]) -> Iterator[Message]:
    texts, thoughts, calls = [], [], []
    for block in (block for turn in turns for block in _blocks(turn.content)):
        if block.type == "thinking":
            thoughts.append(block.need("thinking"))
        elif block.type == "tool_use":
            arguments = json.dumps(block.need("input"), ensure_ascii=False)
            calls.append(ToolCall(block.need("id"), block.need("name"), arguments))
        elif block.type != "redacted_thinking":  # which only Anthropic can read
            texts.append(_text(block))
    yield Message("assistant", "".join(texts), reasoning="".join(thoughts), tool_calls=calls)


def _user(turns: Iterable[Turn]) -> Iterator[Message]:
    """Results come first, because templates expect them right after their calls.

    A system turn that follows only results joins the last. As a user's turn it would make templates
    drop the reasoning of every step since the question, and so miss the cache back to there.
    """
    texts, results, spoke = [], [], False
    for turn in turns:
        for block in _blocks(turn.content):
            if block.type == "tool_result":
                results.append(_result(block))
            else:
                spoke |= turn.role == "user"
                texts.append(_instruction(block) if turn.role == "system" else _text(block))
    text = _paragraphs(texts)
    if results and not spoke:
        results[-1] = replace(results[-1], content=_paragraphs([results[-1].content, text]))
    yield from results
    if not results or (spoke and text):
        yield Message("user", text)


def _result(block: Block) -> Message:
    text = _paragraphs(map(_text, _blocks(block.content)))
    if block.is_error:  # templates have no such flag
        text = f"Error: {text}"
    return Message("tool", text, tool_call_id=block.need("tool_use_id"))


def _instruction(block: Block) -> str:
    return _COUNTER.sub("", _BILLING.sub("", _text(block)))


def _text(block: Block) -> str:
    if block.loads:
        return f"The tool {block.loads} is now available."
    if block.type == "tool_removal" and block.tool and block.tool.name:
        return f"The tool {block.tool.name} is no longer available."
    if block.type == "image":
        source = block.need("source")
        if not isinstance(source, Source) or source.type not in ("base64", "url"):
            raise Unsupported("an image's source must be of type base64 or url", param="messages")
        url = source.url if source.type == "url" else f"data:;base64,{source.data or ''}"
        return images.mark(url, block.detail)
    if block.type != "text":
        raise Unsupported(
            f"a block of type {quote(block.type)} is not supported here; send text or images",
            param="messages",
        )
    return str(block.need("text"))


def _blocks(content: Content) -> list[Block]:
    return [Block("text", content)] if isinstance(content, str) else content or []


def _paragraphs(texts: Iterable[str]) -> str:
    return images.join(texts, "\n\n")
