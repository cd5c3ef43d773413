import re
import signal

import pytest

from tests.support.gateway import Gateway, sse_data, wait_for

SECRET = "the eagle lands at dawn, by the old mill"
MESSAGES = [{"role": "user", "content": SECRET}]
DIALECTS = {
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 3},
    "/v1/completions": {"prompt": SECRET, "max_tokens": 3},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 3},
    "/v1/responses": {"input": SECRET, "max_output_tokens": 3},
}
GREEDY = {"model": "tiny", "temperature": 0}


def logged(gateway, response):
    """The start of the response's one line, and its fields."""
    pattern = rf"(\S+ \S+ \d+ \w+) (id={response.headers['x-request-id']} .*)"
    ((start, fields),) = wait_for(lambda: re.findall(pattern, gateway.log))
    return start, dict(field.split("=") for field in fields.split())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", DIALECTS)
def test_a_reply_its_headers_and_its_line_share_an_id(gateway, route, stream):
    response = gateway.http.post(route, json=DIALECTS[route] | GREEDY | {"stream": stream})
    reply = next(sse_data(response)) if stream else response.json()
    reply = reply.get("message") or reply.get("response") or reply
    start, fields = logged(gateway, response)
    assert start == f"POST {route} 200 ok"
    assert reply["id"] == response.headers["request-id"] == fields["id"]
    assert (fields["model"], fields["output"]) == ('"tiny"', "3")
    wait, first, total = (float(fields[name][:-1]) for name in ("wait", "first_token", "total"))
    assert wait < first <= total
    assert "eagle" not in gateway.log


def test_the_line_counts_as_the_usage_does(gateway):
    for _ in range(2):
        response = gateway.http.post("/v1/completions", json=DIALECTS["/v1/completions"] | GREEDY)
    usage, (_, fields) = response.json()["usage"], logged(gateway, response)
    assert int(fields["prompt"]) == usage["prompt_tokens"] == len(SECRET)
    assert int(fields["cached"]) == usage["prompt_tokens_details"]["cached_tokens"] == 32


def test_a_refusal_is_logged_by_its_code_without_the_clients_words(gateway):
    response = gateway.http.post("/v1/completions", json={"model": SECRET, "prompt": "a"})
    start, fields = logged(gateway, response)
    assert start == "POST /v1/completions 404 model_not_found"
    assert fields.keys() == {"id", "total"}
    start, _ = logged(gateway, gateway.http.get(f"/v1/models/{SECRET}"))
    assert start == "GET /v1/models/... 404 model_not_found"
    assert "eagle" not in gateway.log


def test_a_path_can_neither_forge_a_line_nor_flood_one(gateway):
    start, _ = logged(gateway, gateway.http.get(f"/a%0A%1B[2J%20{'b' * 5000}?key=eagle"))
    assert re.fullmatch(r"GET /a%0A%1B%5B2J%20b{1,120} 404 unknown_url", start)


def test_a_client_that_leaves_is_logged_with_what_it_cost(gateway):
    body = GREEDY | {"prompt": "a", "ignore_eos": True, "stream": True}
    with gateway.http.stream("POST", "/v1/completions", json=body) as response:
        next(sse_data(response))
    start, fields = logged(gateway, response)
    assert start.endswith("200 cancelled")
    assert 0 < int(fields["output"]) < 4000


def test_a_failure_after_the_status_is_still_the_outcome(tiny):
    body = GREEDY | {"prompt": "a", "ignore_eos": True, "stream": True}
    with (
        Gateway(f"tiny={tiny}") as gateway,
        gateway.http.stream("POST", "/v1/completions", json=body) as response,
    ):
        next(events := sse_data(response))
        gateway.process.terminate()
        gateway.process.send_signal(signal.SIGINT)  # a second signal ends replies at once
        assert "error" in list(events)[-2]
        assert logged(gateway, response)[0].endswith("200 model_unavailable")


def test_polls_are_not_logged(gateway):
    polled = gateway.http.get("/status").headers["x-request-id"]
    logged(gateway, gateway.http.get("/later"))
    assert polled not in gateway.log
