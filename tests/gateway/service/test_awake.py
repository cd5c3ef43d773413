import asyncio
import os

import psutil
import pytest

from gateway.service.awake import keep_awake
from tests.support.gateway import wait_for


@pytest.fixture
def caffeinate(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (tmp_path / "caffeinate").touch(0o755)
    return lambda script: (tmp_path / "caffeinate").write_text(f"#!/bin/sh\n{script}\n")


def test_the_mac_may_sleep_again_once_the_work_is_over(caffeinate, tmp_path):
    caffeinate(f"echo $$ > {tmp_path}/pid; exec sleep 100")
    (noted := tmp_path / "pid").touch()

    async def work():
        busy = True
        task = asyncio.create_task(keep_awake(lambda: busy))
        pid = int(await asyncio.to_thread(wait_for, noted.read_text))
        busy = False
        await asyncio.to_thread(wait_for, lambda: not psutil.pid_exists(pid), 20)
        assert not task.done()

    asyncio.run(work())


def test_a_broken_caffeinate_costs_one_line(caffeinate, caplog):
    caffeinate("exit 3")
    asyncio.run(keep_awake(lambda: True))
    [line] = caplog.messages
    assert "status 3" in line
