import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import openai
import psutil
import pytest

from tests.support.gateway import Gateway, environment, wait_for

ENDLESS = {"prompt": "a", "stream": True, "extra_body": {"ignore_eos": True}}


def test_a_broken_model_fails_alone_and_a_killed_worker_is_replaced(tiny, tmp_path):
    broken = shutil.copytree(tiny, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut")
    with Gateway(f"tiny={tiny}", f"broken={broken}", "--max-context", 3000) as gateway:
        complete = gateway.openai.completions.create
        with pytest.raises(openai.InternalServerError, match="broken can't be served"):
            complete(model="broken", prompt="a")
        assert gateway.worker("broken")["state"] == "failed"

        with complete(model="tiny", max_tokens=300, **ENDLESS) as stream:
            first = gateway.worker("tiny")
            os.kill(first["pid"], signal.SIGKILL)
            assert list(stream)[-1].choices[0].finish_reason == "length"
        assert gateway.worker("broken")["restarts"] == 0
        assert first["context"] == 3000

        second = psutil.Process(gateway.worker("tiny")["pid"])
        gateway.process.kill()
        wait_for(lambda: not second.is_running() or second.status() == psutil.STATUS_ZOMBIE, 10)


def test_ctrl_c_lets_replies_finish_and_a_second_ends_the_rest_with_an_error(tiny):
    with Gateway(tiny) as gateway:
        complete = gateway.openai.completions.create
        with (
            complete(model=str(tiny), **ENDLESS) as long,
            complete(model=str(tiny), max_tokens=100, **ENDLESS) as short,
        ):
            worker = gateway.worker(str(tiny))["pid"]
            os.killpg(gateway.process.pid, signal.SIGINT)
            assert list(short)[-1].choices[0].finish_reason == "length"
            os.killpg(gateway.process.pid, signal.SIGINT)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(long)
        assert gateway.process.wait(30) == 0
        assert not psutil.pid_exists(worker)
        assert "Traceback" not in gateway.log


def test_stopping_during_a_load_leaves_no_process_whatever_is_stuck(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(own))
    (folder / "own.py").write_text("import time\nprint('stuck', flush=True)\ntime.sleep(600)")
    env = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    with (
        Gateway(f"tiny={folder}", "--trust-remote-code", "--memory", "1GB", env=env) as gateway,
        socket.create_connection(("127.0.0.1", gateway.port)) as client,
    ):
        wait_for(lambda: "stuck" in gateway.log)
        client.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: 9\r\n\r\n{")
        worker = gateway.worker("tiny")
        assert worker["state"] == "loading"
        gateway.process.terminate()
        wait_for(lambda: not psutil.pid_exists(worker["pid"]))
        assert gateway.stop() == 0  # a second signal, so as not to wait for the client
        assert "Traceback" not in gateway.log


def test_a_worker_started_by_hand_joins_the_next_gateway(tiny, tmp_path):
    with Gateway("--memory", "1GB", home=tmp_path) as first:
        flags = ["--model", f"guest={tiny}", "--connect", first.status()["endpoint"]]
        with subprocess.Popen([sys.executable, "-m", "worker", *flags], env=first.env) as worker:
            try:
                first.wait_ready("guest")
                assert first.stop() == 0
                with Gateway("--memory", "1GB", home=tmp_path, port=first.port) as second:
                    assert second.wait_ready("guest")["pid"] == worker.pid
                    reply = second.openai.completions.create(
                        model="guest", prompt="a", max_tokens=1
                    )
                    assert reply.usage.completion_tokens == 1
            finally:
                worker.terminate()


def test_headers_that_never_end_lose_their_connection_and_an_idle_one_is_kept(gateway):
    request = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
    address = ("127.0.0.1", gateway.port)
    with (
        socket.create_connection(address, 30) as idle,
        socket.create_connection(address, 30) as silent,
        socket.create_connection(address, 30) as slow,
    ):
        idle.sendall(request)
        slow.sendall(request[:-2])
        assert silent.recv(1) == slow.recv(1) == b""
        idle.sendall(request.replace(b"Host", b"Connection: close\r\nHost"))
        with idle.makefile("rb") as replies:
            assert replies.read().count(b"200 OK") == 2


def test_two_gateways_share_a_home(gateway):
    with Gateway(home=gateway.home) as other:
        assert other.status()["workers"] == []
        assert other.status()["endpoint"] != gateway.status()["endpoint"]
    assert gateway.openai.completions.create(model="puppet", prompt="a").usage.total_tokens == 2


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--host", "0.0.0.0"], "--api-key"),
        (["--port", "{port}"], "choose another --port"),
        (["--api-key", ""], "empty"),
        (["--kv-memory", "lots"], "8GB"),
        (["--allow-origin", "example.com"], "http://localhost:3000"),
        (["a={tiny}", "a={tiny}"], "NAME=MODEL"),
        (["/nowhere"], "config.json"),
        (["--offline", "no-such-model"], "mlx-community/no-such-model is not downloaded"),
    ],
)
def test_a_start_that_cannot_work_says_what_to_do(gateway, tiny, tmp_path, arguments, advice):
    arguments = [argument.format(port=gateway.port, tiny=tiny) for argument in arguments]
    result = subprocess.run(
        [sys.executable, "-m", "gateway", "serve", "--port", "0", *arguments],
        env=environment(tmp_path),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert result.returncode != 0
    assert advice in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
