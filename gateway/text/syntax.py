"""What one reply may look like: the parser that reads it, and the grammar that holds it to that."""

from dataclasses import dataclass

from gateway.errors import Invalid, quote
from gateway.text.conversation import Conversation, Tool
from gateway.text.lark import Lark
from gateway.text.reader import Reader
from gateway.text.reasoning import Block
from gateway.text.scanner import Reading
from gateway.text.tools.format import Format

_PROBLEM_LENGTH = 300


@dataclass(frozen=True)
class Syntax:
    conversation: Conversation
    format: Format
    block: Block | None  # None if no reasoning can come
    opened: bool = False  # whether the prompt ends inside the block

    @property
    def markers(self) -> tuple[str, ...]:
        """Special tokens are hidden from the reader, unless they are a part of one of these."""
        wanted = self.conversation.callable or self.format.frames_replies
        return (*(self.block or ()), *(self.format.markers if wanted else ()))

    def reader(self) -> Reader:
        conversation = self.conversation
        return Reader(
            self._read,
            conversation.callable,
            single=conversation.tool_name is not None or not conversation.parallel_calls,
            guided=conversation.guided,
        )

    def _read(self, reader: Reader) -> Reading[None]:
        if self.block and self.opened:
            yield from reader.think(self.block.closing)
        elif self.block and not self.format.frames_replies:
            blank = yield from reader.blank()
            if (yield from reader.take(self.block.opening)):
                yield from reader.think(self.block.closing)
            else:
                reader.say(blank)
        yield from self.format.read(reader, json_answer=self.conversation.output is not None)

    def grammar(self, lark: Lark) -> str:
        """Empty if the reply is free. Slow, so call it in a thread."""
        conversation, form = self.conversation, self.format
        if not conversation.guided:
            return ""
        if conversation.prefill and (conversation.must_call or conversation.output is not None):
            raise Invalid(
                "a reply that must be JSON or a call can't continue an assistant's message; "
                "leave one of them out",
                param="messages",
            )
        rules = [self._call(lark, tool) for tool in conversation.callable]
        call = lark.either(*rules) if rules else ""
        json_answer = conversation.output is not None
        calls = [form.calls_rule(lark, call, json_answer=json_answer)] if call else []
        if conversation.must_call:
            body = f"{lark.BLANK} {calls[0]}"
        elif conversation.output is None:
            body = form.free_rule(lark, call)
        else:
            answer = lark.json(conversation.output, indented=True)
            _check(lark.problem(answer), "the schema of the output", "response_format")
            answer = f"{lark.literal(form.before_answer)} {answer}"
            body = f"{lark.BLANK} {lark.either(answer, *calls)}"
        start = self._after_thought(lark, lark.rule(body))
        _check(lark.problem(start), "these schemas together", "tools")
        return lark.grammar(start)

    def _after_thought(self, lark: Lark, body: str) -> str:
        if not self.block:
            return body
        thought = f"{lark.through(self.block.closing)} {lark.literal(self.format.after_thought)}"
        if self.opened:
            return f"{thought} {body}"
        return f"({lark.BLANK} {lark.literal(self.block.opening)} {thought})? {body}"

    def _call(self, lark: Lark, tool: Tool) -> str:
        """A tool that isn't strict is held to its schema too, where llguidance can do that."""
        trial = lark.blank_copy()
        if problem := trial.problem(trial.json(tool.schema | {"type": "object"})):
            if tool.strict:
                _check(problem, f"the schema of the tool {quote(tool.name)}", "tools")
            tool = Tool(tool.name, schema={})
        return self.format.call_rule(lark, tool)


def _check(problem: str, subject: str, param: str) -> None:
    if problem:
        cause = problem.partition("\n")[0][:_PROBLEM_LENGTH]
        raise Invalid(f"{subject} can't be enforced: {cause}; simplify or mend it", param=param)
