"""JSON between tags, as Qwen and Hermes write it, and as a model with no format is asked to."""

import re
from dataclasses import replace

from gateway.text.conversation import Conversation, Message, Tool
from gateway.text.lark import Lark
from gateway.text.reader import Reader
from gateway.text.scanner import Reading
from gateway.text.tools.envelope import envelope_rule, read_envelope
from gateway.text.tools.format import Format
from gateway.text.tools.values import quoted

_SURPLUS = re.compile(r"[\s}]*")
_INSTRUCTIONS = """\
You can call these tools:
{tools}

To call one, write this, and then stop and wait for its result:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
If you need no tool, just answer."""


class Hermes(Format):
    name = "hermes"
    signature = r'<tool_call>\s*\{[^<]*"name": ?"probe"'
    opener = "<tool_call>"
    inner = ("</tool_call>",)
    handovers = ("<tool_response>",)

    def read_call(self, reader: Reader) -> Reading[None]:
        yield from read_envelope(reader)
        yield from reader.span(_SURPLUS)
        yield from reader.take("</tool_call>")

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        closer = lark.literal("</tool_call>")
        return f"{lark.BLANK} {envelope_rule(lark, tool)} {lark.BLANK} {closer}"


class Plain(Hermes):
    """Tools, calls and results all become ordinary text, so any template can render them."""

    name = "plain"
    signature = Format.signature

    def adapt(self, conversation: Conversation) -> Conversation:
        messages: list[Message] = []
        results: list[str] = []  # and the user's words after them: some templates need alternation
        for message in conversation.messages:
            if message.role == "tool":
                results.append(f"<tool_response>\n{message.content}\n</tool_response>")
            elif results and message.role == "user":
                results.append(message.content)
            else:
                messages += [*_spoken(results), _with_calls_as_text(message)]
                results = []
        messages += _spoken(results)
        if conversation.tools:
            tools = "\n".join(quoted(tool.declaration) for tool in conversation.tools)
            system = [messages.pop(0).content] if messages and messages[0].role == "system" else []
            system.append(_INSTRUCTIONS.format(tools=tools))
            messages.insert(0, Message("system", "\n\n".join(system)))
        return replace(
            conversation, messages=messages, tools=(), tool_choice="auto", tool_name=None
        )


def _spoken(results: list[str]) -> list[Message]:
    return [Message("user", "\n".join(results))] if results else []


def _with_calls_as_text(message: Message) -> Message:
    calls = [
        f"<tool_call>\n{quoted({'name': call.name, 'arguments': call.parsed})}\n</tool_call>"
        for call in message.tool_calls
    ]
    content = "\n".join(filter(None, [message.content, *calls]))
    return replace(message, content=content, tool_calls=())
