"""Bounds on each entry."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adagrad_jax._checks import is_concrete
from adagrad_jax._numerics import widen
from adagrad_jax._trees import (
    PyTree,
    by_path,
    describe,
    entry_of_each_leaf,
    flatten,
    is_none,
    overlap,
    pytree_dataclass,
)
from adagrad_jax.sets.base import (
    Bounds,
    ConvexSet,
    Diameters,
    combine,
    constrained,
    fits,
    narrow_like,
)


def _is_vector(node: Any) -> bool:
    return isinstance(node, list | tuple) and all(np.isscalar(item) for item in node)


@pytree_dataclass()
@dataclasses.dataclass(frozen=True)
class Box(ConvexSet):
    """The set `lower <= x <= upper`. Its projection is a clip, whatever the metric.

    Args:
        lower: A number, an array that broadcasts to each leaf, or a tree prefix of those.
            None or `-inf` leaves that side open.
        upper: Likewise.

    Examples:
        >>> aj.sets.Box(0.0, 1.0).project(jnp.array([-1.0, 0.5, 2.0]))
        Array([0. , 0.5, 1. ], dtype=float32)
    """

    lower: PyTree
    upper: PyTree

    def __post_init__(self) -> None:
        if not is_concrete(self.lower, self.upper):
            return
        lowers, uppers = (
            {path: b for path, b in by_path(side, _is_vector).items() if b is not None} or {(): end}
            for side, end in ((self.lower, -math.inf), (self.upper, math.inf))
        )
        for here, low in lowers.items():
            for there, high in uppers.items():
                if overlap(here, there):
                    _check_interval(np.asarray(low, float), np.asarray(high, float))

    def bounds(self, like: PyTree) -> Bounds:
        """For each leaf, None included, its lower and upper bound (None where open)."""
        leaves = by_path(like)

        def side(name: str, bound: PyTree) -> list[Any]:
            if () in leaves and isinstance(bound, list | tuple):
                bound = jnp.asarray(bound, float)
            values = entry_of_each_leaf(by_path(bound), like, name)
            for (path, leaf), value in zip(leaves.items(), values, strict=True):
                if leaf is not None and not fits(np.shape(value), np.shape(leaf)):
                    raise ValueError(
                        f"`{name}` has shape {np.shape(value)}, which does not broadcast to "
                        f"{describe(path)} of shape {np.shape(leaf)}."
                    )
            return values

        return list(zip(side("lower", self.lower), side("upper", self.upper), strict=True))

    def separates_rows(self, ndim: int) -> bool:
        """Always true: every entry is constrained on its own."""
        return True

    def _intervals(self, point: PyTree) -> Iterator[tuple[int, Array, Array, Array]]:
        """Each constrained leaf: its position, its widened value, and its two bounds."""
        bounds = self.bounds(point)
        for i, leaf in constrained(jax.tree.leaves(point, is_none)).items():
            x, (lower, upper) = widen(leaf), bounds[i]
            lower = jnp.asarray(-jnp.inf if lower is None else lower, x.dtype)
            yield i, x, lower, jnp.asarray(jnp.inf if upper is None else upper, x.dtype)

    def project(self, point: PyTree, metric: PyTree = None) -> PyTree:
        """Clips `point`; the metric makes no difference."""
        self.check(point)
        return _clip(self, point)

    def contains(self, point: PyTree, tol: float | None = None) -> Array:
        """Whether `point` is in the box: exactly, or up to `tol` times a leaf's largest entry."""
        inside = jnp.array(True)
        for _, x, lower, upper in self._intervals(point):
            slack = 0 if tol is None else tol * jnp.max(jnp.abs(x))
            inside &= jnp.all((lower - slack <= x) & (x <= upper + slack))
        return inside

    def support(self, direction: PyTree) -> Array:
        """The largest inner product of `direction` with a point of the box."""
        terms = (
            jnp.sum(d * jnp.where(d > 0, upper, jnp.where(d < 0, lower, 0)))
            for _, d, lower, upper in self._intervals(direction)
        )
        return jnp.asarray(sum(terms, 0.0))

    def diameters(self, like: PyTree) -> Diameters:
        """The lengths of the box's diagonal and of its longest side."""
        sides = [upper - lower + jnp.zeros_like(x) for _, x, lower, upper in self._intervals(like)]
        return combine([Diameters(side, side) for side in sides])


def _check_interval(low: np.ndarray, high: np.ndarray) -> None:
    low, high = np.broadcast_arrays(low, high)
    empty = ~((low <= high) & (low < math.inf) & (high > -math.inf))
    if empty.any():
        raise ValueError(
            f"`lower` is {low[empty][0]} where `upper` is {high[empty][0]}, so the box is empty."
        )


@jax.jit
def _clip(box: Box, point: PyTree) -> PyTree:
    leaves, structure = flatten(point)
    for i, x, lower, upper in box._intervals(point):
        leaves[i] = narrow_like(jnp.clip(x, lower, upper), leaves[i], lower, upper)
    return structure.unflatten(leaves)


@pytree_dataclass()
class NonNegative(Box):
    """The set `x >= 0`."""

    def __init__(self) -> None:
        super().__init__(0.0, None)
