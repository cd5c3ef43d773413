"""The remaining formats, through mlx-lm's parsers. Those take only whole calls, so none streams."""

import importlib
import importlib.util
import json
import sys
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from gateway.text.conversation import Conversation, Tool
from gateway.text.reader import Reader
from gateway.text.scanner import Malformed, Reading
from gateway.text.tools import values
from gateway.text.tools.format import Format, with_ids
from gateway.text.tools.parameters import Parameter

_PACKAGE = "_mlx_lm_tool_parsers"


class Borrowed(Format):
    enforceable = False

    def __init__(self, name: str, opener: str, *inner: str) -> None:
        self.name, self.opener, self.inner = name, opener, inner

    @cached_property
    def _module(self) -> ModuleType:
        """Loaded under another name, because importing `mlx_lm` itself would import MLX."""
        spec = importlib.util.find_spec("mlx_lm")
        assert spec
        assert spec.origin
        package = ModuleType(_PACKAGE)
        package.__path__ = [str(Path(spec.origin).parent / "tool_parsers")]
        sys.modules.setdefault(_PACKAGE, package)
        return importlib.import_module(f"{_PACKAGE}.{self.name}")

    @property
    def markers(self) -> tuple[str, ...]:
        return *super().markers, self._module.tool_call_end

    def adapt(self, conversation: Conversation) -> Conversation:
        if self.name != "kimi_k2":  # whose template names a call only by its id
            return conversation
        calls = [call for message in conversation.messages for call in message.tool_calls]
        ids = {call.id: f"functions.{call.name}:{index}" for index, call in enumerate(calls)}
        return with_ids(conversation, ids)

    def read_call(self, reader: Reader) -> Reading[None]:
        parts: list[str] = []
        yield from reader.until((self._module.tool_call_end,), parts.append)
        yield from reader.expect(self._module.tool_call_end)
        tools = [{"type": "function", "function": t.declaration} for t in reader.tools.values()]
        try:
            found = self._module.parse_tool_call("".join(parts), tools)
            calls = [
                _typed(reader, call) for call in (found if isinstance(found, list) else [found])
            ]
        except Exception as error:  # they raise whatever the text leads them to
            raise Malformed from error
        if not calls:
            raise Malformed
        for name, arguments in calls:
            reader.begin(name)
            reader.write(values.repaired(arguments, values.copy_object))
            reader.end()


def _typed(reader: Reader, call: dict[str, Any]) -> tuple[str, str]:
    """Some of the parsers make a number of any string that looks like one."""
    name, arguments = call["name"].strip(), call["arguments"]
    schema = reader.tools.get(name, Tool(name)).schema
    for key, value in arguments.items():
        if not isinstance(value, str) and Parameter(schema, key).types == {"string"}:
            arguments[key] = json.dumps(value)
    return name, json.dumps(arguments)
