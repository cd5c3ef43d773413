"""What particular chat-completions clients depend on."""

from tests.support.dialects import CITY
from tests.support.gateway import sse_data

CHAT = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


def user(text):
    return {"role": "user", "content": text}


def chunks(gateway, *messages):
    sent = {"messages": messages, "tools": TOOLS, "stream": True}
    response = gateway.http.post(CHAT, json=sent | {"stream_options": {"include_usage": True}})
    return [*sse_data(response)][:-1]


def test_zed_gets_an_index_on_every_call_delta_and_no_empty_counts(agent_gateway):
    *deltas, last = chunks(agent_gateway, user("both"))
    calls = [call for each in deltas for call in each["choices"][0]["delta"].get("tool_calls", [])]
    assert {call["index"] for call in calls} == {0, 1}
    assert not any("usage" in each for each in deltas)
    groups = [
        each.values() if isinstance(each, dict) else [each] for each in last["usage"].values()
    ]
    assert {type(count) for group in groups for count in group} == {int}


def test_opencodes_reasoning_goes_both_ways_and_its_second_turn_is_cached(agent_gateway):
    start = [{"role": "system", "content": "You are opencode. " * 100}, user("call")]
    *deltas, _ = (each["choices"] for each in chunks(agent_gateway, *start))
    thought = "".join(choice["delta"].get("reasoning_content") or "" for (choice,) in deltas)
    assert (thought, deltas[-1][0]["finish_reason"]) == ("I need a tool.", "tool_calls")

    def usage(**reply):
        result = {"role": "tool", "tool_call_id": "a", "content": "Sun"}
        return chunks(agent_gateway, *start, {"role": "assistant"} | reply, result)[-1]["usage"]

    second = usage(reasoning_content=thought)
    assert second["prompt_tokens_details"]["cached_tokens"] > 0.9 * second["prompt_tokens"]
    assert second["prompt_tokens"] > usage()["prompt_tokens"] + len(thought)


def test_open_webuis_side_requests_neither_block_a_chat_nor_evict_it(agent_gateway):
    http, chat = agent_gateway.http, {"messages": [user("Tell me of Oslo. " * 60)]}
    http.post(CHAT, json=chat).raise_for_status()
    http.post(CHAT, json={"messages": [user("Generate tags. " * 60)]}).raise_for_status()
    title = {"messages": [user("Generate a title.")], "ignore_eos": True, "stream": True}
    title["logit_bias"] = {40: 100}  # so that it has text, and never ends
    with http.stream("POST", CHAT, json=title):
        usage = http.post(CHAT, json=chat).json()["usage"]
        assert agent_gateway.worker("org/agent")["admitted"] == 1
    assert usage["prompt_tokens_details"]["cached_tokens"] > 0.9 * usage["prompt_tokens"]
