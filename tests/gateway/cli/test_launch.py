import json
import os
import socket
import subprocess
import sys
import tomllib

import pytest
from click.testing import CliRunner

from gateway.cli import main
from gateway.cli.agents import AGENTS, Target
from tests.support.dialects import KEY

MODEL = "org/agent"
REPORTER = f"""#!{sys.executable}
import json, os, sys
print(json.dumps([sys.argv[1:], dict(os.environ)]))
sys.exit(7)
"""


@pytest.fixture
def programs(tmp_path):
    """Empty ones, which can't be run: one that could would replace the test's own process."""
    (tmp_path / "bin").mkdir()
    for agent in AGENTS:
        (tmp_path / "bin" / agent).touch(0o755)
    return tmp_path / "bin"


@pytest.fixture
def launch(programs, tmp_path):
    """Runs `gateway launch` where each agent is a program that reports how it was started."""
    (tmp_path / "home").mkdir()
    for program in programs.iterdir():
        program.write_text(REPORTER)

    def launch(*arguments, **variables):
        return subprocess.run(
            [sys.executable, "-P", "-m", "gateway", "launch", *map(str, arguments)],
            env={"HOME": str(tmp_path / "home"), "PATH": str(programs)} | variables,
            cwd=tmp_path / "home",
            capture_output=True,
            text=True,
        )

    yield launch
    assert [*(tmp_path / "home").iterdir()] == []


def started(done):
    assert done.returncode == 7, done.stderr
    arguments, variables = json.loads(done.stdout)
    assert KEY not in str(arguments)
    return arguments, variables


def test_claude_gets_the_only_model_its_context_and_the_key(launch, agent_gateway):
    done = launch(
        *("claude", "--url", f"{agent_gateway.url}/v1/", "--", "-p", "a b; $HOME"),
        ROOTSTOCK_API_KEY=KEY,
        ANTHROPIC_API_KEY="the user's own",
        NO_PROXY="intranet",
    )
    (flag, settings, *passed), variables = started(done)
    assert (flag, passed) == ("--settings", ["-p", "a b; $HOME"])
    assert json.loads(settings)["env"].items() <= variables.items()
    assert variables.items() >= {
        ("ANTHROPIC_BASE_URL", agent_gateway.url),
        ("ANTHROPIC_AUTH_TOKEN", KEY),
        ("ANTHROPIC_API_KEY", ""),
        ("ANTHROPIC_DEFAULT_HAIKU_MODEL", MODEL),
        ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", "4096"),
        ("NO_PROXY", "intranet,127.0.0.1"),
    }
    assert "context of 4096 tokens" in done.stderr


def test_codex_finds_the_gateway_by_the_settings_file(launch, agent_gateway, tmp_path):
    (tmp_path / "config.toml").write_text(f'port = {agent_gateway.port}\napi_key = "{KEY}"\n')
    arguments, variables = started(launch("codex", "--model", MODEL, ROOTSTOCK_HOME=str(tmp_path)))
    settings = tomllib.loads("\n".join(arguments[1::2]))
    provider = settings["model_providers"][settings["model_provider"]]
    assert (settings["model"], settings["model_context_window"]) == (MODEL, 4096)
    assert (provider["base_url"], variables[provider["env_key"]]) == (
        f"{agent_gateway.url}/v1",
        KEY,
    )


def test_opencode_finds_it_by_a_port_flag_which_beats_a_variable(launch, agent_gateway):
    flags = ("--port", agent_gateway.port, "--api-key", KEY)
    _, variables = started(launch("opencode", *flags, ROOTSTOCK_URL=f"{agent_gateway.url}/other"))
    settings = json.loads(variables["OPENCODE_CONFIG_CONTENT"])
    provider = settings["provider"]["rootstock"]
    assert settings["model"] == f"rootstock/{MODEL}"
    assert provider["options"] == {"baseURL": f"{agent_gateway.url}/v1", "apiKey": KEY}
    assert provider["models"][MODEL]["limit"] == {"context": 4096, "output": 1024}


def test_a_models_name_stays_text():
    target = Target("http://127.0.0.1", None, 'a"\n🌱{env:HOME}', 4096)
    codex, opencode = (AGENTS[agent].setup(target) for agent in ("codex", "opencode"))
    assert tomllib.loads("\n".join(codex.arguments[1::2]))["model"] == target.model
    (settings,) = opencode.variables.values()
    assert "{env:" not in settings
    assert json.loads(settings)["model"] == f"rootstock/{target.model}"


@pytest.mark.parametrize("vision", [False, True])
def test_agents_are_told_whether_the_model_takes_images(vision):
    target = Target("http://127.0.0.1", None, MODEL, 4096, vision)
    codex, opencode = (AGENTS[agent].setup(target) for agent in ("codex", "opencode"))
    assert tomllib.loads("\n".join(codex.arguments[1::2]))["features"]["view_image"] is vision
    provider = json.loads(opencode.variables["OPENCODE_CONFIG_CONTENT"])["provider"]["rootstock"]
    assert ("image" in provider["models"][MODEL]["modalities"]["input"]) is vision


def test_each_failure_says_what_to_do(programs, gateway, agent_gateway, tmp_path):
    (tmp_path / "config.toml").write_text(f'api_key = "{KEY}"\n')
    unset = dict.fromkeys(name for name in os.environ if name.startswith("ROOTSTOCK_"))

    def fail(*arguments, path=programs):
        variables = unset | {"PATH": str(path), "ROOTSTOCK_HOME": str(tmp_path)}
        result = CliRunner().invoke(main, ["launch", *map(str, arguments)], env=variables)
        assert result.exit_code in (1, 2)
        return result.stderr.splitlines()[-1]

    url = ("--url", agent_gateway.url)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "gateway serve" in fail("claude", "--port", closed.getsockname()[1])
    assert "needs its API key" in fail("claude", *url)  # the file's key doesn't go to a URL
    assert f"are: {MODEL}" in fail("claude", *url, "--api-key", KEY, "--model", "other?")
    assert "--model is missing" in fail("claude", "--url", gateway.url)
    assert "npm install -g @openai/codex" in fail("codex", *url, path=tmp_path)
    assert "is not a URL" in fail("claude", "--url", "localhost:8000")
    assert "can't run" in fail("claude", *url, "--api-key", KEY)
