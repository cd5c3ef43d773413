"""A real gateway process, on a free port and with a home of its own."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil


def wait_for(condition, timeout=120):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {condition}"
        time.sleep(0.02)
    return value


def environment(home, **extra):
    """This process's environment, without the Rootstock settings of whoever runs the tests."""
    kept = {key: value for key, value in os.environ.items() if not key.startswith("ROOTSTOCK_")}
    return kept | {"ROOTSTOCK_HOME": str(home)} | extra


def sse_data(response):
    """The payloads of a stream's `data:` lines: JSON parsed, and "[DONE]" as it is."""
    for line in response.iter_lines():
        if line.startswith("data: "):
            yield "[DONE]" if line == "data: [DONE]" else json.loads(line.removeprefix("data: "))


class Gateway:
    """`with Gateway(f"tiny={folder}", "--max-context", 512) as gateway:` runs `gateway serve`.

    It is listening on entry, though its models may still be loading: requests wait for them, and
    so does `wait_ready`. `http` is an httpx client, and `openai` the official one.
    """

    def __init__(self, *arguments, home=None, port=0, api_key=None, env=None, program=None):
        self._scratch = tempfile.TemporaryDirectory(prefix="rootstock-")
        self.home = Path(home or self._scratch.name)
        self.env = environment(self.home, **(env or {}))
        if api_key:
            self.env["ROOTSTOCK_API_KEY"] = api_key
        self._api_key = api_key
        self._log = Path(self._scratch.name) / "output.log"
        program = program or [sys.executable, "-P", "-m", "gateway"]
        self._command = [*program, "serve", "--port", str(port), *map(str, arguments)]

    def __enter__(self):
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                self._command,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,  # as a shell would, so that a test can send it a Ctrl-C
            )
        try:
            self.url = wait_for(self._address, timeout=280)  # it may have a model to download
        except BaseException:
            self.stop()
            self._scratch.cleanup()
            raise
        self.port = int(self.url.rpartition(":")[2])
        headers = {"authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=self._api_key or "unused",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        return self

    def __exit__(self, *_):
        self.http.close()
        self.openai.close()
        self.stop()
        print(self.log)  # pytest shows it if the test failed
        self._scratch.cleanup()

    @property
    def log(self):
        """All that the gateway and its workers have written."""
        return self._log.read_text(errors="replace")

    def status(self):
        return self.http.get("/status").raise_for_status().json()

    def worker(self, model):
        """The model's entry in /status, or None."""
        return next((each for each in self.status()["workers"] if each["model"] == model), None)

    def wait_ready(self, model):
        def ready():
            worker = self.worker(model)
            assert not worker or worker["state"] != "failed", self.log
            return worker and worker["state"] == "ready" and worker

        return wait_for(ready)

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.process.terminate()
        try:
            return self.process.wait(30)
        except subprocess.TimeoutExpired:
            for child in psutil.Process(self.process.pid).children():
                child.kill()
            self.process.kill()
            self.process.wait()
            raise

    def _address(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"listening on (http://\S+:\d+)\n", self.log)
        return found and found[1]
