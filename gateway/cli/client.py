"""How a command finds the running gateway, and talks to it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import click
from click.core import ParameterSource

from gateway import config_values as values
from gateway.config import API_KEY_VARIABLE
from gateway.config_file import READERS, load_settings
from gateway.errors import StartupError

_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # a gateway that listens on all is on these


@dataclass(frozen=True)
class Client:
    url: str  # without /v1
    api_key: str | None = field(default=None, repr=False)

    def call(self, method: str, path: str, *, timeout: float | None = 30) -> Any:
        """The JSON of the answer. Any failure ends the command with one line."""
        import httpx2

        key = {b"x-api-key": self.api_key.encode(errors="surrogateescape")} if self.api_key else {}
        try:
            response = httpx2.request(
                method, self.url + path, headers=key, timeout=timeout, trust_env=False
            )
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise click.ClickException(
                f"no gateway answers at {self.url} ({type(error).__name__}); start one with "
                "`gateway serve`, or say where it is with --url or --port"
            ) from error
        if response.status_code == 401:
            raise click.ClickException(
                f"the gateway at {self.url} needs its API key; set {API_KEY_VARIABLE} or --api-key"
            )
        try:
            if response.is_success:
                return response.json()
            message = str(response.json()["error"]["message"])
            raise click.ClickException(message.replace("`model` is missing", "--model is missing"))
        except (ValueError, LookupError, TypeError) as error:
            raise click.ClickException(
                f"the server at {self.url} is not a gateway (it answered {response.status_code} "
                f"to {path}); say where the gateway is with --url or --port"
            ) from error

    def model(self, name: str | None) -> dict[str, Any]:
        """The listing of that model, or of the one that a request without a name would get."""
        return dict(self.call("GET", model_path(name or "")))


def model_path(name: str) -> str:
    return f"/v1/models/{quote(name, safe='')}"


def pass_client(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options that find the gateway, and a `Client` as its first argument."""

    @click.option(
        "--url",
        type=_url,
        metavar="URL",
        envvar="ROOTSTOCK_URL",
        help="The gateway's address. Default: where `gateway serve` would listen.",
    )
    @click.option(
        "--port", type=READERS["port"], metavar="N", envvar="ROOTSTOCK_PORT", help="Its port."
    )
    @click.option(
        "--api-key",
        type=READERS["api_key"],
        metavar="KEY",
        envvar=API_KEY_VARIABLE,
        help=f"Its key. Default: {API_KEY_VARIABLE}, or without --url that of the settings file.",
    )
    @click.option("--host", type=READERS["host"], envvar="ROOTSTOCK_HOST", hidden=True)
    @click.option("--config", type=values.path, envvar="ROOTSTOCK_CONFIG", hidden=True)
    @functools.wraps(command)
    def with_client(url: str | None, config: Path | None, **options: Any) -> None:
        given = {key: options.pop(key) for key in ("host", "port", "api_key")}
        command(_find(url, config, given), **options)

    return with_client


def _find(url: str | None, config: Path | None, given: dict[str, Any]) -> Client:
    source = click.get_current_context().get_parameter_source
    port_wins = source("port") is ParameterSource.COMMANDLINE is not source("url")
    if url and not port_wins:
        return Client(url, given["api_key"])  # the file's key is not for other servers
    try:
        settings = load_settings(config, **{k: v for k, v in given.items() if v is not None})
    except StartupError as error:
        raise click.ClickException(str(error)) from error
    host = _WILDCARDS.get(settings.host, settings.host)
    address = f"[{host}]" if ":" in host else host
    return Client(f"http://{address}:{settings.port}", settings.api_key)


def _url(value: str) -> str:
    parts = urlsplit(value)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{value!r} is not a URL; write it like http://127.0.0.1:8000")
    return value.rstrip("/").removesuffix("/v1")
