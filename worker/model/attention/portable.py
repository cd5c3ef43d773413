"""Attention in MLX's own operations, a sequence at a time, on slices of the pool.

Every prefill chunk comes through here, and so do decodes on the portable path. Two things would
grow with the context: the copy of pages that are not one run, and the score matrix, where MLX has
no fused kernel. Both are cut into pieces that run in turn, so a chunk can be large at any context.
"""

import io
from dataclasses import dataclass
from functools import cache

import mlx.core as mx

from worker.model import device
from worker.model.kv.layout import KVLayer
from worker.model.kv.pool import Extent, heads_first

# Queries in one call, where attention is unfused. Such a call also computes the scores that the
# causal mask then hides, and smaller blocks have fewer of those.
_GPU_BLOCK, _CPU_BLOCK = 512, 64
_TILE = 16  # A block is a multiple of this many queries, to fill a matrix product's tiles.


@dataclass(frozen=True)
class Scoring:
    """How one layer attends."""

    layer: KVLayer
    scale: float
    window: int | None  # of the model's mask
    sinks: mx.array | None

    @property
    def reach(self) -> int | None:
        """How many keys the first new token sees. A cache may keep fewer than the mask allows."""
        return min(filter(None, [self.layer.window, self.window]), default=None)


class _Turns:
    """Makes pieces of work wait for earlier ones, once their temporaries would pass a limit.

    MLX runs independent operations breadth first, so it would hold all their temporaries at once.
    """

    def __init__(self, limit: int) -> None:
        self.outputs: list[mx.array] = []
        self._limit = limit
        self._held = 0
        self._waiting_for = slice(0, 0)

    def begin(self, size: int, inputs: list[mx.array]) -> list[mx.array]:
        if self._held and self._held + size > self._limit:
            self._held, self._waiting_for = 0, slice(self._waiting_for.stop, len(self.outputs))
        self._held += size
        earlier = self.outputs[self._waiting_for]
        return list(mx.depends(inputs, earlier)) if earlier else inputs


def attend(
    queries: list[mx.array], extents: list[Extent], pool: list[mx.array], how: Scoring, room: int
) -> list[mx.array]:
    """Each sequence's queries, `[1, heads, tokens, dim]`, are those of its extent's last tokens.

    Copied keys and values may take `room` bytes at a time, and scores as much again.
    """
    layer, turns = how.layer, _Turns(room)
    stored = [heads_first(array) for array in layer.among(pool)]
    kv_heads, outputs = stored[0].shape[1], []
    for own, extent in zip(queries, extents, strict=True):
        # A chunk's keys count as copied even from one run, as CUDA's detour pads them.
        in_place = extent.contiguous and own.shape[2] == 1 and not layer.quantized
        head_bytes = 0 if in_place else extent.length * layer.head_bytes
        step, group = max(1, room // max(1, head_bytes)), own.shape[1] // kv_heads
        for head in range(0, kv_heads, step):
            parts, asking, sinks = stored, own, how.sinks
            if step < kv_heads:
                heads = slice(head * group, (head + step) * group)
                parts, asking = [part[:, head : head + step] for part in stored], own[:, heads]
                sinks = None if sinks is None else sinks[heads]
            parts = turns.begin(head_bytes * parts[0].shape[1] + _scores(asking, extent), parts)
            keys, values = layer.decode(*map(extent.read, parts))
            turns.outputs.append(_in_blocks(asking, keys, values, sinks, how, room))
        outputs.append(_joined(turns.outputs[kv_heads // -step :], axis=1))
    return outputs


def _scores(queries: mx.array, extent: Extent) -> int:
    """The bytes of an unfused call's scores, and of their softmax."""
    return 2 * queries.shape[1] * queries.shape[2] * extent.length * queries.itemsize


def _in_blocks(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    sinks: mx.array | None,
    how: Scoring,
    room: int,
) -> mx.array:
    _, heads, count, _ = queries.shape
    length = keys.shape[2]
    if count == 1:  # A GPU has a fused kernel for one query.
        return (_once if device.on_gpu() else _unfused)(queries, keys, values, sinks, how)
    shapes = heads, *keys.shape[1::2], values.shape[3], 1 << (count.bit_length() - 1)
    if is_fused(*shapes, queries.dtype, bool(how.window), sinks is not None):
        return _once(queries, keys, values, sinks, how)
    row_bytes, turns = 2 * heads * length * queries.itemsize, _Turns(room)
    size = max(1, min(_largest_block(), room // row_bytes))
    size = size - size % _TILE or size
    for first in range(0, count, size):
        start, end = length - count + first, length - count + min(count, first + size)
        seen = slice(max(0, start + 1 - how.window) if how.window else 0, end)
        (block,) = turns.begin(size * row_bytes, [queries[:, :, first : first + size]])
        turns.outputs.append(_unfused(block, keys[:, :, seen], values[:, :, seen], sinks, how))
    return _joined(turns.outputs, axis=2)


def _unfused(
    queries: mx.array, keys: mx.array, values: mx.array, sinks: mx.array | None, how: Scoring
) -> mx.array:
    """MLX's own unfused attention reads a KV head once for each query head, and masks every score.

    Here a KV head's queries share one matrix product, and only the newest keys' scores are masked.
    """
    (_, heads, count, dim), (_, kv_heads, length, _) = queries.shape, keys.shape
    if sinks is not None or (how.window and how.window < length):
        return _once(queries, keys, values, sinks, how)
    scores = (queries * how.scale).reshape(1, kv_heads, -1, dim) @ keys.swapaxes(2, 3)
    if count > 1:
        ceiling = _causal_ceiling(scores.dtype)[:count, :count]
        masked = scores.reshape(heads, count, length).at[..., -count:].minimum(ceiling)
        scores = masked.reshape(scores.shape)
    return (mx.softmax(scores, axis=-1, precise=True) @ values).reshape(1, heads, count, -1)


@cache
def _causal_ceiling(dtype: mx.Dtype) -> mx.array:
    """Infinite where a block's query may see a key of that block, and minus infinity elsewhere."""
    return mx.where(mx.tri(_largest_block(), dtype=mx.bool_), mx.inf, -mx.inf).astype(dtype)


def _largest_block() -> int:
    return _GPU_BLOCK if device.on_gpu() else _CPU_BLOCK


def _once(
    queries: mx.array, keys: mx.array, values: mx.array, sinks: mx.array | None, how: Scoring
) -> mx.array:
    count = queries.shape[2]
    return mx.fast.scaled_dot_product_attention(
        queries,
        keys,
        values,
        scale=how.scale,
        mask="causal" if count > 1 else None,
        window_size=how.window if how.window and how.window < keys.shape[2] else -1,
        sinks=sinks,
    )


@cache
def is_fused(
    heads: int,
    kv_heads: int,
    key_dim: int,
    value_dim: int,
    count: int,
    dtype: mx.Dtype,
    slides: bool,
    has_sinks: bool,
) -> bool:
    """Whether MLX picks one kernel for such a call. That depends on the chip, so ask its graph."""
    shapes = (heads, count, key_dim), (kv_heads, 4096, key_dim), (kv_heads, 4096, value_dim)
    queries, keys, values = (mx.zeros((1, *shape), dtype) for shape in shapes)
    output = mx.fast.scaled_dot_product_attention(
        queries,
        keys,
        values,
        scale=1,
        mask="causal",
        window_size=count if slides else -1,
        sinks=mx.zeros(heads, dtype) if has_sinks else None,
    )
    mx.export_to_dot(graph := io.StringIO(), output)
    return "Softmax" not in graph.getvalue()


def _joined(parts: list[mx.array], axis: int) -> mx.array:
    return parts[0] if len(parts) == 1 else mx.concatenate(parts, axis)
