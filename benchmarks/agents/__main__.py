"""`python -m benchmarks.agents`."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from benchmarks.agents.puppet import SUCCESS, write_agent_puppet
from benchmarks.agents.tap import tap
from gateway.bench.launch import SERVE, launch
from gateway.cli.agents import AGENTS

_CACHED_SHARE = 0.9
_SECONDS = 600  # for one agent
_TASK = "What is six times seven? Use the shell."

_VERSIONS = {"claude": "2.1.358", "codex": "0.177.3", "opencode": "1.19.5"}
_CODEX_OFF = ("check_for_update_on_startup", "analytics.enabled", "features.plugins")
_ARGUMENTS = {
    "claude": ["-p", _TASK, "--allowedTools", "Bash"],
    "codex": [*(f"-c{key}=false" for key in _CODEX_OFF), "exec", "--skip-git-repo-check", _TASK],
    "opencode": ["run", _TASK],
}
_OPENCODE_OFF = ("AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "MODELS_FETCH", "SHARE")
_OFFLINE = {
    "DISABLE_AUTOUPDATER": "1",
    "DISABLE_TELEMETRY": "1",
    "npm_config_offline": "true",
    **{f"OPENCODE_DISABLE_{name}": "1" for name in _OPENCODE_OFF},
}


@click.command()
@click.argument("agents", nargs=-1, type=click.Choice(list(AGENTS)))
@click.option(
    "--folder",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Keep the agents, their requests and the replies here. Default: a temporary folder.",
)
@click.option("--latest", is_flag=True, help="Install the newest releases, not the tested ones.")
def main(agents: tuple[str, ...], folder: Path | None, latest: bool) -> None:
    """Install AGENTS from npm, and have each run a tool, with an empty HOME and no telemetry.

    Exits 1 unless each finishes, with its second turn at least 90% cached.
    """
    agents = agents or tuple(AGENTS)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = folder or Path(scratch)
        _install(agents, folder, latest)
        if not asyncio.run(_try_all(agents, folder, Path(scratch))):
            raise SystemExit(1)


def _install(agents: tuple[str, ...], folder: Path, latest: bool) -> None:
    wanted = [
        f"{AGENTS[agent].package}@{'latest' if latest else _VERSIONS[agent]}"
        for agent in agents
        if latest or not (folder / "node_modules/.bin" / agent).exists()
    ]
    command = ["npm", "install", "--prefix", str(folder), "--no-audit", "--no-fund", *wanted]
    if wanted and (not shutil.which("npm") or subprocess.call(command, stdout=sys.stderr)):
        raise click.ClickException(f"`{' '.join(command)}` failed; is Node.js installed?")


async def _try_all(agents: tuple[str, ...], folder: Path, scratch: Path) -> bool:
    write_agent_puppet(scratch / "puppet")
    command = [*SERVE, f"puppet={scratch / 'puppet'}", "--kv-memory=256MB", "--offline"]
    async with launch(command, folder / "gateway.log") as (url, _):
        passed = [_try(agent, url, folder, scratch / agent) for agent in agents]
    return all(passed)


def _try(agent: str, url: str, folder: Path, scratch: Path) -> bool:
    for name in ("home", "work"):
        (scratch / name).mkdir(parents=True)
    node = Path(shutil.which("node") or "/usr/bin/node").parent
    path = os.pathsep.join([str(folder / "node_modules/.bin"), str(node), os.defpath])

    def run(*command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            command,
            env={"HOME": str(scratch / "home"), "PATH": path, **_OFFLINE},
            cwd=scratch / "work",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_SECONDS,
        )

    with tap(url) as (address, exchanges):
        launcher = (sys.executable, "-P", "-m", "gateway", "launch", agent, "--url", address)
        done = run(*launcher, "--", *_ARGUMENTS[agent])
    for index, each in enumerate(exchanges):
        (folder / f"{agent}-{index}.log").write_bytes(b"%b\n\n%b" % (each.request, each.response))

    faults = [f"{each.status} from {each.path}" for each in exchanges if each.status != 200]
    if done.returncode or SUCCESS not in done.stdout:
        faults.append(f"it exited {done.returncode}, saying:\n{done.stdout}{done.stderr}")
    elif len(turns := [each for each in exchanges if each.is_turn]) != 2:
        faults.append(f"it took {len(turns)} turns; expected 2")
    else:
        prompt, cached = turns[1].counts
        click.echo(
            f"{agent} ({run(agent, '--version').stdout.strip()}) ran the tool and finished. "
            f"Second turn: {cached} of {prompt} tokens cached, {cached / prompt:.1%}"
        )
        if cached < _CACHED_SHARE * prompt:
            faults.append(f"less than {_CACHED_SHARE:.0%} was cached")
    for fault in faults:
        click.echo(f"{agent} FAILED: {fault}")
    return not faults


if __name__ == "__main__":
    main()
