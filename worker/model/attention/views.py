"""The pool as one forward pass sees it: one sequence, a batch of decodes, or packed chunks.

A model gets real keys, values and masks from its cache, but MLX computes those only for a model
that reads them itself. The usual model hands them straight to its attention function. That call
lands in `View.attention`, which knows them by their identity and reads the pages instead.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate, groupby
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.models.base import create_causal_mask

from worker.model.attention import kernel, portable
from worker.model.attention.portable import Scoring
from worker.model.batch import Row
from worker.model.hooks.attention import Mask
from worker.model.kv.layout import KVLayer
from worker.model.kv.pool import Extent, heads_first, slots, table_of


class Pages(NamedTuple):
    """What every view of one runner's pool has in common."""

    arrays: list[mx.array]  # A write replaces an entry of this list.
    size: int  # of a page, in tokens
    room: int  # bytes for attention's temporaries: see `portable.attend`
    # Most models want a mask of [rows, heads, queries, keys]; some split the heads into two axes.
    mask_rank: int


class View(ABC):
    offset: int | mx.array
    end: int | mx.array

    def __init__(self, pages: Pages) -> None:
        self.pages = pages
        self._slots: dict[bool, mx.array] = {}
        self._extents: dict[tuple[bool, int | None], list[Extent]] = {}
        # By id. Each entry holds its arrays, so that no id is used again meanwhile.
        self._fetched: dict[int, tuple[mx.array, mx.array, KVLayer]] = {}
        self._masks: dict[int, tuple[Mask, int | None]] = {}
        self._attended: set[int] = set()

    @property
    def gathered(self) -> bool:
        """Whether the model has read any keys itself."""
        return len(self._attended) < len(self._fetched)

    def update(self, layer: KVLayer, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        """Write the new tokens' keys and values, and give those of all that they attend to."""
        sliding = bool(layer.window)
        if sliding not in self._slots:
            self._slots[sliding] = self._new_slots(sliding)
        for index, new in enumerate(layer.pack(keys, values), layer.first):
            if new.size:
                self.pages.arrays[index][self._slots[sliding]] = new.transpose(0, 2, 1, 3)
        keys, values = layer.unpack(*self._read(layer))
        self._fetched[id(keys)] = keys, values, layer
        return keys, values

    def mask(self, layer: KVLayer, window: int | None, as_array: bool) -> Mask:
        mask = self._mask(layer, window, as_array)
        if isinstance(mask, mx.array):
            self._masks[id(mask)] = mask, window
        return mask

    def attention(
        self,
        stock: Callable[..., mx.array],
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        cache: object,
        scale: float,
        mask: Mask,
        sinks: mx.array | None = None,
    ) -> mx.array:
        """Stands in for mlx-lm's function, to which it leaves arrays that the model has changed."""
        fetched, made = self._fetched.get(id(keys)), self._masks.get(id(mask))
        plain = isinstance(mask, str) or (mask is None and queries.shape[2] == 1)
        if fetched is None or fetched[1] is not values or not (made or plain):
            return stock(queries, keys, values, cache, scale, mask, sinks)
        self._attended.add(id(keys))
        layer = fetched[2]
        window = (made[1] if made else None) or layer.window
        return self.attend(queries, Scoring(layer, scale, window, sinks))

    def attend(self, queries: mx.array, how: Scoring) -> mx.array:
        """Rotated pages stay so: turning the queries and the output is far less work."""
        return how.layer.restore(self._attend(how.layer.align(queries), how))

    @abstractmethod
    def _attend(self, queries: mx.array, how: Scoring) -> mx.array: ...

    @abstractmethod
    def _new_slots(self, sliding: bool) -> mx.array:
        """Where the new tokens go, as `[rows, tokens]`."""

    @abstractmethod
    def _read(self, layer: KVLayer) -> list[mx.array]:
        """A layer's keys and values as they are stored, each `[rows, kv_heads, tokens, dim]`."""

    @abstractmethod
    def _mask(self, layer: KVLayer, window: int | None, as_array: bool) -> Mask: ...

    def _by_row(self, rows: list[Row], queries: list[mx.array], how: Scoring) -> list[mx.array]:
        extents = self._extents_of(rows, how.layer, how.reach)
        return portable.attend(queries, extents, self.pages.arrays, how, self.pages.room)

    def _extents_of(self, rows: list[Row], layer: KVLayer, window: int | None) -> list[Extent]:
        sliding = bool(layer.window)
        if (sliding, window) not in self._extents:
            self._extents[sliding, window] = [
                Extent(
                    table_of(r, sliding=sliding),
                    max(layer.skips, first_seen(r.start, window)),
                    r.end,
                    self.pages.size,
                )
                for r in rows
            ]
        return self._extents[sliding, window]


class LayerCache:
    """What a model's attention layer gets in place of mlx-lm's KVCache."""

    def __init__(self, view: View, layer: KVLayer) -> None:
        self.offset = view.offset
        self._view = view
        self._layer = layer

    def make_mask(self, _: int, return_array: bool = False, window_size: int | None = None) -> Mask:
        return self._view.mask(self._layer, window_size or self._layer.window, return_array)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        self.offset = self._view.end
        self.keys, self.values = self._view.update(self._layer, keys, values)
        return self.keys, self.values

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        """For a later layer that shares them."""
        return self.keys, self.values

    @property
    def start_position(self) -> int:
        """The position of the first key that is fetched, for attention in fixed chunks."""
        if not isinstance(self._view.offset, int):
            raise TypeError("the rows of a batch have no one start position")
        return first_seen(self._view.offset, self._layer.window)

    def maybe_trim_front(self) -> None:
        """Nothing to do: the scheduler frees the pages."""


def first_seen(start: int, window: int | None) -> int:
    """The earliest position that a query at `start` attends to."""
    return max(0, start + 1 - window) if window else 0


class Single(View):
    """One sequence. The model gets exactly its keys and values, as from a stock cache."""

    def __init__(self, pages: Pages, row: Row) -> None:
        super().__init__(pages)
        self.offset, self.end = row.start, row.end
        self._row = row

    def _attend(self, queries: mx.array, how: Scoring) -> mx.array:
        return self._by_row([self._row], [queries], how)[0]

    def _new_slots(self, sliding: bool) -> mx.array:
        return mx.array(_slots_of(self._row, sliding, self.pages.size)[None])

    def _read(self, layer: KVLayer) -> list[mx.array]:
        (extent,) = self._extents_of([self._row], layer, layer.window)
        return [extent.read(heads_first(array)) for array in layer.among(self.pages.arrays)]

    def _mask(self, layer: KVLayer, window: int | None, as_array: bool) -> Mask:
        count, start = self._row.count, self._row.start
        before = start - first_seen(start, layer.window)
        if (window and before + count > window) or (as_array and count > 1):
            return create_causal_mask(count, before, window_size=window)  # type: ignore[no-any-return]
        return "causal" if count > 1 else None


class Ragged(View):
    """Sequences of any lengths, each with the same number of new tokens.

    A model that reads their keys itself gets them padded on the left.
    """

    def __init__(
        self,
        pages: Pages,
        offsets: mx.array,
        tables: list[mx.array],
        count: int,
        rows: list[Row] | None,
    ) -> None:
        """With `rows`, MLX attends to one at a time. Without, the kernel takes the whole batch."""
        super().__init__(pages)
        self.offset, self.end = offsets, offsets + count
        self._tables = tables  # of the full pool, and then of the window pool
        self.positions = offsets[:, None] + mx.arange(count)
        self._back = mx.arange(1 - tables[0].shape[1] * pages.size, 1)  # from the newest key
        self._rows = rows
        self._padded: dict[int | None, tuple[mx.array, mx.array]] = {}

    def _attend(self, queries: mx.array, how: Scoring) -> mx.array:
        if self._rows:
            return mx.concatenate(self._by_row(self._rows, [*mx.split(queries, len(queries))], how))
        table = self._tables[bool(how.layer.window)]
        keys, values = how.layer.among(self.pages.arrays)
        return kernel.attend(queries, keys, values, table, self._ends, self.pages.size, how)

    @cached_property
    def _ends(self) -> mx.array:
        return kernel.padded(self.positions.flatten() + 1)

    def _new_slots(self, sliding: bool) -> mx.array:
        return self._slots_at(self.positions, sliding)

    def _slots_at(self, positions: mx.array, sliding: bool) -> mx.array:
        size = self.pages.size
        pages = mx.take_along_axis(self._tables[sliding], positions // size, axis=1)
        return pages * size + positions % size

    def _padded_for(self, layer: KVLayer) -> tuple[mx.array, mx.array]:
        """The position and slot of each padded key. Padding has a negative position."""
        if layer.window not in self._padded:
            length = len(self._back)
            if layer.window:
                length = min(length, layer.window + self.positions.shape[1] - 1)
            positions = self.positions[:, -1:] + self._back[-length:]
            found = self._slots_at(mx.maximum(positions, 0), bool(layer.window))
            self._padded[layer.window] = positions, found
        return self._padded[layer.window]

    def _read(self, layer: KVLayer) -> list[mx.array]:
        _, found = self._padded_for(layer)
        arrays = layer.among(self.pages.arrays)
        return [mx.take(array, found, axis=0).transpose(0, 2, 1, 3) for array in arrays]

    def _mask(self, layer: KVLayer, window: int | None, as_array: bool) -> Mask:
        keys, queries = self._padded_for(layer)[0][:, None], self.positions[:, :, None]
        mask = (keys >= 0) & (keys <= queries)
        if window:
            mask &= keys > queries - window
        return mx.expand_dims(mask, list(range(1, self.pages.mask_rank - 2)))


class Packed(Ragged):
    """The chunks of several prompts, and perhaps some decodes, with no padding.

    To the model each token is a row of a decode batch, at its own position. Only attention sees
    them as chunks again.
    """

    def __init__(self, pages: Pages, rows: list[Row], decodes: Ragged | None) -> None:
        """`decodes` is a view of the first rows, which have one token each."""
        offsets = np.concatenate([np.arange(row.start, row.end, dtype=np.int32) for row in rows])
        # No model that reads padded keys is packed, so their tables need only the right shape.
        tables = [mx.zeros((len(offsets), 1), mx.int32)] * 2
        super().__init__(pages, mx.array(offsets), tables, 1, None)
        self._all, self._decodes = rows, decodes
        self._first = len(decodes.positions) if decodes else 0
        # A prompt is cut wherever it needs a snapshot, but attention can take its pieces as one.
        pieces = [list(own) for _, own in groupby(rows[self._first :], lambda row: row.slot)]
        self._chunks = [_joined(own) for own in pieces]
        self._cuts = list(accumulate(chunk.count for chunk in self._chunks[:-1]))

    def _attend(self, queries: mx.array, how: Scoring) -> mx.array:
        parts = [*mx.split(queries[self._first :].swapaxes(0, 2), self._cuts, axis=2)]
        outputs = [output.swapaxes(0, 2) for output in self._by_row(self._chunks, parts, how)]
        if self._decodes:
            outputs.insert(0, self._decodes._attend(queries[: self._first], how))
        return mx.concatenate(outputs)

    def _new_slots(self, sliding: bool) -> mx.array:
        found = [_slots_of(row, sliding, self.pages.size) for row in self._all]
        return mx.array(np.concatenate(found)[:, None])


def _slots_of(row: Row, sliding: bool, page_size: int) -> "np.typing.NDArray[np.int32]":
    return slots(table_of(row, sliding=sliding), row.start, row.end, page_size)


def _joined(pieces: list[Row]) -> Row:
    last, tokens = pieces[-1], [token for piece in pieces for token in piece.tokens]
    return Row(pieces[0].start, tokens, last.pages, last.window_pages, last.slot)
