"""The ids and rows of an array that is zero elsewhere, and what can be done with them alone.

An array's *depth* is the number of its leading axes that an id counts through: 1 for a table, and 2
for a stack of tables. An id one past the last row is padding.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from adagrad_jax._numerics import widen
from adagrad_jax._sharding import coordinates, put_rows, take_rows, varying, varying_axes

Shape = tuple[int, ...]


class Entries(NamedTuple):
    """Flat int32 ids, and a row for each. Duplicates add up."""

    ids: Array
    rows: Array

    def depth(self, shape: Shape) -> int:
        """The depth, as entries of an array of this shape."""
        return len(shape) - self.rows.ndim + 1

    def count(self, shape: Shape) -> int:
        """The number of rows of an array of this shape, which is also the id of padding."""
        return math.prod(shape[: self.depth(shape)])

    def at_depth(self, shape: Shape, depth: int) -> "Entries":
        """The same array, with its rows cut into those of a depth that is at least as great."""
        before, after = self.count(shape), math.prod(shape[:depth])
        if before == after:
            return Entries(self.ids, self.rows.reshape(len(self.ids), *shape[depth:]))
        pieces, ids = after // before, self.ids[:, None]
        ids = jnp.where(
            ids < before, ids * pieces + jnp.arange(pieces, dtype=ids.dtype)[None], after
        )
        return Entries(ids.ravel(), self.rows.reshape(ids.size, *shape[depth:]))

    def without_padding(self, shape: Shape) -> Array:
        """The rows, with zeros for padding, which may hold anything."""
        real = jnp.expand_dims(self.ids < self.count(shape), range(1, self.rows.ndim))
        return jnp.where(real, self.rows, jnp.zeros((), self.rows.dtype))

    def merged(self, shape: Shape) -> "Entries":
        """The same array with no id twice, and zeros for padding."""
        size = len(self.ids)
        if not size:
            return self
        ids, order = lax.sort_key_val(self.ids, jnp.arange(size, dtype=jnp.int32))
        starts = jnp.concatenate([jnp.zeros(1, bool), ids[1:] != ids[:-1]])
        slots = put_rows(jnp.zeros_like(ids), order, jnp.cumsum(starts, dtype=ids.dtype))
        rows = widen(self.without_padding(shape))
        return Entries(
            put_rows(jnp.full_like(ids, self.count(shape)), slots, self.ids),
            put_rows(jnp.zeros_like(rows), slots, rows, add=True).astype(self.rows.dtype),
        )

    def added_to(self, array: Array) -> Array:
        """`array` plus these entries, rounded to its dtype once."""
        depth = self.depth(array.shape)
        if self.rows.dtype.itemsize <= array.dtype.itemsize:
            return put_rows(array, self.ids, self.rows.astype(array.dtype), add=True, depth=depth)
        ids, rows = self.merged(array.shape)
        rows += take_rows(array, ids, depth=depth).astype(rows.dtype)
        return put_rows(array, ids, rows.astype(array.dtype), depth=depth)

    def summed_along(self, shape: Shape, axes: Sequence[int]) -> "Entries":
        """The sum along some axes. If they include all that the ids count through, one row."""
        depth, ids, count = self.depth(shape), jnp.zeros_like(self.ids), 1
        for axis, index in enumerate(coordinates(self.ids, shape[:depth])):
            if axis not in axes:
                ids, count = ids * shape[axis] + index, count * shape[axis]
        rows = jnp.sum(self.rows, [axis - depth + 1 for axis in axes if axis >= depth])
        return Entries(jnp.where(self.ids < self.count(shape), ids, count), rows)

    def summed_over(self, axis_name: Hashable | Sequence[Hashable]) -> "Entries":
        """`lax.psum` of the array. Only the entries cross between devices."""
        names = axis_name if isinstance(axis_name, tuple | list) else (axis_name,)
        return functools.reduce(_summed_over, names, self)


def no_entries(shape: Shape, dtype: jnp.dtype, depth: int) -> Entries:
    """The entries of an array of zeros."""
    return Entries(jnp.zeros(0, jnp.int32), jnp.zeros((0, *shape[depth:]), dtype))


def joined(parts: Sequence[Entries]) -> Entries:
    """The sum of arrays of one shape and depth."""
    parts = [part for part in parts if len(part.ids)] or parts[:1]
    return parts[0] if len(parts) == 1 else Entries(*map(jnp.concatenate, zip(*parts, strict=True)))


def chained(stacked: Entries) -> Entries:
    """The sum of arrays whose entries are stacked along a new first axis."""
    return Entries(stacked.ids.ravel(), lax.collapse(stacked.rows, 0, 2))


def side_by_side(stacked: Entries, count: int) -> Entries:
    """The concatenation of arrays of `count` rows whose entries are stacked likewise."""
    ids, number = stacked.ids, len(stacked.ids)
    offsets = count * jnp.arange(number, dtype=ids.dtype)[:, None]
    return chained(Entries(jnp.where(ids < count, ids + offsets, number * count), stacked.rows))


def _summed_over(entries: Entries, name: Hashable) -> Entries:
    if name not in varying_axes(jax.typeof(lax.axis_index(name))):  # types do not track this axis
        return Entries(*(lax.all_gather(x, name, tiled=True) for x in entries))
    if name not in varying_axes(jax.typeof(entries.ids)):  # every device has the same ids
        return Entries(entries.ids, lax.psum(entries.rows, name))
    gather = getattr(lax, "all_gather_invariant", None)
    gather = gather or functools.partial(lax.all_gather, to="invarying")
    return Entries(*(gather(varying(x, [name]), name, tiled=True) for x in entries))
