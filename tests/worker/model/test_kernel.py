"""The decode kernel against MLX's own attention, which is what the portable path calls."""

import mlx.core as mx
import numpy as np
import pytest

from worker.model import shapes
from worker.model.kernels import decode
from worker.model.pool import Extent, heads_first

needs_gpu = pytest.mark.skipif(not decode.available(), reason="the kernel needs a GPU")

PAGE = 16
LENGTHS = [1, 15, 16, 17, 32, 33, 127, 128, 129, 1000, 4500]
TOLERANCE = {mx.float32: 1e-4, mx.float16: 2e-3, mx.bfloat16: 1.6e-2}


def compare(dtype, heads, kv_heads, key_dim, value_dim=None, window=None, sinks=False, count=1):
    mx.random.seed(0)
    lengths = [length + count - 1 for length in LENGTHS]
    width = -(-max(lengths) // PAGE)
    order = np.random.default_rng(0).permutation(len(lengths) * width)
    tables = order.reshape(-1, width).astype(np.int32)
    keys = mx.random.normal((order.size * PAGE, kv_heads, key_dim)).astype(dtype)
    values = mx.random.normal((order.size * PAGE, kv_heads, value_dim or key_dim)).astype(dtype)
    queries = (mx.random.normal((len(lengths), heads, count, key_dim)) * 3).astype(dtype)
    sinks = mx.random.normal((heads,)).astype(dtype) * 3 if sinks else None
    ends = mx.array(LENGTHS)[:, None] + mx.arange(count)
    scale = key_dim**-0.5
    found = decode.paged_attention(
        queries, keys, values, mx.array(tables), ends, PAGE, scale, window, sinks
    )
    assert found.dtype == dtype
    for row, length in enumerate(LENGTHS):
        for at, end in enumerate(range(length, length + count)):
            extent = Extent(tables[row], max(0, end - (window or end)), end, PAGE)
            expected = mx.fast.scaled_dot_product_attention(
                queries[row : row + 1, :, at : at + 1].astype(mx.float32),
                extent.read(heads_first(keys)).astype(mx.float32),
                extent.read(heads_first(values)).astype(mx.float32),
                scale=scale,
                sinks=None if sinks is None else sinks.astype(mx.float32),
            )
            assert mx.abs(found[row, :, at] - expected[0, :, 0]).max() < TOLERANCE[dtype], end


@needs_gpu
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(9, 3, 64), (32, 8, 128), (8, 1, 256)])
def test_head_sizes_groups_and_types(dtype, heads, kv_heads, size):
    compare(dtype, heads, kv_heads, size)


@needs_gpu
@pytest.mark.parametrize(
    "case",
    [
        {"heads": 4, "kv_heads": 4, "key_dim": 80},
        {"heads": 14, "kv_heads": 2, "key_dim": 192, "value_dim": 128, "count": 3},
        {"heads": 8, "kv_heads": 2, "key_dim": 64, "window": 100, "sinks": True},
    ],
)
def test_odd_sizes_windows_and_sinks(case):
    compare(mx.bfloat16, **case)


@pytest.mark.parametrize(("count", "length"), [(5, 5), (3, 512), (40, 513), (600, 600), (9, 1030)])
def test_padding_a_chunk_to_a_fixed_shape_changes_nothing(count, length):
    queries = mx.random.normal((1, 2, count, 8))
    keys, values = mx.random.normal((2, 1, 1, length, 8))
    expected = mx.fast.scaled_dot_product_attention(queries, keys, values, scale=1, mask="causal")
    found = shapes.causal_attention(queries, keys, values, 1, None)
    assert mx.allclose(found, expected, atol=1e-4)
