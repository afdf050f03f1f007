"""Sets that fix or bound a sum: the simplex, the capped simplex and the L1 ball."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from adagrad_jax import _vectors
from adagrad_jax._checks import check_number, is_concrete
from adagrad_jax._trees import PyTree, is_none, pytree_dataclass
from adagrad_jax._vectors import Leaves, largest
from adagrad_jax.sets._threshold import bracket, threshold
from adagrad_jax.sets.ball import check_radius, scaled_support
from adagrad_jax.sets.base import Axis, Bounds, ConvexSet


def _check_amount(name: str, value: ArrayLike) -> None:
    remedy = "the set is empty unless it is finite and at least 0"
    check_number(name, value, lambda v: 0 <= v < math.inf, remedy)


@pytree_dataclass("axis")
@dataclasses.dataclass(frozen=True)
class Simplex(ConvexSet):
    """The set `x >= 0, sum(x) = total`.

    In the metric b, y projects to `max(y - t / b, 0)`, with t such that the sum is right.

    Examples:
        >>> y = jnp.array([1.0, 1.0])
        >>> aj.sets.Simplex().project(y, metric=jnp.array([3.0, 1.0]))
        Array([0.75, 0.25], dtype=float32)
    """

    total: ArrayLike = 1.0
    axis: Axis = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _check_amount("total", self.total)

    def _project_leaves(self, ys: Leaves, metric: Leaves) -> Leaves:
        return threshold(ys, metric, jnp.asarray(self.total, ys[0].dtype), None, False)[0]

    def _support_leaves(self, directions: Leaves) -> Array:
        return jnp.asarray(self.total, directions[0].dtype) * largest(directions)

    def diameters_vector(self, size: int) -> tuple[Any, Any]:
        """The distances between two vertices."""
        return (math.sqrt(2) * self.total, self.total) if size > 1 else (0, 0)


@pytree_dataclass("axis")
@dataclasses.dataclass(frozen=True)
class L1Ball(ConvexSet):
    """The set `||x||_1 <= radius`.

    A point outside keeps its signs, and its magnitudes are projected on the simplex.

    Examples:
        >>> aj.sets.L1Ball().project(jnp.array([-3.0, 1.0]))
        Array([-1.,  0.], dtype=float32)
    """

    radius: ArrayLike = 1.0
    axis: Axis = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_radius(self.radius)

    def _project_leaves(self, ys: Leaves, metric: Leaves) -> Leaves:
        radius = jnp.asarray(self.radius, ys[0].dtype)
        sizes, t = threshold([jnp.abs(y) for y in ys], metric, radius, None, True)
        return [
            jnp.where(t == 0, y, jnp.where(y < 0, -size, size))
            for y, size in zip(ys, sizes, strict=True)
        ]

    def _support_leaves(self, directions: Leaves) -> Array:
        return scaled_support(self.radius, largest(map(jnp.abs, directions)))

    def diameters_vector(self, size: int) -> tuple[Any, Any]:
        """Twice the radius, in both norms."""
        return 2 * self.radius, 2 * self.radius


@pytree_dataclass("axis")
@dataclasses.dataclass(frozen=True)
class CappedSimplex(ConvexSet):
    """The set `0 <= x <= cap, sum(x) = total`: the relaxation of choosing `total / cap` items.

    In the metric b, y projects to `clip(y - t / b, 0, cap)`, with t such that the sum is right.

    Examples:
        >>> aj.sets.CappedSimplex(total=2.0).project(jnp.array([9.0, 1.0, 1.0]))
        Array([1. , 0.5, 0.5], dtype=float32)
    """

    total: ArrayLike = 1.0
    cap: ArrayLike = 1.0
    axis: Axis = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _check_amount("total", self.total)
        _check_amount("cap", self.cap)

    def _check_size(self, size: int) -> None:
        if is_concrete(self) and float(self.total) > size * float(self.cap) * (1 + 1e-7):  # type: ignore[arg-type]
            raise ValueError(
                f"{size} entries of at most {self.cap} cannot sum to {self.total}, so the set is "
                "empty. Raise `cap` or lower `total`."
            )

    def bounds(self, like: PyTree) -> Bounds:
        """Zero and the cap, for each leaf."""
        return [(0.0, self.cap) for _ in jax.tree.leaves(like, is_none)]

    def _amounts(self, like: Leaves) -> tuple[Array, Array]:
        return jnp.asarray(self.total, like[0].dtype), jnp.asarray(self.cap, like[0].dtype)

    def _project_leaves(self, ys: Leaves, metric: Leaves) -> Leaves:
        return threshold(ys, metric, *self._amounts(ys), False)[0]

    def _support_leaves(self, directions: Leaves) -> Array:
        # By duality it is the least, over t, of `total * t + cap * sum(max(d - t, 0))`.
        total, cap = self._amounts(directions)
        fixed, (fixed_total, fixed_cap) = lax.stop_gradient((directions, (total, cap)))

        def probe(t: Array) -> tuple[Array, Array]:
            count = _vectors.total(d > t for d in fixed).astype(t.dtype)
            return fixed_cap * count - fixed_total, t

        _, t = bracket(probe, -largest(-d for d in fixed), largest(fixed))
        return total * t + cap * _vectors.total(jnp.maximum(d - t, 0) for d in directions)

    def diameters_vector(self, size: int) -> tuple[Any, Any]:
        """The distances between a vertex and its reverse, which is the farthest from it."""
        vertex = jnp.clip(self.total - self.cap * jnp.arange(size, dtype=float), 0, self.cap)
        return _vectors.norm([vertex - vertex[::-1]]), vertex[0] - vertex[-1]
