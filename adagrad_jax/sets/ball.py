"""The Euclidean ball."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from adagrad_jax._checks import check_number
from adagrad_jax._numerics import divide
from adagrad_jax._trees import pytree_dataclass
from adagrad_jax._vectors import Leaves, norm, total
from adagrad_jax.sets.base import Axis, ConvexSet

_MAX_STEPS = 100


def check_radius(radius: ArrayLike) -> None:
    """Raises unless `radius` is at least zero. Infinity is allowed."""
    check_number("radius", radius, lambda r: r >= 0, "the set is empty unless it is at least 0")


def scaled_support(radius: ArrayLike, dual_norm: Array) -> Array:
    """The support function of a norm ball, taking infinity times 0 as 0."""
    return jnp.where(dual_norm == 0, 0, jnp.asarray(radius, dual_norm.dtype) * dual_norm)


@pytree_dataclass("axis")
@dataclasses.dataclass(frozen=True)
class L2Ball(ConvexSet):
    """The set `||x||_2 <= radius`.

    In the metric b, a point y outside projects to `b y / (b + t)`, with t such that the norm
    is `radius`. Only a uniform metric gives the familiar rescaling.

    Examples:
        >>> aj.sets.L2Ball().project(jnp.array([3.0, 4.0]))
        Array([0.6, 0.8], dtype=float32)
    """

    radius: ArrayLike = 1.0
    axis: Axis = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_radius(self.radius)

    def _project_leaves(self, ys: Leaves, metric: Leaves) -> Leaves:
        dtype = ys[0].dtype
        radius = jnp.minimum(jnp.asarray(self.radius, dtype), jnp.finfo(dtype).max / 4)
        weights = [1 / b for b in metric]
        shift, length, outside = _multiplier(ys, weights, radius)
        scale = radius / jnp.where(outside, length, 1)
        return [
            jnp.where(outside, scale * divide(y, radius + shift * w), y)
            for y, w in zip(ys, weights, strict=True)
        ]

    def _support_leaves(self, directions: Leaves) -> Array:
        return scaled_support(self.radius, norm(directions))

    def diameters_vector(self, size: int) -> tuple[Any, Any]:
        """Twice the radius, in both norms."""
        return 2 * self.radius, 2 * self.radius


@jax.custom_jvp
def _multiplier(ys: Leaves, weights: Leaves, radius: Array) -> tuple[Array, Array, Array]:
    """Finds s >= 0 at which `z = y / (radius + s w)` has norm 1, for `w = 1 / b`.

    Returns s, the norm reached, and whether y is outside. `1 / ||z||` is concave and nearly
    linear in s, so from Newton's first step secants rise to the root, at one reduction each. After
    that step no entry of z exceeds the largest w, so no square overflows.
    """
    info = jnp.finfo(radius.dtype)
    pairs = list(zip(ys, weights, strict=True))

    def advance(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        s, reached, step, count = carry
        now = jnp.sqrt(total(jnp.square(y / (radius + (s + step) * w)) for y, w in pairs))
        # Allowing for rounding in the difference keeps the next step short of the root.
        factor = (now - 1) / (1 - now / reached + 8 * info.eps)
        return s + step, now, step * factor, count + 1

    def unfinished(carry: tuple[Array, ...]) -> Array:
        return (carry[1] > 1 + 4 * info.eps) & (carry[3] < _MAX_STEPS)

    length = norm(ys)
    mean_weight = total(jnp.square(y / length) * w for y, w in pairs)
    zero, outside = jnp.zeros_like(length), ~(length <= radius)
    carry: Any = (zero, length / radius, (length - radius) / mean_weight, zero.astype(jnp.int32))
    s, reached, *_ = lax.while_loop(unfinished, advance, carry)
    return s, reached, outside


@_multiplier.defjvp
def _multiplier_jvp(primals: Any, tangents: Any) -> Any:
    """Differentiates `||z|| = 1` implicitly, since a `while_loop` has no reverse mode."""
    s, reached, outside = _multiplier(*primals)

    def squared_length(ys: Leaves, weights: Leaves, radius: Array, s: Array) -> Array:
        pairs = zip(ys, weights, strict=True)
        return total(jnp.square(divide(y, radius + s * w)) for y, w in pairs)

    _, change = jax.jvp(functools.partial(squared_length, s=s), primals, tangents)
    slope = jax.grad(squared_length, argnums=3)(*primals, s)
    ds = -change * divide(jnp.ones_like(s), jnp.where(outside, slope, 0))
    no_change = jnp.zeros(outside.shape, jax.dtypes.float0)
    return (s, reached, outside), (ds, jnp.zeros_like(reached), no_change)
