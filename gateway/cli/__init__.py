"""The `gateway` command. Each subcommand imports its work when run, so that help is instant."""

import click

from gateway.cli.bench import bench
from gateway.cli.launch import launch
from gateway.cli.serve import serve


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
def main() -> None:
    """Rootstock serves language models on MLX, behind OpenAI's and Anthropic's APIs."""


main.add_command(serve)
main.add_command(launch)
main.add_command(bench)
