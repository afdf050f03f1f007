"""One linear equation or inequality."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from adagrad_jax._checks import check_number, is_concrete
from adagrad_jax._trees import PyTree, pytree_dataclass
from adagrad_jax._vectors import Leaves, cut, dot, largest, size
from adagrad_jax.sets.base import Axis, ConvexSet


def is_negligible(rest: Leaves, whole: Leaves) -> Array:
    """Whether `rest`, left over from a computation on `whole`, is only rounding."""
    eps = jnp.finfo(whole[0].dtype).eps
    return largest(map(jnp.abs, rest)) <= 32 * eps * largest(map(jnp.abs, whole))


@dataclasses.dataclass(frozen=True)
class _Plane(ConvexSet):
    normal: PyTree
    offset: ArrayLike
    axis: Axis = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_number("offset", self.offset, math.isfinite, "choose a finite value")
        if is_concrete(self.normal):
            entries = [np.asarray(leaf, float) for leaf in jax.tree.leaves(self.normal)]
            if not (any(a.any() for a in entries) and all(np.isfinite(a).all() for a in entries)):
                raise ValueError("`normal` must be finite and not all zero.")

    def equation(self, like: Leaves) -> tuple[Leaves, Array]:
        """The normal, shaped like `like`, and the offset, scaled to a largest entry of 1."""
        dtype = like[0].dtype
        parts = [jnp.asarray(leaf, dtype) for leaf in jax.tree.leaves(self.normal)]
        if all(part.ndim == 0 for part in parts) and len(parts) == size(like) > len(like):
            parts = [jnp.stack(parts)]
        if len(parts) == 1 and parts[0].shape == (size(like),):
            parts = cut(parts[0], like)
        elif len(parts) == 1 and parts[0].ndim == 0:
            parts *= len(like)
        shapes, wanted = [part.shape for part in parts], [leaf.shape for leaf in like]
        if len(parts) != len(like) or any(
            a not in ((), b) for a, b in zip(shapes, wanted, strict=True)
        ):
            raise ValueError(f"`normal` has shapes {shapes}, but the point has shapes {wanted}.")
        scale = lax.stop_gradient(largest(map(jnp.abs, parts)))
        normal = [a / scale + jnp.zeros_like(leaf) for a, leaf in zip(parts, like, strict=True)]
        return normal, jnp.asarray(self.offset, dtype) / scale

    def _onto_plane(self, ys: Leaves, metric: Leaves) -> tuple[Leaves, Array]:
        """The projection on the plane, and whether `ys` lay on or below it."""
        normal, offset = self.equation(ys)
        path = [a / b for a, b in zip(normal, metric, strict=True)]
        slope = dot(normal, path)
        below = dot(normal, ys) <= offset
        for _ in range(2):  # the second pass removes what cancellation left of the first
            t = (dot(normal, ys) - offset) / slope
            ys = [y - t * p for y, p in zip(ys, path, strict=True)]
        return ys, below

    def _along_normal(self, directions: Leaves) -> tuple[Array, Array]:
        """The plane's support function, and the multiple of the normal in `directions`."""
        normal, offset = self.equation(directions)
        multiple = dot(normal, directions) / dot(normal, normal)
        rest = [d - multiple * a for d, a in zip(directions, normal, strict=True)]
        return jnp.where(is_negligible(rest, directions), multiple * offset, jnp.inf), multiple


@pytree_dataclass("axis")
class Hyperplane(_Plane):
    """The set `<normal, x> = offset`.

    In the metric b, y projects to `y - t * normal / b`, with t such that the equation holds.

    Args:
        normal: A tree like the point, one flat vector, or a number that stands for every entry.
        offset: A number.
        axis: See `ConvexSet`.

    Examples:
        >>> aj.sets.Hyperplane(normal=1.0, offset=0.0).project(jnp.array([1.0, 3.0]))
        Array([-1.,  1.], dtype=float32)
    """

    def _project_leaves(self, ys: Leaves, metric: Leaves) -> Leaves:
        return self._onto_plane(ys, metric)[0]

    def _support_leaves(self, directions: Leaves) -> Array:
        return self._along_normal(directions)[0]

    def _diameters_leaves(self, like: Leaves) -> tuple[Any, Any]:
        return (math.inf, math.inf) if size(like) > 1 else (0, 0)


@pytree_dataclass("axis")
class Halfspace(_Plane):
    """The set `<normal, x> <= offset`. The arguments are those of `Hyperplane`."""

    def _project_leaves(self, ys: Leaves, metric: Leaves) -> Leaves:
        xs, below = self._onto_plane(ys, metric)
        return [jnp.where(below, y, x) for y, x in zip(ys, xs, strict=True)]

    def _support_leaves(self, directions: Leaves) -> Array:
        value, multiple = self._along_normal(directions)
        return jnp.where(multiple < 0, jnp.inf, value)

    def _diameters_leaves(self, like: Leaves) -> tuple[Any, Any]:
        return math.inf, math.inf
