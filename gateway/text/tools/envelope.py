"""A call as one JSON object, `{"name": ..., "arguments": {...}}`, which several formats wrap."""

from gateway.text.conversation import Tool
from gateway.text.lark import Lark
from gateway.text.reader import Reader
from gateway.text.scanner import Malformed, Reading
from gateway.text.tools import values


def read_arguments(reader: Reader, name: str) -> Reading[None]:
    reader.begin(name)
    yield from values.copy_object(reader, reader.write)
    reader.end()


def read_envelope(reader: Reader, *, wary: bool = False) -> Reading[None]:
    """`wary` is for an object with no marker, which may just be an answer in JSON."""
    yield from reader.expect("{")
    name = arguments = None
    calls, first = reader.calls, True
    try:
        while (yield from values.more(reader, "}", first=first)):
            first = False
            key = yield from values.read_key(reader)
            yield from reader.blank()
            if key == "name":
                name = yield from values.read_string(reader)
                if wary and name not in reader.tools:
                    raise Malformed
            elif key not in ("arguments", "parameters") or reader.calls > calls:
                if wary and key not in ("type", "id"):
                    raise Malformed
                yield from values.copy_value(reader, len)
            elif (yield from reader.peek('"')):  # JSON in a string, as in OpenAI's API
                text = yield from values.read_string(reader)
                arguments = values.repaired(text or "{}", values.copy_object)
            elif name is None:
                parts: list[str] = []
                yield from values.copy_object(reader, parts.append)
                arguments = "".join(parts)
            else:
                yield from read_arguments(reader, name)
    except Malformed:
        if reader.calls == calls:  # otherwise only the last brace is amiss
            raise
    if reader.calls == calls:
        if name is None or (wary and arguments is None):
            raise Malformed
        reader.begin(name)
        reader.write(arguments or "{}")
        reader.end()


def arguments_rule(lark: Lark, tool: Tool) -> str:
    return lark.json(tool.schema | {"type": "object"})


def envelope_rule(lark: Lark, tool: Tool, key: str = "arguments") -> str:
    head = lark.literal(f'{{"name": {values.quoted(tool.name)}, "{key}": ')
    return f'{head} {arguments_rule(lark, tool)} "}}"'
