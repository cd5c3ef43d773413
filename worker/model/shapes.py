"""Prefill attention in a few fixed shapes, for CUDA, where planning each new shape takes 90 ms."""

import mlx.core as mx

from worker.model import device

_STEP = 1024


def plans_each_shape(queries: mx.array) -> bool:
    """Whether MLX gives this attention to cuDNN."""
    return queries.shape[-1] <= 128 and queries.dtype != mx.float32 and device.on_cuda()


def causal_attention(
    queries: mx.array, keys: mx.array, values: mx.array, scale: float, sinks: mx.array | None
) -> mx.array:
    """Pad the end of all three alike, which the causal mask hides, and the queries' start."""
    count, length = queries.shape[2], keys.shape[2]
    after = -length % (_STEP if length > _STEP // 2 else _STEP // 2)
    before = min(-(count + after) % _STEP, length - count)
    output = mx.fast.scaled_dot_product_attention(
        _pad(queries, before, after),
        _pad(keys, 0, after),
        _pad(values, 0, after),
        scale=scale,
        mask="causal",
        sinks=sinks,
    )
    return output[:, :, before : before + count]


def _pad(array: mx.array, before: int, after: int) -> mx.array:
    # Tokens first, as they come; strides are part of a shape, so always lay them out alike.
    tokens_first = array.transpose(0, 2, 1, 3)
    if before or after:
        tokens_first = mx.pad(tokens_first, [(0, 0), (before, after), (0, 0), (0, 0)])
    return mx.contiguous(tokens_first).transpose(0, 2, 1, 3)
