"""Several adapters' matrices for one layer, joined so that one product serves all of a batch.

A linear layer's adapters are joined along their ranks. Every token then meets all of them in two
thin products, and a mask between the two keeps only its own adapter's columns. No rank is padded.

That would read every adapter's part of each chosen expert, which can outweigh the expert itself. So
the adapters of a layer of experts are joined along the experts, and each token gathers its own.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np


class Member(NamedTuple):
    adapter: int
    size: int  # along the first axis of the stack: its rank, or the number of experts
    scale: float


class Routing(NamedTuple):
    """What each row of a layer's input takes from a stack. Stacks with equal members share it."""

    mask: mx.array | None  # which part of the first product counts; None if all of it does
    scales: mx.array
    starts: mx.array | None  # where each row's adapter begins among the stacked experts


@dataclass(frozen=True)
class Stack:
    """`a` is `[ranks, inputs]` and `b` is `[ranks, outputs]`.

    For experts they are `[experts, rank, inputs]` and `[experts, outputs, rank]`.
    """

    a: mx.array
    b: mx.array
    members: tuple[Member, ...]

    @property
    def has_experts(self) -> bool:
        return self.a.ndim == 3

    def accepts(self, other: "Stack") -> bool:
        return (self.a.dtype, self.a.shape[1:]) == (other.a.dtype, other.a.shape[1:])

    def joined(self, other: "Stack") -> "Stack":
        a, b = mx.concatenate([self.a, other.a]), mx.concatenate([self.b, other.b])
        return Stack(a, b, self.members + other.members)

    def only(self, adapter: int) -> "Stack | None":
        """A view of that adapter's part, if it has one."""
        start = 0
        for member in self.members:
            if member.adapter == adapter:
                own = slice(start, start + member.size)
                return Stack(self.a[own], self.b[own], (member,))
            start += member.size
        return None

    def without(self, adapter: int) -> "Stack | None":
        """A copy, since a view would keep the adapter's memory. None if no member is left."""
        others = tuple(member for member in self.members if member.adapter != adapter)
        if len(others) in (0, len(self.members)):
            return self if others else None
        kept = mx.array(np.flatnonzero(self._owners() != adapter))
        return replace(self, a=self.a[kept], b=self.b[kept], members=others)

    def routing(self, adapters: mx.array | None) -> Routing:
        """`adapters` has an id for each row of the input. With None, all have the one member's."""
        scales = mx.array([member.scale for member in self.members])
        if adapters is None:
            return Routing(None, scales, None)
        chosen = mx.equal(adapters[:, None], mx.array([each.adapter for each in self.members]))
        scales = (chosen * scales).sum(axis=1, keepdims=True)
        if not self.has_experts:
            return Routing(mx.equal(adapters[:, None], mx.array(self._owners())), scales, None)
        starts = mx.array([0, *accumulate(member.size for member in self.members[:-1])])
        own_start = (chosen * starts).sum(axis=1).astype(mx.uint32)
        return Routing(chosen.any(axis=1, keepdims=True), scales, own_start)

    def add_linear(self, y: mx.array, x: mx.array, routing: Routing) -> mx.array:
        """`y` is what the base layer made of `x`."""
        low = _masked(x.flatten(0, -2) @ self.a.T, routing)
        return _add(y, low @ self.b, routing.scales, x.dtype)

    def add_experts(
        self, y: mx.array, x: mx.array, experts: mx.array, routing: Routing, *, in_order: bool
    ) -> mx.array:
        if routing.starts is not None:
            experts, in_order = experts + routing.starts.reshape(experts.shape), False
        gather = partial(mx.gather_mm, rhs_indices=experts, sorted_indices=in_order)
        low = gather(x, self.a.swapaxes(1, 2))
        low = _masked(low.flatten(0, -2), routing).reshape(low.shape)
        return _add(y, gather(low, self.b.swapaxes(1, 2)).flatten(0, -2), routing.scales, x.dtype)

    def _owners(self) -> Any:
        ids, sizes, _ = zip(*self.members, strict=True)
        return np.repeat(np.array(ids, np.int32), sizes)


def _masked(low: mx.array, routing: Routing) -> mx.array:
    """Multiplying by zero would not do: an overflow in another row's adapter would stay NaN."""
    return low if routing.mask is None else mx.where(routing.mask, low, 0)


def _add(y: mx.array, z: mx.array, scales: mx.array, dtype: mx.Dtype) -> mx.array:
    """Rounds where mlx-lm does. Reshaping comes first, so that the rest compiles to one kernel."""
    scales = scales.reshape(*y.shape[:-1], 1) if scales.size > 1 else scales
    return y + (scales.astype(z.dtype) * z.reshape(y.shape)).astype(dtype)
