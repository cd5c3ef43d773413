"""LFM's calls, as a Python list: `[name(key='value'), other()]`.

Python's own parser won't do, because some templates write a string's newlines raw.
"""

from gateway.text.conversation import NAME
from gateway.text.reader import Reader
from gateway.text.scanner import Malformed, Reading
from gateway.text.tools import values
from gateway.text.tools.format import Format

_CLOSER = "<|tool_call_end|>"


class Pythonic(Format):
    name = "pythonic"
    signature = r"<\|tool_call_start\|>\s*\[probe\("
    opener = "<|tool_call_start|>"
    inner = (_CLOSER,)
    enforceable = False

    def read_call(self, reader: Reader) -> Reading[None]:
        yield from reader.expect("[")
        yield from reader.blank()
        yield from _read_one(reader)
        while (yield from values.more(reader, "]", first=False)):
            yield from _read_one(reader)
        yield from reader.blank()
        yield from reader.take(_CLOSER)


def _read_one(reader: Reader) -> Reading[None]:
    reader.begin((yield from reader.span(NAME)))
    yield from reader.expect("(")
    lead = "{"
    while (yield from values.more(reader, ")", first=lead == "{")):
        if not (key := (yield from reader.span(NAME))):
            raise Malformed
        yield from reader.expect("=")
        reader.write(f"{lead}{values.quoted(key)}: ")
        lead = ", "
        yield from values.copy_value(reader, reader.write, 1)
    reader.write("{}" if lead == "{" else "}")
    reader.end()
