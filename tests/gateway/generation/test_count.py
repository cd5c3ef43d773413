"""Counting a prompt, with the test playing the worker."""

import json
from contextlib import closing
from http.client import HTTPConnection

import pytest

from protocol.frames import Cancel
from tests.support.gateway import wait_for
from tests.support.stand_in import StandIn
from tests.support.vision import write_vision_model

ROUTE = "/v1/messages/count_tokens"
IMAGE = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}


@pytest.fixture
def worker(gateway, tmp_path):
    with StandIn(gateway, "counted", write_vision_model(tmp_path, "qwen3_5")) as worker:
        yield worker
    wait_for(lambda: not gateway.worker("counted"))


def body(content):
    return {"model": "counted", "messages": [{"role": "user", "content": content}]}


def test_text_is_counted_while_the_weights_load(gateway, worker):
    worker.send(worker.hello)
    wait_for(lambda: gateway.worker("counted"))
    short, long = (gateway.http.post(ROUTE, json=body(text)).json() for text in ("a", "a b c"))
    assert 0 < short["input_tokens"] < long["input_tokens"]
    assert gateway.worker("counted")["state"] == "loading"


def test_a_client_that_leaves_cancels_the_count_of_its_images(gateway, worker):
    worker.register()
    with closing(HTTPConnection("127.0.0.1", gateway.port)) as client:
        client.request("POST", ROUTE, json.dumps(body([IMAGE])))
        request = worker.receive()
    assert worker.receive() == Cancel(request.id)
