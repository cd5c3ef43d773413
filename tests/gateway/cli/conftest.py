import os
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner

from gateway.cli import main


@pytest.fixture
def deaf_port():
    """Ours, but nothing listens on it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture
def user(tmp_path, monkeypatch, deaf_port):
    """The environment of a new user, who has no models and no gateway."""
    for name in [name for name in os.environ if name.startswith(("ROOTSTOCK_", "HF_", "SUDO_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{deaf_port}")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("ROOTSTOCK_PORT", str(deaf_port))
    return tmp_path


@pytest.fixture
def call(user):
    """Runs a command in this process, which is quick."""

    def call(*words, **options):
        return CliRunner().invoke(main, [*map(str, words)], catch_exceptions=False, **options)

    return call


@pytest.fixture
def run(user):
    """Runs one in its own, as the Hub's client reads its variables only once."""

    def run(*words, **variables):
        command = [sys.executable, "-P", "-m", "gateway", *map(str, words)]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        return done

    return run
