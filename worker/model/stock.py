"""The last rung: each sequence alone on mlx-lm's own cache, with no paging and no reuse."""

from typing import Any, cast

import mlx.core as mx

from worker.cache.geometry import Footprint
from worker.model import device
from worker.model.load import Model
from worker.model.runner import Runner
from worker.model.span import Span

_SIZING_TOKENS = 256  # mlx-lm's caches grow by this many


class StockRunner(Runner):
    """The scheduler still counts pages, so that the caches stay within the same memory."""

    shares_pages = False

    def __init__(self, model: Model) -> None:
        super().__init__(model, fused=False)
        self._model = model
        self._touched: list[Any] = []
        caches = model.stock_cache()
        model.module(mx.array([[0, 0]]), cache=caches)  # never evaluated: shapes are enough
        size = sum(array.nbytes for array in _arrays(caches))
        self.footprint = Footprint(full=max(1, size // _SIZING_TOKENS))

    def reserve(self, pages: int, window_pages: int) -> None:
        pass

    def prefill(self, span: Span, tokens: list[int]) -> None:
        self._forward(span, mx.array(tokens))
        mx.eval(_arrays(span.lease.state))
        device.wait()

    def decode(self, spans: list[Span], tokens: mx.array) -> mx.array:
        rows = [self._forward(span, tokens[row : row + 1]) for row, span in enumerate(spans)]
        self._touched = [span.lease.state for span in spans]
        return mx.concatenate(rows)[:, -1]

    def launch(self, logits: mx.array) -> None:
        mx.async_eval(logits, _arrays(self._touched))
        self._touched = []

    def _forward(self, span: Span, tokens: mx.array) -> mx.array:
        if span.lease.state is None:
            span.lease.state = self._model.stock_cache()
        return cast(mx.array, self._model.module(tokens[None], cache=span.lease.state))


def _arrays(cache: object) -> list[mx.array]:
    """Every array in a cache of any class."""
    if isinstance(cache, mx.array):
        return [cache]
    if hasattr(cache, "state"):
        cache = list(vars(cache).values())
    if isinstance(cache, list | tuple):
        return [array for part in cache for array in _arrays(part)]
    return []
