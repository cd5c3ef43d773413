"""The detours change no result, so they run on any device."""

import mlx.core as mx
import pytest
from mlx import nn
from mlx.utils import tree_map

from worker.model import device
from worker.model.cuda import detours, shapes
from worker.model.hooks.patch import Patches


@pytest.mark.parametrize(("dims", "count"), [(2, 1), (8, 3), (16, 1), (20, 1), (32, 1)])
def test_many_rows_rotate_however_few_their_dimensions(dims, count):
    rope, x, offsets = nn.RoPE(dims), mx.random.normal((300, 4, count, 32)), mx.arange(300)
    with Patches() as patches:
        detours.install(patches, kernels=False)
        found = rope(x, offset=offsets)
    expected = mx.concatenate([rope(x[row : row + 1], offset=row) for row in range(300)])
    assert mx.allclose(found, expected, atol=1e-3)


@pytest.mark.skipif(device.on_gpu(), reason="it would spend minutes compiling MLX's kernels")
@pytest.mark.parametrize(
    ("tokens", "vocabulary", "reached"),
    [
        ((5, 1), 32, [(5, 64), (5, 64)]),
        ((5, 1), 8192, [(5, 64), (8, 64)]),
        ((1, 4), 8192, [(1, 4, 64), (8, 64)]),
        ((3, 3), 8192, [(9, 64), (9, 64)]),
        ((1, 1), 32768, [(1, 1, 64), (1, 1, 64)]),
    ],
)
def test_a_batch_reaches_quantised_weights_as_one_matrix(monkeypatch, tokens, vocabulary, reached):
    layer, head = nn.QuantizedLinear(64, 64), nn.QuantizedEmbedding(vocabulary, 64)
    x = mx.random.normal((*tokens, 64))
    expected, shapes, product = head.as_linear(layer(x)), [], mx.quantized_matmul

    def noting(x, *arguments, **options):
        shapes.append(x.shape)
        return product(x, *arguments, **options)

    monkeypatch.setattr(mx, "quantized_matmul", noting)
    with Patches() as patches:
        detours.install(patches, kernels=False)
        found = head.as_linear(layer(x))
    assert shapes == reached
    assert found.shape == expected.shape
    assert mx.allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("window", [-1, 7])
@pytest.mark.parametrize(("count", "length"), [(5, 5), (3, 512), (40, 513), (600, 600), (9, 1030)])
def test_padding_a_chunk_to_a_fixed_shape_changes_nothing(count, length, window):
    stock = mx.fast.scaled_dot_product_attention
    arrays = mx.random.normal((1, 2, count, 8)), *mx.random.normal((2, 1, 1, length, 8))
    options = {"scale": 1, "mask": "causal", "window_size": window}
    assert mx.allclose(
        shapes.padded(stock, *arrays, **options), stock(*arrays, **options), atol=1e-4
    )


@pytest.mark.parametrize(("groups", "bias"), [(8, False), (8, True), (2, False)])
def test_a_short_convolution_gives_the_same_without_cudnn(groups, bias):
    layer = nn.Conv1d(8, 8, 4, groups=groups, bias=bias)
    layer.update(tree_map(lambda array: mx.random.normal(array.shape), layer.parameters()))
    for x in (mx.random.normal((3, 4, 8)), mx.random.normal((1, 20, 8))):
        with Patches() as patches:
            detours.install(patches, kernels=False)
            found = layer(x)
        assert mx.allclose(found, layer(x), atol=1e-4)
