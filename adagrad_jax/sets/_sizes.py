"""What the balls and simplices share: a radius or a total, and a centre."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adagrad_jax._arguments import as_array, check_entries, is_amount
from adagrad_jax._trees import PyTree
from adagrad_jax._vectors import Leaves, dot
from adagrad_jax.sets.base import ConvexSet


def store_per_vector(the_set: ConvexSet, name: str) -> None:
    """Makes an array of an argument with a value for each vector, which needs an `axis`."""
    value = vars(the_set)[name] = as_array(name, getattr(the_set, name))
    if the_set.axis is None and np.ndim(value):
        raise ValueError(
            f"`{name}` has shape {np.shape(value)}; pass one number, or an `axis` with one "
            "number for each vector along it."
        )


def check_ball(ball: ConvexSet, radius: ArrayLike, center: PyTree) -> None:
    """Raises unless the radius is at least zero, possibly infinite, and the centre is finite."""
    store_per_vector(ball, "radius")
    check_entries("radius", radius, lambda r: r >= 0, "the set is empty unless it is at least 0")
    check_entries("center", center, np.isfinite, "choose a finite point")


def check_total(simplex: ConvexSet, total: ArrayLike) -> None:
    """Raises unless the total is finite and at least zero."""
    store_per_vector(simplex, "total")
    check_entries("total", total, is_amount, "the set is empty unless it is finite and at least 0")


def nan_if_negative(size: Array) -> Array:
    """A traced radius or total cannot be refused, so an empty set gives NaN."""
    return jnp.where(size < 0, jnp.nan, size)


def from_center(xs: Leaves, center: Leaves | None) -> Leaves:
    """`xs - center`."""
    return xs if center is None else [x - c for x, c in zip(xs, center, strict=True)]


def into_ball(outside: Array, offsets: Leaves, center: Leaves | None, ys: Leaves) -> Leaves:
    """`center + offsets` for a point outside a ball. One inside stays as it is, bit for bit."""
    xs = offsets if center is None else [c + x for x, c in zip(offsets, center, strict=True)]
    return [jnp.where(outside, x, y) for x, y in zip(xs, ys, strict=True)]


def ball_support(ds: Leaves, dual_norm: Array, radius: Array, center: Leaves | None) -> Array:
    """The support function of a norm ball, taking infinity times 0 as 0."""
    reach = jnp.where(dual_norm == 0, 0, nan_if_negative(radius)) * dual_norm
    return reach if center is None else reach + dot(ds, center)
