"""What speculation gains, and what it costs where it guesses badly."""

import click

from worker import environment

environment.prepare(wired=False)  # Some commands run an engine in this process, with no worker.

from benchmarks.speculation import controlled, lookup, simulated, trained  # noqa: E402

commands = [controlled.controlled, trained.trained, simulated.simulated, lookup.speed]
click.Group(help=__doc__, commands=[*commands, lookup.acceptance])()
