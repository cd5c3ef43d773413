"""The gateway as a job of launchd, driven through `launchctl`."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from gateway.errors import StartupError
from gateway.service.plist import LABEL

DAEMONS = Path("/Library/LaunchDaemons")

_EXIT_SECONDS = 60  # longer than the plist's ExitTimeOut
_STILL_LEAVING = 5  # `bootstrap`'s status for a while after a `bootout`
_BOOTSTRAP_TRIES = 20
_POLL_SECONDS = 0.25


def available() -> bool:
    return shutil.which("launchctl") is not None


@dataclass(frozen=True)
class State:
    pid: int | None
    last_exit: int | None


@dataclass(frozen=True)
class Job:
    system: bool  # a daemon, which needs no login, rather than an agent

    @classmethod
    def installed(cls) -> "Job | None":
        return next((job for job in (cls(False), cls(True)) if os.path.lexists(job.path)), None)

    @property
    def kind(self) -> str:
        return "LaunchDaemon" if self.system else "LaunchAgent"

    @property
    def path(self) -> Path:
        folder = DAEMONS if self.system else Path.home() / "Library" / "LaunchAgents"
        return folder / f"{LABEL}.plist"

    @property
    def _domain(self) -> str:
        return "system" if self.system else f"gui/{os.getuid()}"

    @property
    def _target(self) -> str:
        return f"{self._domain}/{LABEL}"

    def state(self) -> State | None:
        """None if launchd doesn't hold the job."""
        answer = _run("launchctl", "print", self._target)
        if answer.returncode:
            return None
        found = [
            re.search(rf"^\s*{name} = (\d+)", answer.stdout, re.MULTILINE)
            for name in ("pid", "last exit code")
        ]
        return State(*(int(each[1]) if each else None for each in found))

    def write(self, plist: bytes) -> None:
        if not self.system:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile() as draft:
            draft.write(plist)
            draft.flush()
            # launchd refuses a plist that others can write, or a daemon's that isn't root's.
            self._check(self._change("install", "-m", "644", draft.name, str(self.path)))

    def remove(self) -> None:
        self.stop()
        self._check(self._change("rm", "-f", str(self.path)))

    def start(self) -> None:
        if self.state():  # perhaps waiting out launchd's pause between restarts
            self._check(self._change("launchctl", "kickstart", self._target))
            return
        self._change("launchctl", "enable", self._target)  # a disabled job can't be bootstrapped
        for _ in range(_BOOTSTRAP_TRIES):
            answer = self._change("launchctl", "bootstrap", self._domain, str(self.path))
            if answer.returncode != _STILL_LEAVING:
                break
            time.sleep(_POLL_SECONDS)
        self._check(answer)

    def stop(self) -> None:
        """Take the job from launchd, which would restart one that was merely signalled."""
        if not self.state():
            return
        answer = self._change("launchctl", "bootout", self._target)
        if answer.stderr.startswith(("sudo:", "Sorry")):  # else its status says little
            self._check(answer)
        deadline = time.monotonic() + _EXIT_SECONDS
        while self.state():  # `bootout` returns before the job has gone
            if time.monotonic() > deadline:
                raise StartupError(f"the service won't stop; see `launchctl print {self._target}`")
            time.sleep(_POLL_SECONDS)

    def _change(self, *command: str) -> subprocess.CompletedProcess[str]:
        return _run("sudo", *command) if self.system else _run(*command)

    def _check(self, answer: subprocess.CompletedProcess[str]) -> None:
        if answer.returncode:
            cause = answer.stderr.strip().partition("\n")[0] or f"status {answer.returncode}"
            advice = (
                "a LaunchDaemon needs an administrator's password"
                if self.system
                else "a LaunchAgent needs a login at the screen, so over SSH install with --system"
            )
            raise StartupError(f"`{' '.join(answer.args[:3])}` failed ({cause}); {advice}")


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, errors="replace")
