"""The runner for the paged paths: `portable`, `kernel`, and the kernel inside `mx.compile`."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, takewhile
from typing import Any, cast

import mlx.core as mx
import numpy as np
from msgspec.structs import replace

from protocol.frames import PAGE_SIZE, Attention
from worker.cache.geometry import BATCH_SIZES, pages_for
from worker.model import groups
from worker.model.attention import kernel
from worker.model.attention.choice import Saving, is_scattered
from worker.model.attention.views import LayerCache, Packed, Pages, Ragged, Single, View
from worker.model.batch import Batch, Kept, Row
from worker.model.hooks import adapters, attention, backend, mixers, positions, rotary, trunk
from worker.model.hooks.patch import Patches
from worker.model.hooks.replay import Log
from worker.model.kv.layout import Layout, Unsupported
from worker.model.kv.pool import Pool, locate
from worker.model.kv.rewind import Rewinder, Unverified
from worker.model.kv.states import States
from worker.model.launch import Launcher
from worker.model.load import Model
from worker.model.runner import Runner, input_tokens

Arrays = list[mx.array]
Traces = dict[tuple[int, int], Callable[..., Any]]  # a compiled function, by the pool's capacity

_KERNEL_TABLE_WIDTH = 1024  # at least, so that a growing context seldom needs a new trace
_FAR_TOKENS = 1 << 22  # past any length at which a model changes how it attends


@dataclass(frozen=True)
class Mode:
    """How a model is run. The probe finds the best mode in which the model is right."""

    path: Attention
    mask_rank: int = 4  # See `Pages`. With 0, rows share pages but decode one by one.
    packs: bool = True  # whether chunks may share a pass, where the model's kind allows it
    masks: bool = True  # whether its recurrent layers can leave out the padding of a batch
    saving: Saving | None = None  # Without one, a kernel path uses the kernel at every step.


class PagedRunner(Runner):
    def __init__(
        self,
        model: Model,
        mode: Mode,
        page_size: int = PAGE_SIZE,
        compiler: Callable[[Any], Any] = mx.compile,
    ) -> None:
        self.layout = Layout.of(model)
        self.footprint = self.layout.footprint()
        self.pool = Pool(self.layout, page_size)
        self.states = States(self.layout.states)
        self._model, self._module = model, model.module
        self.mode = mode
        self._compiler = compiler
        self._traces: defaultdict[object, Traces] = defaultdict(dict)  # by the function traced
        self._launcher = Launcher()
        traces = mx.compile if mode.path == "compiled" else None
        kernels = mode.path != "portable"
        self._rewinder = Rewinder(
            model, self.layout, self.states, traces, kernels=kernels, masks=mode.masks
        )
        # If asked, `forward` leaves here the trunk's output for each of the batch's tokens.
        self.gives_hidden = False
        self.hidden: mx.array | None = None
        self._widest = self.layout.widest
        self._room = model.scratch // 8
        self._gathers = not mode.mask_rank or self._rehearse()
        super().__init__(model, packs=mode.packs and not self._gathers, scores_whole=self._gathers)

    def forward(self, batch: Batch, sampled: mx.array | None = None) -> mx.array | None:
        self.pool.grow(batch.capacity)
        self.states.prepare(batch)
        self._rewinder.passes.clear()
        if not (rows := batch.rows):
            return None
        tokens = input_tokens(rows, sampled)
        if all(row.decodes for row in rows):
            return self._decode(rows, tokens)
        with Patches() as patches:
            mixers.finish_states_early(patches, self._model.structure.mixers)
            logits = self._single(rows[0], tokens) if len(rows) == 1 else self._packed(rows, tokens)
        self._launcher.hold(self.pool.arrays, self.states.written(rows), logits)
        return logits

    def launch_early(self) -> None:
        self._launcher.launch_early()

    def launch(self) -> None:
        self._launcher.launch()

    def launch_behind(self) -> None:
        self._launcher.launch_behind()

    def rewind(self, kept: list[Kept]) -> None:
        self._rewinder.rewind(kept)

    def run_head(
        self,
        head: Callable[..., Any],
        rows: list[Row],
        pool: Arrays,
        *inputs: mx.array,
        rare: bool = False,
    ) -> Any:
        """Build a drafter's `head(view, patches, *inputs)`, compiled if a step of these rows is.

        The rows decode equally many tokens. `pool` is this runner's, or has the same page tables.
        A `rare` pass is never compiled, since each of its many shapes would need a trace.
        """

        def run(
            offsets: mx.array,
            tables: Arrays,
            pool: Arrays,
            count: int,
            rows: list[Row] | None,
            *inputs: mx.array,
        ) -> Any:
            view = Ragged(self.pages(pool), offsets, tables, count, rows)
            with self.patched(view) as patches:
                return head(view, patches, *inputs)

        portable_rows, compiles = self._attention_for(rows)
        compiles = compiles and not rare
        call = self._traced(self._traces[head], run) if compiles else run
        located = self._locate(rows, len(rows), self._width(rows, traced=compiles))
        return call(*located, pool, rows[0].count, portable_rows, *inputs)

    def _decode(self, rows: list[Row], tokens: mx.array) -> mx.array:
        if len({row.count for row in rows}) > 1 and not (self._gathers or self.layout.states):
            # Each guess is a row of its own. All are written before any attends, so this is exact.
            rows = [
                replace(row, start=at, tokens=[token], logits=1)
                for row in rows
                for at, token in enumerate(row.tokens, row.start)
            ]
        passes = self._passes(rows)
        if len(passes) == 1:
            logits = self._pass(rows, tokens)
            light = self._copied_bytes(rows) < self._room
            self._launcher.hold(self.pool.arrays, self.states.written(rows), logits, light=light)
            return logits
        parts: Arrays = []
        hidden = []
        owners = np.repeat(np.arange(len(rows)), [row.count for row in rows])
        taken = [np.flatnonzero(np.isin(owners, indices)) for indices in passes]
        for indices, own in zip(passes, taken, strict=True):
            if parts:
                self.launch()
            group = [rows[index] for index in indices]
            parts.append(self._pass(group, tokens[mx.array(own)]))
            hidden.append(self.hidden)
            self._launcher.hold(self.pool.arrays, self.states.written(group), parts[-1])
        order = mx.array(np.argsort(np.concatenate(taken)))
        if self.gives_hidden:
            self.hidden = mx.concatenate(cast(Arrays, hidden))[order]
        return mx.concatenate(parts)[order]

    def _batches(self, row: Row) -> bool:
        return bool(self.mode.mask_rank) and self.states.stackable(row)

    def _passes(self, rows: list[Row]) -> list[list[int]]:
        """Which rows decode in each forward pass. Nearly always there is one pass."""
        passes = []
        by_count: defaultdict[int, dict[int, int]] = defaultdict(dict)
        for index, row in enumerate(rows):
            if self._batches(row):
                by_count[row.count][index] = row.end
            else:
                passes.append([index])
        for lengths in by_count.values():
            if self._gathers:
                sizes = self.footprint.full, self._widest, self._model.weight_bytes, self._room
                passes += groups.by_length(lengths, *sizes)
            else:
                passes.append(list(lengths))
        return passes

    def _uses_kernel(self, rows: list[Row]) -> bool:
        path, saving = self.mode.path, self.mode.saving
        return path != "portable" and (not saving or saving.of(rows, self.pool.page_size) >= 0)

    def _attention_for(self, rows: list[Row]) -> tuple[list[Row] | None, bool]:
        """The rows for `Ragged`, or None if the kernel takes them, and whether to compile."""
        return (None, self.mode.path == "compiled") if self._uses_kernel(rows) else (rows, False)

    def _traced(self, traces: Traces, function: Callable[..., Any]) -> Callable[..., Any]:
        if self.pool.capacity not in traces:
            traces.clear()  # Traces for a smaller pool are dropped.
            traces[self.pool.capacity] = self._compiler(partial(function))
        return traces[self.pool.capacity]

    def _is_lone(self, rows: list[Row]) -> bool:
        """Whether this is one row, for which MLX's attention on a slice of the pool is best."""
        sliced = self._gathers or not self._batches(rows[0]) or not self._uses_kernel(rows)
        return len(rows) == 1 and sliced

    def _copied_bytes(self, rows: list[Row]) -> int:
        """About how much of the context a decode step copies, in one layer."""
        if not self._gathers and self._uses_kernel(rows):
            return 0
        always, size = self._gathers or self._model.kv_bits, self.pool.page_size
        return 2 * self._widest * sum(row.end for row in rows if always or is_scattered(row, size))

    def _pass(self, rows: list[Row], tokens: mx.array) -> mx.array:
        if self._is_lone(rows):
            return cast(mx.array, self._single(rows[0], tokens))
        tokens, count = tokens.reshape(len(rows), -1), len(rows)
        portable_rows, compiles = self._attention_for(rows)
        width = self._width(rows, traced=compiles)
        step = partial(self._ragged, rows=portable_rows)
        if compiles:
            adapted = any(row.adapter for row in rows)
            traces = self._model.adapters.traces if adapted else self._traces[self._ragged]
            step = partial(self._traced(traces, self._ragged))
            count = next(size for size in BATCH_SIZES if size >= count)
            if count > len(rows):
                tokens = mx.pad(tokens, [(0, count - len(rows)), (0, 0)])
        shifts = [row.shift for row in rows] + [0] * (count - len(rows))
        shift = mx.array(shifts) if any(shifts) else 0  # so that text alone pays nothing
        selected = adapters.selection(rows, padded_to=count if compiles else 0)
        before = self.states.stack(rows, count)
        logits, self.pool.arrays, after, hidden, log = step(
            tokens, *self._locate(rows, count, width), self.pool.arrays, before, shift, selected
        )
        self._keep(rows, before, after, log)
        if count > len(rows):
            logits, *hidden = (a[: len(rows) * rows[0].count] for a in (logits, *hidden))
        self.hidden = hidden[0] if hidden else None
        return logits

    def _keep(self, rows: list[Row], before: Arrays, after: Arrays, log: Log) -> None:
        self.states.keep(rows, after)
        if log:
            self._rewinder.passes.append(Unverified(rows, before, log))

    def _width(self, rows: list[Row], *, traced: bool = False) -> int:
        """The page tables' width. Each width needs its own trace, so `traced` rounds it up."""
        pages = pages_for(max(row.end for row in rows), self.pool.page_size)
        if traced:  # A wide table costs the kernel nothing, but a gather reads all of it.
            return max(1 << (pages - 1).bit_length(), 0 if self._gathers else _KERNEL_TABLE_WIDTH)
        return pages if self._gathers else max(pages, kernel.LEAST_INPUT)

    def _locate(self, rows: list[Row], count: int, width: int) -> tuple[mx.array, Arrays]:
        return locate(rows, count, width, sliding=bool(self.footprint.sliding))

    def _ragged(
        self,
        tokens: mx.array,
        offsets: mx.array,
        tables: Arrays,
        pool: Arrays,
        before: Arrays,
        shift: int | mx.array,
        selected: adapters.Selection,
        rows: list[Row] | None = None,
    ) -> tuple[mx.array, Arrays, Arrays, Arrays, Log]:
        """A function of its arguments alone, so that it can be compiled."""
        view = Ragged(self.pages(pool), offsets, tables, tokens.shape[1], rows)
        recurrent = self.layout.recurrent_caches(before)
        with self.patched(view) as patches:
            adapters.apply(patches, self._model.adapters, selected)
            rotary.shift(patches, self._module, shift)
            hidden = self._watch_hidden(patches)
            log = (
                self._rewinder.taps.record(patches, tokens)
                if before and tokens.shape[1] > 1
                else []
            )
            logits = self._call(view, tokens, recurrent)
        return logits.flatten(0, 1), pool, Layout.states_in(recurrent), hidden, log

    def _single(self, row: Row, tokens: mx.array) -> mx.array | None:
        view = Single(self.pages(self.pool.arrays), row)
        recurrent = self.layout.recurrent_caches(before := self.states.stack([row], 1))
        with self.patched(view) as patches:
            adapters.apply(patches, self._model.adapters, row.adapter)
            self._place(patches, row)
            hidden = self._watch_hidden(patches)
            log = (
                self._rewinder.taps.record(patches, tokens[None])
                if before and row.logits > 1
                else []
            )
            if 0 < row.outputs < row.count:
                trunk.select(patches, self._model.structure.trunk, np.s_[:, -row.outputs :])
            logits = self._call(view, tokens[None], recurrent)
        self._keep([row], before, Layout.states_in(recurrent), log)
        self.hidden = hidden[0] if hidden else None
        return logits.squeeze(0) if row.outputs else None

    def _packed(self, rows: list[Row], tokens: mx.array) -> mx.array | None:
        pages, ends = self.pages(self.pool.arrays), list(accumulate(row.count for row in rows))
        decodes = list(takewhile(lambda r: r.count == r.logits == 1 and self._batches(r), rows))
        view = Packed(pages, rows, self._decode_view(decodes, pages) if decodes else None)
        wanted = [
            at for r, end in zip(rows, ends, strict=True) for at in range(end - r.outputs, end)
        ]
        calls = [decodes] * bool(decodes) + [[row] for row in rows[len(decodes) :]]
        segments, given = self._segments(calls), self.layout.recurrent_caches([])
        with self.patched(view) as patches:
            selected, parts = adapters.selection(rows), [each.tokens for each in segments]
            adapters.apply(patches, self._model.adapters, selected, parts, wanted)
            if any(row.shift for row in rows):
                shifts = np.repeat([row.shift for row in rows], [row.count for row in rows])
                rotary.shift(patches, self._module, mx.array(shifts, mx.int32))
            mixers.split(patches, self._model.structure.mixers, given, segments)
            hidden = self._watch_hidden(patches)
            if wanted:
                trunk.select(patches, self._model.structure.trunk, mx.array(wanted))
            logits = self._call(view, tokens[:, None], given)
        for own, segment in zip(calls, segments, strict=True):
            self.states.keep(own, segment.states())
        self.hidden = hidden[0] if hidden else None
        return logits.squeeze(1) if wanted else None

    def _decode_view(self, rows: list[Row], pages: Pages) -> Ragged:
        located = self._locate(rows, len(rows), self._width(rows))
        portable_rows, _ = self._attention_for(rows)
        return Ragged(pages, *located, 1, portable_rows)

    def _segments(self, calls: list[list[Row]]) -> list[mixers.Segment]:
        segments: list[mixers.Segment] = []
        start, slot = 0, None
        for rows in calls:
            if rows[0].slot != slot:
                caches = self.layout.recurrent_caches(self.states.stack(rows, len(rows)))
            end, slot = start + sum(row.count for row in rows), rows[-1].slot
            segments.append(mixers.Segment(slice(start, end), len(rows), caches))
            start = end
        return segments

    def _watch_hidden(self, patches: Patches) -> Arrays:
        return trunk.watch(patches, self._model.structure.trunk) if self.gives_hidden else []

    def pages(self, arrays: Arrays) -> Pages:
        return Pages(arrays, self.pool.page_size, self._room, self.mode.mask_rank)

    def patched(self, view: View) -> Patches:
        patches = Patches()
        backend.install(patches, kernels=self.mode.path != "portable")
        attention.wrap(patches, self._model.structure.namespaces, view.attention)
        return patches

    def _call(self, view: View, tokens: mx.array, recurrent: list[Any]) -> mx.array:
        caches = self.layout.caches(partial(LayerCache, view), recurrent)
        return cast(mx.array, self._module(tokens, cache=caches))

    def _rehearse(self) -> bool:
        """Build a very long step that is never run. Says whether the model reads its keys itself.

        The probe is short, and sparse attention starts only after thousands of tokens. Such a model
        numbers its keys from the first, which padding would shift, so it can't be batched.
        """
        size = self.pool.page_size
        rows = [Row(0, [0], bytes(4), bytes(4), slot=0)] * 2
        pages = self.pages([item.zeros(size) for item in self.layout.items])
        tables = [mx.zeros((2, _FAR_TOKENS // size), mx.int32)] * 2
        view = Ragged(pages, mx.array([0, 0]), tables, 1, rows)
        recurrent = self.layout.recurrent_caches([item.zeros(2) for item in self.layout.states])
        with self.patched(view) as patches:
            counts = positions.watch(patches)
            self._call(view, mx.array([[0], [0]]), recurrent)
        if max(counts, default=0) >= _FAR_TOKENS // 1024:  # It may count them in blocks.
            raise Unsupported("the model counts positions by its keys, which a batch would pad")
        return view.gathered
