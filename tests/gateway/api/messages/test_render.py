import json

import anthropic
import msgspec
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from hypothesis import given, settings

from gateway.api.messages.render import MessageRenderer
from gateway.errors import Unavailable
from gateway.generation.events import Started, Text
from tests.support.dialects import collected, named_events, replaying, replies, strictly


def through_the_sdk(stream):
    with (
        anthropic.Anthropic(
            base_url="http://127.0.0.1", api_key="unused", http_client=replaying(stream)
        ) as client,
        client.messages.stream(model="puppet", max_tokens=9, messages=[]) as events,
    ):
        return events.get_final_message()


def meaning(block):
    if block.type == "tool_use":
        return block.name, block.input["input"]
    return ("text", block.text) if block.type == "text" else ("reasoning", block.thinking)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(replies())
def test_however_a_reply_is_split_or_cut_streamed_equals_whole(case):
    meant, reply = case
    whole = json.loads(msgspec.json.encode(MessageRenderer().whole(collected(reply))))
    assert [*map(meaning, strictly(Message, whole).content)] == meant

    stream = b"".join(map(MessageRenderer().event, reply))
    events = named_events(stream)
    events.remove({"type": "ping"})
    events = [strictly(RawMessageStreamEvent, event) for event in events]
    stopped = [event.index for event in events if event.type == "content_block_stop"]
    streamed = through_the_sdk(stream).to_dict(exclude_none=True)
    streamed["content"] = [streamed["content"][index] for index in stopped]
    assert streamed | {"id": whole["id"]} == {k: v for k, v in whole.items() if v is not None}


def test_a_failure_in_mid_stream_raises_in_the_sdk():
    renderer = MessageRenderer()
    begun = b"".join(map(renderer.event, [Started("puppet", 1), Text(0, "Hel")]))
    with pytest.raises(anthropic.APIStatusError) as caught:
        through_the_sdk(begun + renderer.error(Unavailable("it has gone")))
    assert caught.value.body["error"] == {"type": "api_error", "message": "it has gone"}
