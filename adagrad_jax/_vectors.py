"""A vector held as a list of arrays.

Sets touch such a vector only through elementwise operations and these reductions. Nothing that
may be sharded is concatenated or sorted, so it stays where it is.
"""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from adagrad_jax._sharding import replicated

Leaves = list[Array]

METRIC_FLOOR = 1e-12
_SMALL_LEAF = 2**16


def total(leaves: Iterable[Array]) -> Array:
    """The sum of all entries."""
    return functools.reduce(operator.add, (jnp.sum(leaf) for leaf in leaves))


def largest(leaves: Iterable[Array]) -> Array:
    """The largest entry."""
    return functools.reduce(jnp.maximum, (jnp.max(leaf, initial=-jnp.inf) for leaf in leaves))


def everywhere(leaves: Iterable[Array]) -> Array:
    """Whether all entries are true."""
    return functools.reduce(operator.and_, (jnp.all(leaf) for leaf in leaves))


def dot(first: Iterable[Array], second: Iterable[Array]) -> Array:
    """The inner product. Not a matrix product, which accelerators run at reduced precision."""
    return total(a * b for a, b in zip(first, second, strict=True))


def magnitude(leaves: Leaves) -> Array:
    """A constant to divide by, after which no square of an entry that matters leaves the range."""
    info, top = jnp.finfo(leaves[0].dtype), largest(map(jnp.abs, jax.lax.stop_gradient(leaves)))
    return jnp.clip(top, info.tiny / info.eps, info.eps / info.tiny)


def norm(leaves: Leaves) -> Array:
    """The Euclidean norm, free of overflow and underflow in the squares."""
    scale = magnitude(leaves)
    return scale * jnp.sqrt(total(jnp.square(leaf / scale) for leaf in leaves))


def normalise(metric: Leaves) -> Leaves:
    """Scales a metric into [`METRIC_FLOOR`, 1]. An all-zero metric becomes uniform."""
    top = jax.lax.stop_gradient(largest(metric))
    # The reciprocal of a number near the largest float would be flushed to zero.
    scale = jnp.where(top > 0, 1 / jnp.minimum(top, 1 / jnp.finfo(top.dtype).tiny), 0)
    floor = jnp.where(top > 0, METRIC_FLOOR, 1).astype(top.dtype)
    return [jnp.maximum(b * scale, floor) for b in metric]


def size(leaves: Leaves) -> int:
    """The number of entries."""
    return sum(leaf.size for leaf in leaves)


def concatenate(leaves: Leaves) -> Array:
    """The entries as one 1-D array, whole on every device."""
    return jnp.concatenate([replicated(leaf).ravel() for leaf in leaves])


def cut(flat: Any, like: Leaves) -> Leaves:
    """Cuts the last axis of `flat` into pieces with the shapes of `like`."""
    flat = jnp.asarray(flat, like[0].dtype)
    ends = itertools.accumulate(leaf.size for leaf in like)
    return [
        flat[..., end - leaf.size : end].reshape(flat.shape[:-1] + leaf.shape)
        for leaf, end in zip(like, ends, strict=True)
    ]


class Packing:
    """Joins the small leaves of a vector into one, where no leaf can be sharded.

    Each leaf costs a compiled kernel for every reduction, and a launch at every pass of a loop.
    """

    def __init__(self, like: Leaves) -> None:
        alone = jax.device_count() == 1 and all(jax.typeof(x).sharding.mesh.empty for x in like)
        small = {i: x for i, x in enumerate(like) if alone and x.size <= _SMALL_LEAF}
        self._small = small if len(small) > 1 else {}

    def join(self, leaves: Leaves) -> Leaves:
        """The large leaves, then the small ones as one. Each broadcasts to its own in `like`."""
        small = [jnp.broadcast_to(leaves[i], x.shape) for i, x in self._small.items()]
        large = [leaf for i, leaf in enumerate(leaves) if i not in self._small]
        return [*large, concatenate(small)] if small else large

    def split(self, packed: Leaves) -> Leaves:
        """The inverse of `join`."""
        if not self._small:
            return packed
        large, small = iter(packed[:-1]), iter(cut(packed[-1], list(self._small.values())))
        count = len(packed) - 1 + len(self._small)
        return [next(small if i in self._small else large) for i in range(count)]
