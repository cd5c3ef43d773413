"""What a drafter is, and the runner that keeps one in step with its target.

A drafter's cache is further arrays behind the target's own page tables and slots. So whatever
shares, evicts, snapshots or saves a page does the same for the drafter's part of it.
"""

from abc import ABC, abstractmethod

import mlx.core as mx
from msgspec.structs import replace

from worker.model.batch import Batch, Kept, Limits, Row
from worker.model.kv.layout import Layout
from worker.model.kv.pool import Pool
from worker.model.kv.states import States
from worker.model.paged import PagedRunner
from worker.model.runner import Runner

_BOUNDS = ("max_tokens", "max_scores", "packs")  # the limits that a drafter can tighten


class Drafter(ABC):
    """Nothing that it does can change a reply. A fault here only makes its guesses wrong."""

    layout: Layout
    pool: Pool
    states: States
    limits: Limits | None = None  # set if the drafter can take less in a batch than its target

    def prepare(self, batch: Batch) -> None:
        self.pool.grow(batch.capacity)
        self.states.prepare(batch)

    @abstractmethod
    def follow(self, batch: Batch, sampled: mx.array | None) -> None:
        """Build the update of the drafter's cache, for a batch that the target has just built."""

    @abstractmethod
    def launch(self) -> None:
        """Start what `follow` built, behind the target's pass."""

    def flush(self) -> None:  # noqa: B027 (a drafter may defer nothing)
        """See `Runner.flush`."""

    @abstractmethod
    def rewind(self, kept: list[Kept]) -> None: ...

    @abstractmethod
    def draft(self, rows: list[Row], ahead: int) -> mx.array:
        """See `Runner.draft`."""


class DraftingRunner(Runner):
    def __init__(self, target: PagedRunner, drafter: Drafter) -> None:
        self._target, self._drafter = target, drafter
        self.vocab_size = target.vocab_size
        self.footprint = target.footprint + drafter.layout.footprint()
        ours, theirs = target.limits, drafter.limits or target.limits
        least = {name: min(getattr(ours, name), getattr(theirs, name)) for name in _BOUNDS}
        self.limits = replace(ours, **least)

    def forward(self, batch: Batch, sampled: mx.array | None = None) -> mx.array | None:
        self._drafter.prepare(batch)
        logits = self._target.forward(batch, sampled)
        if batch.rows:
            self._drafter.follow(batch, sampled)
        self._target.hidden = None  # A lazy array kept past its step makes a write copy the pool.
        return logits

    def launch_early(self) -> None:
        self._target.launch_early()

    def launch(self) -> None:
        self._target.launch()
        self._drafter.launch()

    def flush(self) -> None:
        self._drafter.flush()

    def rewind(self, kept: list[Kept]) -> None:
        self._target.rewind(kept)
        self._drafter.rewind(kept)

    def draft(self, batch: Batch, ahead: int) -> mx.array:
        self._target.forward(replace(batch, rows=[]))
        self._drafter.prepare(batch)
        return self._drafter.draft(batch.rows, ahead)
