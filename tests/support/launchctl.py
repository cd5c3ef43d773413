"""A stand-in for `launchctl` that really runs the job, with launchd's habits.

`bootout` returns before the job has gone, and the next `bootstrap` fails with 5 even once it has.
A job gets a bare environment, starts in /, and may open 256 files. Its state is in $LAUNCHD.
"""

import contextlib
import os
import plistlib
import resource
import signal
import subprocess
import sys
from pathlib import Path

STATE = Path(os.environ["LAUNCHD"])
TARGET, PID, EXIT, LEAVING = (STATE / name for name in ("target", "pid", "exit", "leaving"))


def refuse(status, message):
    print(message, file=sys.stderr)
    sys.exit(status)


def run(job):
    """In the background, until the job exits."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with Path(job["StandardErrorPath"]).open("a") as log:
        process = subprocess.Popen(
            job["ProgramArguments"],
            env={"PATH": f"{STATE}/bin:/usr/bin:/bin"} | job["EnvironmentVariables"],
            cwd="/",
            stderr=log,
            process_group=0,
        )
    PID.write_text(str(process.pid))
    EXIT.write_text(str(process.wait()))
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    PID.unlink()
    if LEAVING.exists():
        TARGET.unlink()


def bootstrap(domain, path):
    if (STATE / "no-login").exists() and domain != "system":
        refuse(125, "Bootstrap failed: 125: Domain does not support specified action")
    if TARGET.exists() or LEAVING.exists() or Path(path).stat().st_mode & 0o022:
        if not TARGET.exists():
            LEAVING.unlink(missing_ok=True)
        refuse(5, "Bootstrap failed: 5: Input/output error")
    job = plistlib.loads(Path(path).read_bytes())
    EXIT.unlink(missing_ok=True)
    TARGET.write_text(f"{domain}/{job['Label']}")
    if not os.fork():
        for descriptor in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        run(job)


def read(path):
    with contextlib.suppress(FileNotFoundError):
        return path.read_text()


verb, target, *rest = sys.argv[1:]
if verb != "print" and target.startswith("system") and "THROUGH_SUDO" not in os.environ:
    refuse(1, "Operation not permitted")
if verb == "bootstrap":
    bootstrap(target, *rest)
elif verb != "enable" and read(TARGET) != target:
    refuse(113, f'Could not find service "{target}" in domain')
elif verb == "print":
    pid = read(PID)
    print(f"{target} = {{\n\tstate = {'running' if pid else 'not running'}")
    print(
        f"\tpid = {pid}\n" * bool(pid) + f"\tlast exit code = {read(EXIT) or '(never exited)'}\n}}"
    )
elif verb == "bootout":
    LEAVING.touch()
    os.kill(int(pid), signal.SIGTERM) if (pid := read(PID)) else TARGET.unlink()
