"""A vector held as a list of arrays.

Sets touch such a vector only through elementwise operations and these reductions. Nothing is
concatenated or sorted, so sharded leaves stay where they are.
"""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array

from adagrad_jax._sharding import replicated

Leaves = list[Array]


def total(leaves: Iterable[Array]) -> Array:
    """The sum of all entries."""
    return functools.reduce(operator.add, (jnp.sum(leaf) for leaf in leaves))


def largest(leaves: Iterable[Array]) -> Array:
    """The largest entry."""
    return functools.reduce(jnp.maximum, (jnp.max(leaf, initial=-jnp.inf) for leaf in leaves))


def dot(first: Iterable[Array], second: Iterable[Array]) -> Array:
    """The inner product. Not a matrix product, which accelerators run at reduced precision."""
    return total(a * b for a, b in zip(first, second, strict=True))


def norm(leaves: Leaves) -> Array:
    """The Euclidean norm, free of overflow and underflow."""
    info = jnp.finfo(leaves[0].dtype)
    scale = jnp.clip(largest(map(jnp.abs, leaves)), info.tiny / info.eps, info.eps / info.tiny)
    return scale * jnp.sqrt(total(jnp.square(leaf / scale) for leaf in leaves))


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
