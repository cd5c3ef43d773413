"""`gateway ps`, `load` and `unload`: the models in the running gateway's memory."""

import click

from gateway.cli.client import Client, model_path, pass_client
from gateway.cli.library import complete_model
from gateway.cli.output import json_option, note, plain, print_json, print_table, size
from protocol.sizes import format_size

_COLUMNS = ("context", "attention", "running", "waiting", "restarts")


@click.command()
@json_option
@pass_client
def ps(client: Client, as_json: bool) -> None:
    """List the loaded models, and what they are doing."""
    status = client.call("GET", "/status")
    workers, memory = status["workers"], status["memory"]
    if as_json:
        print_json(workers)
        return
    print_table(
        ["NAME", "STATE", "PID", "MEMORY", "RESERVED", *map(str.upper, _COLUMNS)],
        (
            [
                *(each[key] for key in ("model", "state", "pid")),
                *(size(each[key]) for key in ("footprint_bytes", "reserved_bytes")),
                *(each[key] for key in _COLUMNS),
            ]
            for each in workers
        ),
    )
    reserved, budget = (format_size(memory[key]) for key in ("reserved_bytes", "budget_bytes"))
    note(f"\n{reserved} of the {budget} budget is reserved.")
    for each in workers:
        if each["error"]:
            note(f"{each['model']} failed: {each['error']}")


@click.command()
@click.argument("model", shell_complete=complete_model)
@pass_client
def load(client: Client, model: str) -> None:
    """Load a model now, ahead of its first request."""
    loaded = client.call("POST", f"{model_path(model)}/load", timeout=None)
    click.echo(plain(f"Loaded {loaded['model']}, with a context of {loaded['context']} tokens"))


@click.command()
@click.argument("model", shell_complete=complete_model)
@pass_client
def unload(client: Client, model: str) -> None:
    """Free a model's memory, once its replies have finished."""
    unloaded = client.call("POST", f"{model_path(model)}/unload", timeout=None)
    click.echo(plain(f"Unloaded {unloaded['model']}"))
