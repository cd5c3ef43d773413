"""The three paged rungs: `portable`, `kernel`, and the kernel inside `mx.compile`."""

from functools import partial
from typing import cast

import mlx.core as mx
import numpy as np

from protocol.frames import Attention
from worker.cache.geometry import PAGE_SIZE, pages_for
from worker.model import device, states
from worker.model.attention import attending
from worker.model.layout import Layout
from worker.model.load import Model
from worker.model.pool import Pool
from worker.model.runner import Runner
from worker.model.span import Span
from worker.model.views import LayerCache, Ragged, Single, View

Arrays = list[mx.array]

# A compiled step is traced once for each shape of its inputs, so these come in few sizes.
_BATCH_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_KERNEL_TABLE_WIDTH = 1024


class PagedRunner(Runner):
    shares_pages = True

    def __init__(
        self, model: Model, path: Attention, mask_rank: int = 4, page_size: int = PAGE_SIZE
    ) -> None:
        self.layout = Layout(model)
        self.footprint = self.layout.footprint()
        self.pool = Pool(self.layout, page_size)
        self._module = model.module
        self._path = path
        self._mask_rank = mask_rank
        self._unevaluated: Arrays = []
        self._compiled = mx.compile(self._ragged)
        self.gathers = self._gathers()
        fused = all(item.shape[-1] <= 128 for item in self.layout.items)
        super().__init__(model, fused=fused and device.on_gpu() and not self.gathers)

    def reserve(self, pages: int, window_pages: int) -> None:
        if self.pool.grow(pages, window_pages):
            self._compiled = mx.compile(self._ragged)  # drop the traces of the old size

    def prefill(self, span: Span, tokens: list[int]) -> None:
        self._single(span, mx.array(tokens))
        mx.eval(self.pool.arrays, self._unevaluated)
        self._unevaluated = []
        device.wait()

    def decode(self, spans: list[Span], tokens: mx.array) -> mx.array:
        if len(spans) == 1 and (self._path == "portable" or self.gathers):
            return self._single(spans[0], tokens)[:, -1]
        rows, width = len(spans), pages_for(max(span.end for span in spans), self.pool.page_size)
        step = partial(self._ragged, spans=spans if self._path == "portable" else None)
        if self._path == "compiled":
            step = partial(self._compiled)
            rows = next(size for size in _BATCH_SIZES if size >= rows)
            # A wide table costs the kernel nothing, but a gather reads all of it.
            width = max(1 << (width - 1).bit_length(), 0 if self.gathers else _KERNEL_TABLE_WIDTH)
            if rows > len(spans):
                tokens = mx.pad(tokens, (0, rows - len(spans)))
        before = states.stack(spans, self.layout.states, rows)
        logits, self.pool.arrays, after = step(
            tokens, *self._locate(spans, rows, width), self.pool.arrays, before
        )
        self._unevaluated = states.deal(spans, after)
        return logits if rows == len(spans) else logits[: len(spans)]

    def launch(self, logits: mx.array) -> None:
        mx.async_eval(logits, self.pool.arrays, self._unevaluated)
        self._unevaluated = []

    def _locate(self, spans: list[Span], rows: int, width: int) -> tuple[mx.array, Arrays]:
        """Offsets and page tables. Rows beyond the spans write to the scratch page."""
        offsets = np.zeros(rows, np.int32)
        offsets[: len(spans)] = [span.start for span in spans]
        tables = np.zeros((2 if self.footprint.sliding else 1, rows, width), np.int32)
        for row, span in enumerate(spans):
            for table, pages in zip(
                tables, (span.lease.table, span.lease.window_table), strict=False
            ):
                table[row, : len(pages)] = pages[:width]
        return mx.array(offsets), [mx.array(table) for table in tables]

    def _single(self, span: Span, tokens: mx.array) -> mx.array:
        view = Single(self.pool.arrays, self.pool.page_size, span)
        before = states.stack([span], self.layout.states, 1) if span.start else None
        logits, after = self._forward(view, tokens[None], before)
        self._unevaluated = states.deal([span], after)
        return logits

    def _ragged(
        self,
        tokens: mx.array,
        offsets: mx.array,
        tables: Arrays,
        pool: Arrays,
        before: Arrays,
        spans: list[Span] | None = None,
    ) -> tuple[mx.array, Arrays, Arrays]:
        """A function of its arguments alone, so that it can be compiled."""
        view = Ragged(pool, self.pool.page_size, offsets, tables, 1, self._mask_rank, spans)
        logits, after = self._forward(view, tokens[:, None], before)
        self.gathers = view.gathered
        return logits.squeeze(1), pool, after

    def _forward(
        self, view: View, tokens: mx.array, before: Arrays | None
    ) -> tuple[mx.array, Arrays]:
        # Fresh handles, as some models assign into their state, which a checkpoint may share.
        caches = self.layout.build(partial(LayerCache, view), before and [a[:] for a in before])
        with attending(view):
            logits = cast(mx.array, self._module(tokens, cache=caches))
        return logits, list(Layout.states_in(caches))

    def _gathers(self) -> bool:
        """Build a step that is never run, to see whether the model reads its keys itself."""
        spans = [Span.blank(), Span.blank()]
        scratch = [item.zeros(self.pool.page_size) for item in self.layout.items]
        before = states.stack(spans, self.layout.states, 2)
        self._ragged(mx.array([0, 0]), *self._locate(spans, 2, 1), scratch, before, spans)
        return self.gathers
