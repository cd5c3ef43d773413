import json

from gateway.api.body import decode
from gateway.api.responses.body import Body
from gateway.text.conversation import Message, Thinking, ToolCall


def read(items="Hi", **fields):
    body = decode(json.dumps({"input": items} | fields).encode(), Body)
    return body.request(body.toolbox()).prompts[0]


def function(name, **fields):
    return {"type": "function", "name": name} | fields


SKY = {"type": "namespace", "name": "sky", "tools": [function("weather")]}


def test_the_items_of_one_reply_are_one_turn():
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]},
        {"type": "message", "role": "user", "content": "Hi"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "web_search_call", "id": "ws_1"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
        {"type": "function_call", "call_id": "a", "namespace": "n", "name": "f", "arguments": ""},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": 'é"'},
        {"type": "function_call_output", "call_id": "a", "output": "Sun"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": []},
    ]
    calls = [ToolCall("a", "n__f", ""), ToolCall("b", "patch", '{"input": "é\\""}')]
    assert read(items, instructions="You are Codex.").messages == [
        Message("system", "You are Codex."),
        Message("system", "Be brief."),
        Message("user", "Hi"),
        Message("assistant", "Looking.", reasoning="Hm", tool_calls=calls),
        Message("tool", "Sun", tool_call_id="a"),
        Message("tool", "", tool_call_id="b"),
    ]


def test_tools_are_flattened_added_to_by_items_and_skipped_if_hosted():
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "patch"'}
    more = [{"type": "custom", "name": "patch", "format": grammar}, function("a", strict=True)]
    items = [{"type": "additional_tools", "tools": more}, {"role": "user", "content": "Hi"}]
    a, weather, patch = read(items, tools=[function("a"), {"type": "web_search"}, SKY]).tools
    assert (a.strict, weather.name, weather.strict) == (True, "sky__weather", False)
    assert 'start: "patch"' in patch.schema["properties"]["input"]["description"]


def test_a_choice_finds_its_tool_inside_a_namespace():
    tools = [function("a"), SKY]
    assert read(tools=tools, tool_choice=function("weather")).tool_name == "sky__weather"
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [function("weather")]}
    conversation = read(tools=tools, tool_choice=allowed)
    assert [tool.name for tool in conversation.tools] == ["sky__weather"]
    assert conversation.tool_choice == "required"


def test_the_switches_are_passed_on():
    conversation = read(
        reasoning={"effort": "low", "max_tokens": 64, "summary": "auto"},
        parallel_tool_calls=False,
        text={"format": {"type": "json_object"}, "verbosity": "low"},
    )
    assert conversation.thinking == Thinking(None, "low", 64)
    assert (conversation.parallel_calls, conversation.output) == (False, {"type": "object"})
