"""`gateway serve`."""

from typing import Any

import click

from gateway.config import API_KEY_VARIABLE, Settings, parse_origin
from gateway.errors import StartupError
from protocol.frames import LADDER
from protocol.home import DEFAULT_PORT
from protocol.models import ModelNotFound, ModelRef
from protocol.sizes import parse_size


@click.command()
@click.argument("models", metavar="[MODEL]...", nargs=-1, type=ModelRef.parse)
@click.option(
    "--host",
    default=Settings.host,
    envvar="ROOTSTOCK_HOST",
    show_default=True,
    help="Address to listen on.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=DEFAULT_PORT,
    envvar="ROOTSTOCK_PORT",
    show_default=True,
    help="Port to listen on; 0 picks a free one.",
)
@click.option(
    "--kv-memory",
    type=parse_size,
    metavar="SIZE",
    envvar="ROOTSTOCK_KV_MEMORY",
    help="Cap on each worker's KV pool, such as 8GB.",
)
@click.option(
    "--max-context",
    type=click.IntRange(min=2),
    metavar="N",
    envvar="ROOTSTOCK_MAX_CONTEXT",
    help="Cap on the tokens of one request, prompt and reply.",
)
@click.option(
    "--attention",
    type=click.Choice(LADDER),
    envvar="ROOTSTOCK_ATTENTION",
    help="Force an attention path rather than probe for the best.",
)
@click.option(
    "--api-key",
    metavar="KEY",
    envvar=API_KEY_VARIABLE,
    show_envvar=True,
    help="Require this key on every route but /health.",
)
@click.option(
    "--allow-keyless",
    is_flag=True,
    envvar="ROOTSTOCK_ALLOW_KEYLESS",
    help="Listen beyond loopback without a key.",
)
@click.option(
    "--allow-origin",
    "allowed_origins",
    type=parse_origin,
    metavar="ORIGIN",
    multiple=True,
    envvar="ROOTSTOCK_ALLOW_ORIGIN",
    help="Let web pages from this origin call the API. Repeatable.",
)
@click.option(
    "--allow-host",
    "allowed_hosts",
    type=str.lower,
    metavar="NAME",
    multiple=True,
    envvar="ROOTSTOCK_ALLOW_HOST",
    help="Answer to this host name without a key. Repeatable.",
)
@click.option("--offline", is_flag=True, envvar="ROOTSTOCK_OFFLINE", help="Never download.")
def serve(**options: Any) -> None:
    """Serve each MODEL: a Hub id, a folder, or NAME= either.

    A bare name that is no folder means mlx-community/NAME.
    """
    from gateway import server

    try:
        server.run(Settings(**options))
    except (StartupError, ModelNotFound) as error:
        raise click.ClickException(str(error)) from error
