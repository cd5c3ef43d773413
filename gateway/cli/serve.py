"""`gateway serve`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from gateway import config_values as values
from gateway.config import Settings
from gateway.config_file import READERS, load_settings
from gateway.errors import StartupError
from protocol.frames import LADDER
from protocol.models import ModelNotFound, ModelRef
from protocol.sizes import format_size


def _flag(
    flag: str, metavar: str | None, text: str, *, repeats: str = ""
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The flag and variable of a setting. `repeats` names the list that a repeatable one fills."""
    word = flag.replace("-", "_")
    shared: dict[str, Any] = {"envvar": f"ROOTSTOCK_{word.upper()}", "help": text}
    if metavar is None:
        return click.option(f"--{flag}/--no-{flag}", **shared)
    read = READERS[repeats or word]
    return click.option(
        f"--{flag}",
        repeats or word,
        type=(lambda value: read(value)[0]) if repeats else read,
        metavar=metavar,
        multiple=bool(repeats),
        **shared,
    )


@click.command()
@click.argument("models", metavar="[MODEL]...", nargs=-1, type=ModelRef.parse)
@click.option(
    "--config",
    type=values.path,
    metavar="FILE",
    envvar="ROOTSTOCK_CONFIG",
    help="The settings file. Default: config.toml in ROOTSTOCK_HOME.",
)
@_flag("host", "ADDRESS", f"Address to listen on. Default: {Settings.host}.")
@_flag("port", "N", f"Port to listen on; 0 picks a free one. Default: {Settings.port}.")
@_flag("memory", "SIZE", "The budget of all models together. Default: the device's limit.")
@_flag("kv-memory", "SIZE", "Each model's KV pool, such as 8GB. Default: a share of the budget.")
@_flag("kv-bits", "8|off", "Quantise KV pages, so that a pool holds more tokens. Default: off.")
@_flag("speculate", "lookup|off", "Guess ahead from the prompt, where that pays. Default: lookup.")
@_flag("max-context", "N", "Cap on the tokens of one request, prompt and reply.")
@_flag("attention", "|".join(LADDER), "Force an attention path rather than probe for the best.")
@_flag(
    "disk-cache",
    "SIZE|off",
    f"Cap on cached prompts on disk. Default: {format_size(Settings.disk_cache)}.",
)
@_flag("idle-timeout", "SECONDS|off", "Unload a model that is unused this long. Default: off.")
@_flag(
    "hang-timeout",
    "SECONDS",
    f"Replace a worker that makes no progress this long. Default: {Settings.hang_timeout:g}.",
)
@_flag(
    "load-timeout",
    "SECONDS",
    f"Give up on a load that takes this long. Default: {Settings.load_timeout:g}.",
)
@_flag("trust-remote-code", None, "Let the MODELs named here run their own Python.")
@_flag("api-key", "KEY", "Require this key on every route but /health.")
@_flag("allow-keyless", None, "Listen beyond loopback without a key.")
@_flag(
    "allow-origin",
    "ORIGIN",
    "Let web pages from this origin call the API. Repeatable.",
    repeats="allowed_origins",
)
@_flag(
    "allow-host",
    "NAME",
    "Answer to this host name without a key. Repeatable.",
    repeats="allowed_hosts",
)
@_flag("image-urls", None, "Fetch images that requests name by a public http or https URL.")
@_flag("offline", None, "Never download.")
def serve(models: tuple[ModelRef, ...], config: Path | None, **options: Any) -> None:
    """Serve each MODEL: a Hub id, a folder, or NAME= either.

    A bare name that is no folder means mlx-community/NAME. Models in the settings file and the Hub
    cache are served too, from their first use.

    Each flag has a variable, such as ROOTSTOCK_API_KEY for --api-key. Flags beat variables, which
    beat the settings file.
    """
    source = click.get_current_context().get_parameter_source
    given = {key: options[key] for key in options if source(key) is not ParameterSource.DEFAULT}
    try:
        settings = load_settings(config, models, **given)
        from gateway import server

        server.run(settings)
    except (StartupError, ModelNotFound) as error:
        raise click.ClickException(str(error)) from error
