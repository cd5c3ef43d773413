import json

import msgspec
import openai
import pytest
from hypothesis import given, settings
from openai.types.responses import Response, ResponseStreamEvent

from gateway.api.body import decode
from gateway.api.responses.body import Body
from gateway.api.responses.render import ResponseRenderer
from gateway.errors import Unavailable
from gateway.generation.events import CallArguments, CallStarted, Started, Text, Waiting
from tests.support.dialects import collected, named_events, replaying, replies, strictly

TOOLS = [{"type": "function", "name": "weather"}, {"type": "custom", "name": "apply_patch"}]


def renderer():
    body = decode(json.dumps({"input": "Hi", "tools": TOOLS}).encode(), Body)
    return ResponseRenderer(body, body.toolbox())


def through_the_sdk(stream):
    with (
        openai.OpenAI(
            base_url="http://127.0.0.1", api_key="unused", http_client=replaying(stream)
        ) as client,
        client.responses.stream(model="puppet", input="Hi") as events,
    ):
        return list(events)


def text_of(item):
    return (
        item["content"][0]["text"] if "content" in item else item.get("input") or item["arguments"]
    )


def meaning(item):
    if item["type"] == "function_call":
        return item["name"], json.loads(item["arguments"])["input"]
    return item.get("name") or item["type"].replace("message", "text"), text_of(item)


def without_ids(response):
    output = [item | {"id": ""} for item in response["output"]]
    return response | {"id": "", "created_at": 0, "output": output}


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(replies())
def test_however_a_reply_is_split_or_cut_streamed_equals_whole(case):
    meant, reply = case
    whole = json.loads(msgspec.json.encode(renderer().whole(collected(reply))))
    cut = reply[-2].reason == "length"
    assert strictly(Response, whole).status == ("incomplete" if cut else "completed")
    assert [*map(meaning, whole["output"])] == meant

    stream = b"".join(map(renderer().event, reply))
    events = named_events(stream)
    numbers = [strictly(ResponseStreamEvent, event).sequence_number for event in events]
    assert numbers == [*range(len(through_the_sdk(stream)))]
    assert events[-1]["type"] == f"response.{whole['status']}"
    streamed = events[-1]["response"]
    assert without_ids(streamed) == without_ids(whole)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == streamed["output"]
    added = [event["item"]["id"] for event in events if event["type"].endswith("item.added")]
    for item in done:
        own = [event for event in events if event.get("item_id") == item["id"]]
        assert {event["output_index"] for event in own} == {added.index(item["id"])}
        assert "".join(event.get("delta", "") for event in own) == text_of(item)


def test_waiting_is_an_event_and_not_a_comment():
    stream = b"".join(map(renderer().event, [Started("puppet", 1), Waiting()]))
    assert [event["type"] for event in named_events(stream)][2:] == ["response.in_progress"]


def test_a_failure_raises_in_the_sdk_and_fails_the_response_without_its_half_call():
    rendering = renderer()
    call = [CallStarted(0, 0, "call_0", "weather"), CallArguments(0, 0, "{")]
    stream = b"".join(map(rendering.event, [Started("puppet", 1), Text(0, "Hm"), *call]))
    stream += rendering.error(Unavailable("it has gone"))
    with pytest.raises(openai.APIError, match="it has gone"):
        through_the_sdk(stream)
    *_, failed = [strictly(ResponseStreamEvent, each, ["error"]) for each in named_events(stream)]
    assert (failed.type, failed.response.error.message) == ("response.failed", "it has gone")
    assert [item.type for item in failed.response.output] == ["message"]
