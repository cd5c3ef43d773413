"""Watching a forward pass, to learn a model's structure without knowing its architecture."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx

from worker.model.hooks.patch import Patches


@dataclass(eq=False)
class Call:
    layer: Any
    arguments: list[Any]
    caller: "Call | None"
    output: Any = None


def trace(module: Any, forward: Callable[[], object]) -> list[Call]:
    """The call of each layer during `forward`, in the order in which they began.

    The arrays in them are lazy, and hold on to the weights and caches that they were made from.
    """
    calls: list[Call] = []
    unfinished: list[Call] = []

    def watch(layer: Any, stock: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
        call = Call(layer, [*args, *named.values()], unfinished[-1] if unfinished else None)
        calls.append(call)
        unfinished.append(call)
        output = stock(*args, **named)
        # The call keeps its own handle, as the model may assign into the array that it is given.
        unfinished.pop().output = copy(output) if isinstance(output, mx.array) else output
        return output

    with Patches() as patches:
        for layer in {id(layer): layer for layer in module.modules() if callable(layer)}.values():
            patches.call(layer, partial(watch, layer))
        forward()
    return calls
