"""What changes around a forward pass on CUDA: detours round MLX's slow spots there, and kernels.

Metal needs none of this. The benchmarks give all of it to mlx_lm.server too, so that what they
measure is what a Mac would gain.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
from mlx.nn.layers.convolution import Conv1d
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.quantized import QuantizedEmbedding, QuantizedLinear
from mlx_lm.models import gated_delta

from worker.model.cuda import delta, linear, shapes
from worker.model.hooks.patch import Patches

Stock = Callable[..., mx.array]

_MATRIX_ROWS = 8  # With fewer rows, MLX reads quantised weights once for each.
_WORTH_PADDING = 1 << 15  # outputs. With fewer, its matrix kernel leaves most of the GPU idle.


def install(patches: Patches, *, kernels: bool) -> None:
    """Without `kernels` only MLX's own operations are used, as befits the fallback path."""
    patches.function(mx.fast, "rope", _rope)
    patches.function(mx.fast, "scaled_dot_product_attention", shapes.attention)
    patches.function(QuantizedLinear, "__call__", _flat)
    patches.function(QuantizedEmbedding, "as_linear", _flat)
    patches.function(Conv1d, "__call__", _depthwise)
    if kernels:
        patches.function(gated_delta, "gated_delta_ops", delta.update)
        patches.function(Linear, "__call__", linear.multiply)


def _flat(stock: Stock, layer: Any, x: mx.array) -> mx.array:
    """MLX would read quantised weights once for each row of `[rows, 1, width]`, or of a few."""
    rows = x.size // x.shape[-1]
    if 1 < rows < _MATRIX_ROWS and rows * len(layer.weight) >= _WORTH_PADDING:
        padded = mx.pad(x.reshape(rows, -1), [(0, _MATRIX_ROWS - rows), (0, 0)])
        return stock(layer, padded)[:rows].reshape(*x.shape[:-1], -1)
    if x.ndim < 3 or len(x) == 1:
        return stock(layer, x)
    return mx.unflatten(stock(layer, x.flatten(0, -2)), 0, x.shape[:-1])


def _rope(stock: Stock, x: mx.array, dims: int, **options: Any) -> mx.array:
    """MLX spreads 1,024 threads over pairs, tokens and rows, and CUDA allows 64 for the rows.

    So pairs times tokens, each rounded down to a power of two, must be at least 16, or the launch
    fails. Fewer tokens are padded.
    """
    count, least = x.shape[-2], 32 >> (dims.bit_length() - 1)
    if count >= least:
        return stock(x, dims, **options)
    widths = [(0, 0)] * (x.ndim - 2) + [(0, least - count), (0, 0)]
    return stock(mx.pad(x, widths), dims, **options)[..., :count, :]


def _depthwise(stock: Stock, layer: Any, x: mx.array) -> mx.array:
    """A recurrent layer's short convolution. cuDNN would plan it anew for each length of chunk."""
    channels, taps, _ = layer.weight.shape
    plain = (layer.stride, layer.padding, layer.dilation) == (1, 0, 1)
    if not (plain and layer.groups == channels == x.shape[-1] and taps <= 4):
        return stock(layer, x)
    count = x.shape[1] - taps + 1
    inputs = [x[:, tap : tap + count] for tap in range(taps)]
    output = _weighted_sum(inputs, list(mx.split(layer.weight.swapaxes(0, 2), taps, axis=1)))
    return output + layer.bias if "bias" in layer else output


@partial(mx.compile, shapeless=True)
def _weighted_sum(inputs: list[mx.array], weights: list[mx.array]) -> mx.array:
    first, *others = (x.astype(mx.float32) * w for x, w in zip(inputs, weights, strict=True))
    return sum(others, first).astype(inputs[0].dtype)
