"""A conversation to the text of a prompt, through the model's own chat template."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from os.path import commonprefix
from typing import Any

from gateway.errors import Invalid, quote
from gateway.text.conversation import Conversation, Message


class Template:
    def __init__(self, source: Any) -> None:
        """`source` is a transformers tokenizer."""
        self._source = source
        # Variables travel as keyword arguments, where these would steer transformers itself.
        self._reserved = {*inspect.signature(source.apply_chat_template).parameters}
        self._reserved |= {"self", "conversations", "messages"}
        # Templates raise on a system message that they don't expect, or drop it, or move it.
        system, user = Message("system", "<first>"), Message("user", "<second>")
        turn = [Message("assistant", "<third>"), Message("system", "<fourth>")]
        self._system_first = self._keeps([system, user])
        self._system_anywhere = self._keeps([system, user, *turn, Message("user", "<fifth>")])

    def boundaries(self, conversation: Conversation, text: str) -> tuple[int, int]:
        """Where in its rendered `text` the system prompt ends, and where the last message does.

        Later prompts tend to share this much. They rarely share the generation prompt, because
        templates drop old reasoning.
        """

        def agreement(other: Conversation) -> int:
            try:
                return len(commonprefix([text, self.render(other)]))  # noqa: RUF071 (not paths)
            except Invalid:
                return 0

        system = takewhile(lambda message: message.role == "system", conversation.messages)
        another = replace(conversation, messages=[*system, Message("user", "\x01")])
        return agreement(another), agreement(replace(conversation, generation_prompt=False))

    def render(self, conversation: Conversation) -> str:
        if not self._source.chat_template:
            raise Invalid("this model has no chat template; use /v1/completions", param="model")
        if reserved := self._reserved & conversation.variables.keys():
            raise Invalid(
                f"{min(reserved)!r} is not a template variable that a request can set",
                param="chat_template_kwargs",
            )
        if self._system_anywhere:
            try:
                return self._apply(conversation)
            except Invalid:  # it may still object to this particular order
                pass
        return self._apply(replace(conversation, messages=self._fold(conversation.messages)))

    def _fold(self, messages: Sequence[Message]) -> list[Message]:
        """Turn system messages into user text, in place: moving them would spoil the cache."""
        leading = [*takewhile(lambda m: self._system_first and m.role == "system", messages)]
        folded = [_join(leading)] if leading else []
        rest = messages[len(leading) :]
        for spoken, group in groupby(rest, lambda message: message.role in ("system", "user")):
            run = list(group)
            if spoken and any(message.role == "system" for message in run):
                run = [replace(_join(run), role="user")]  # one turn, as some demand alternation
            folded += run
        return folded

    def _keeps(self, messages: list[Message]) -> bool:
        try:
            text = self._apply(Conversation(messages))
        except Invalid:
            return False
        places = [text.find(message.content) for message in messages]
        return min(places) >= 0 and places[1:] == sorted(places[1:])

    def _apply(self, conversation: Conversation) -> str:
        turns = [
            {key: value for key, value in vars(message).items() if value or key == "content"}
            for message in conversation.messages
        ]
        try:
            return str(
                self._source.apply_chat_template(
                    turns,
                    tokenize=False,
                    add_generation_prompt=conversation.generation_prompt,
                    **conversation.variables,
                )
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise Invalid(
                f"the model's chat template refused these messages: {quote(str(error))}",
                param="messages",
            ) from error


def _join(messages: list[Message]) -> Message:
    return replace(messages[-1], content="\n\n".join(message.content for message in messages))
