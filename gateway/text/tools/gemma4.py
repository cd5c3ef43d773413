"""Gemma 4's calls: `call:name{key:value}`, with a special token for the quotes of a string."""

from dataclasses import replace

from gateway.text.conversation import Conversation, Tool
from gateway.text.lark import Lark
from gateway.text.reader import NAME, Reader
from gateway.text.scanner import Reading
from gateway.text.tools import envelope, parameters
from gateway.text.tools.format import Format, text_as_reasoning
from gateway.text.tools.values import GEMMA_QUOTE

_CLOSER = "<tool_call|>"


class Gemma4(Format):
    name = "gemma4"
    signature = r"<\|tool_call>call:probe"
    opener = "<|tool_call>"
    inner = (GEMMA_QUOTE, _CLOSER)
    handovers = ("<|tool_response>",)

    def adapt(self, conversation: Conversation) -> Conversation:
        """Its templates put a message's text after the results of its calls, and end the turn."""
        return replace(conversation, messages=[*map(text_as_reasoning, conversation.messages)])

    def read_call(self, reader: Reader) -> Reading[None]:
        yield from reader.expect("call:")
        yield from envelope.read_arguments(reader, (yield from reader.span(NAME)))
        yield from reader.blank()
        yield from reader.take(_CLOSER)

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        """Nested values are held to JSON's own spelling, which the parser reads as well."""
        head, closer = lark.literal(f"call:{tool.name}"), lark.literal(_CLOSER)
        if (listed := parameters.listed(tool)) is None:
            return f"{head} {envelope.arguments_rule(lark, tool)} {closer}"
        first = later = '""'  # the remaining pairs, without and with a comma before them
        # The model knows them in the order of its template, which is alphabetical.
        for parameter, required in sorted(listed, key=lambda p: p[0].name.lower(), reverse=True):
            key = lark.literal(f"{parameter.name}:")
            pairs = lark.rule(f"{key} {parameter.rule(lark, '', GEMMA_QUOTE)} {later}")
            first = pairs if required else lark.either(pairs, first)
            later = lark.either(f'"," {pairs}', *([] if required else [later]))
        return f'{head} "{{" {first} "}}" {closer}'
