"""Models know only functions, so namespaces and free-text tools are shown to them as functions."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from msgspec import Struct

from gateway.errors import Invalid, quote
from gateway.text.conversation import Schema, Tool

_LONGEST_NAMESPACE = 256  # each of its tools repeats it
_FIELD = "input"  # the one argument of a custom tool
_OPENING = re.compile(rf'\s*\{{\s*"{_FIELD}"\s*:\s*"')
_LONGEST_OPENING = 256
_LONGEST_ESCAPE = len(r"\ud83c\udf31")
# As much of a JSON string as can be decoded now: half of a surrogate pair waits for the other.
_DECODABLE = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?![dD][89abAB])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}(?:\\u[dD][c-fC-F][0-9a-fA-F]{2}|(?=[^\\]|\\[^u]|\\u....)))*+"
)
_SURROGATE = re.compile("[\ud800-\udfff]")


class InputFormat(Struct, omit_defaults=True):
    type: str
    syntax: str | None = None
    definition: str | None = None


class ToolSpec(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    tools: "list[ToolSpec] | None" = None  # of a namespace

    @property
    def served(self) -> bool:
        """Hosted tools, such as web search, are skipped: nothing here could run them."""
        return self.type in ("function", "custom", "namespace")


@dataclass(frozen=True)
class Offered:
    tool: Tool  # as the model sees it
    name: str  # the rest is as the client does
    namespace: str | None = None
    custom: bool = False


Toolbox = dict[str, Offered]  # by the name that the model sees


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def toolbox(specs: Iterable[ToolSpec]) -> Toolbox:
    found: Toolbox = {}
    for each in _offers(specs, None):
        if found.setdefault(each.tool.name, each) is not each:
            raise Invalid(
                f"two tools are called {quote(each.tool.name)}; rename one", param="tools"
            )
    return found


def _offers(specs: Iterable[ToolSpec], namespace: str | None) -> Iterator[Offered]:
    for spec in specs:
        if not spec.served:
            continue
        if not spec.name:
            raise Invalid(f"a {spec.type} tool needs a `name`, beside its `type`", param="tools")
        name, description = flat_name(namespace, spec.name), spec.description or ""
        if spec.type == "namespace":
            if len(name) > _LONGEST_NAMESPACE:
                raise Invalid(
                    f"a namespace's name is over {_LONGEST_NAMESPACE} characters; shorten it",
                    param="tools",
                )
            yield from _offers(spec.tools or (), name)
        elif spec.type == "custom":
            yield Offered(Tool(name, description, _free_text(spec)), spec.name, namespace, True)
        else:
            schema = spec.parameters or Tool(name).schema
            yield Offered(Tool(name, description, schema, bool(spec.strict)), spec.name, namespace)


def _free_text(spec: ToolSpec) -> Schema:
    about = "The tool's whole input, as free text."
    if spec.format and spec.format.definition:
        about += f" It must follow this {spec.format.syntax} grammar:\n{spec.format.definition}"
    properties = {_FIELD: {"type": "string", "description": about}}
    return {"type": "object", "properties": properties, "required": [_FIELD]}


def as_arguments(free_text: str) -> str:
    return json.dumps({_FIELD: free_text}, ensure_ascii=False)


class FreeText:
    """Undoes `as_arguments` piece by piece, so that a long patch shows progress."""

    def __init__(self) -> None:
        self._head: list[str] = []  # all that has come, until the text opens
        self._head_length = 0
        self._rest: str | None = None  # from then on, what can't be decoded yet

    def push(self, arguments: str) -> str:
        if self._rest is None:
            self._head.append(arguments)
            if self._head_length > _LONGEST_OPENING:
                return ""
            self._head_length += len(arguments)
            head = "".join(self._head)
            if not (opening := _OPENING.match(head, endpos=_LONGEST_OPENING)):
                return ""
            self._rest, arguments = "", head[opening.end() :]
        if len(self._rest) > _LONGEST_ESCAPE:  # the text has closed, or is broken
            return ""
        text = self._rest + arguments
        decodable = _DECODABLE.match(text)
        assert decodable
        self._rest = text[decodable.end() :]
        return _whole_characters(json.loads(f'"{decodable[0]}"', strict=False))

    def flush(self) -> str:
        """The text of a call that has ended, if the model put it in another place."""
        if self._rest is not None:
            return ""
        arguments = "".join(self._head)
        try:
            fields = json.loads(arguments, strict=False)
        except (ValueError, RecursionError):  # as for a number of 5,000 digits
            return arguments
        text = fields.get(_FIELD, next(iter(fields.values())) if len(fields) == 1 else None)
        return _whole_characters(text) if isinstance(text, str) else arguments


def _whole_characters(text: str) -> str:
    return _SURROGATE.sub("\ufffd", text)
