"""The log of a pass with guesses, from which its recurrent layers are run again."""

import io
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn

from worker.model.hooks.patch import Patches
from worker.model.hooks.replay import Taps


def graph(array):
    mx.export_to_dot(text := io.StringIO(), array)
    return text.getvalue()


def test_logged_values_come_back_unchanged_and_cost_no_operation():
    layer, tokens, x = nn.Linear(4, 4), mx.zeros((1, 3)), mx.ones((1, 3, 4))
    taps, expected = Taps(SimpleNamespace(mixers=[], projections=[layer])), layer(x).tolist()
    with Patches() as patches:
        log = taps.record(patches, tokens)
        mx.eval(given := layer(x))
        given[:] = 0
    for _ in range(2):
        with Patches() as patches:
            taps.replay(patches, tokens, log)
            recalled = layer(2 * x)
        assert "rectangle" not in graph(recalled)  # Each operation is drawn as one.
        assert recalled.tolist() == expected
        recalled[:] = 0
