"""Running a pass's recurrent layers again, without reading their weights again.

A mixer is a few large projections around a cheap recurrence. One pass logs what went into each
mixer and what its projections gave. A later call of the model is handed those values, so everything
that would have computed them is never evaluated, and only the recurrences run.
"""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.models import gated_delta

from worker.model.hooks.patch import Patches
from worker.model.hooks.structure import Structure

Stock = Callable[..., Any]
Log = list[list[mx.array]]  # for each place, the values that passed it, each `[rows, tokens, ...]`
# Called with a place, an array whose shape tells whether it has a row for each token, and the way
# to compute the value.
Tap = Callable[[int, mx.array, Callable[[], mx.array]], mx.array]

_DELTA_INPUTS = 5  # queries, keys, values, decays and rates; the state and the mask follow
_INPUTS, _DELTA, _PROJECTIONS = range(3)  # places; each projection has its own


class Taps:
    """The places in a model at which values are logged, and later put back in the same order."""

    def __init__(self, structure: Structure) -> None:
        self._mixers, self._projections = structure.mixers, structure.projections

    def record(self, patches: Patches, tokens: mx.array) -> Log:
        """The log fills as the pass over `tokens` is built."""
        log: Log = [[] for _ in range(_PROJECTIONS + len(self._projections))]

        def note(place: int, like: mx.array, compute: Callable[[], mx.array]) -> mx.array:
            value = compute()
            if like.shape[:2] == tokens.shape:
                # A model may assign into the handle that it gets. `copy` gives another handle to
                # the same data, where `mx.array` would launch a kernel to copy it.
                log[place].append(copy(value))
            return value

        self._install(patches, note)
        return log

    def replay(self, patches: Patches, tokens: mx.array, log: Log) -> None:
        left = [values[::-1] for values in log]

        def recall(place: int, like: mx.array, compute: Callable[[], mx.array]) -> mx.array:
            logged = left[place] and like.shape[:2] == tokens.shape
            return copy(left[place].pop()) if logged else compute()

        self._install(patches, recall)

    def _install(self, patches: Patches, tap: Tap) -> None:
        for mixer in self._mixers:
            patches.call(mixer, partial(_mixer, tap))
        for place, layer in enumerate(self._projections, _PROJECTIONS):
            patches.call(layer, partial(_projection, tap, place))
        # With the delta rule's own inputs logged, a replay also skips the convolution and norms.
        for name in ("gated_delta_ops", "gated_delta_kernel"):
            patches.function(gated_delta, name, partial(_delta, tap))


def _mixer(tap: Tap, stock: Stock, /, *args: Any, **named: Any) -> Any:
    own = partial(_argument, tap, _INPUTS)
    return stock(*map(own, args), **{name: own(value) for name, value in named.items()})


def _projection(tap: Tap, place: int, stock: Stock, x: mx.array) -> mx.array:
    return tap(place, x, lambda: stock(x))


def _delta(tap: Tap, stock: Stock, /, *args: Any, **named: Any) -> Any:
    inputs = map(partial(_argument, tap, _DELTA), args[:_DELTA_INPUTS])
    return stock(*inputs, *args[_DELTA_INPUTS:], **named)


def _argument(tap: Tap, place: int, value: Any) -> Any:
    """A mask is left alone: only a replay has one, to say how many of each row's tokens count."""
    if isinstance(value, mx.array) and value.dtype != mx.bool_:
        return tap(place, value, lambda: value)
    return value
