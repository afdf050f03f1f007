"""Bounds on each entry."""

import dataclasses
import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from adagrad_jax._checks import is_concrete
from adagrad_jax._trees import PyTree, by_path, overlap, pytree_dataclass
from adagrad_jax._vectors import Leaves, norm
from adagrad_jax.sets._evaluate import Tolerance
from adagrad_jax.sets.base import ConvexSet


def _is_vector(node: Any) -> bool:
    return isinstance(node, list | tuple) and all(np.isscalar(item) for item in node)


@pytree_dataclass()
@dataclasses.dataclass(frozen=True)
class Box(ConvexSet):
    """The set `lower <= x <= upper`. Its projection is `clip(y, lower, upper)` in any metric.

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

    _entrywise: ClassVar = {"lower": -math.inf, "upper": math.inf}
    _ties_entries: ClassVar = False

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

    def _bounds(self, entrywise: dict[str, Any]) -> tuple[Any, Any]:
        sides = ((entrywise.get(name), open_end) for name, open_end in self._entrywise.items())
        lower, upper = (None if side is open_end else side for side, open_end in sides)
        return lower, upper

    def _project(self, ys: Leaves, metric: Leaves, **sides: Leaves) -> Leaves:
        return [jnp.clip(ys[0], *_interval(ys[0], sides))]

    def _contains(self, xs: Leaves, tol: Tolerance, **sides: Leaves) -> Array:
        (x,), (lower, upper) = xs, _interval(xs[0], sides)
        slack = 0 if tol.given is None else tol.relative * jnp.max(jnp.abs(x))
        return jnp.all((lower - slack <= x) & (x <= upper + slack))

    def _support(self, directions: Leaves, **sides: Leaves) -> Array:
        (d,), (lower, upper) = directions, _interval(directions[0], sides)
        return jnp.sum(d * jnp.where(d > 0, upper, jnp.where(d < 0, lower, 0)))

    def _diameters(self, like: Leaves, **sides: Leaves) -> tuple[Array, Array]:
        lower, upper = _interval(like[0], sides)
        lengths = upper - lower + jnp.zeros_like(like[0])
        return norm([lengths]), jnp.max(lengths)


def _interval(x: Array, sides: dict[str, Leaves]) -> tuple[Array, Array]:
    """The bounds of a leaf. Traced ones that cross cannot be refused, and give NaN."""
    infinity = jnp.asarray(jnp.inf, x.dtype)
    (lower,), (upper,) = sides.get("lower", [-infinity]), sides.get("upper", [infinity])
    return lower, jnp.where(lower <= upper, upper, jnp.nan) if len(sides) == 2 else upper


def _check_interval(low: np.ndarray, high: np.ndarray) -> None:
    low, high = np.broadcast_arrays(low, high)
    empty = ~((low <= high) & (low < math.inf) & (high > -math.inf))
    if empty.any():
        raise ValueError(
            f"`lower` is {low[empty][0]} where `upper` is {high[empty][0]}, so the box is empty."
        )


@pytree_dataclass()
class NonNegative(Box):
    """The set `x >= 0`. Its projection is `max(y, 0)` in any metric.

    Examples:
        >>> aj.sets.NonNegative().project(jnp.array([-1.0, 2.0]))
        Array([0., 2.], dtype=float32)
    """

    def __init__(self) -> None:
        super().__init__(0.0, None)
