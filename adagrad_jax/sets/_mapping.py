"""Applying a function of one vector to a whole tree, or to each vector along an axis."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from adagrad_jax._arguments import Axis, resolve_axes
from adagrad_jax._vectors import Leaves


class Operands(NamedTuple):
    """A point's leaves, and named values for each leaf: for its entries, or for its vectors."""

    leaves: Leaves
    entrywise: dict[str, list[Any]]
    per_vector: dict[str, list[Any]]

    def of_leaf(self, i: int) -> "Operands":
        """The operands of one leaf."""
        named = ({name: [v[i]] for name, v in values.items()} for values in self[1:])
        return Operands([self.leaves[i]], *named)


def whole(function: Callable[..., Any], operands: Operands) -> Any:
    """Calls `function(leaves, **values)` in one dtype."""
    dtype = max((leaf.dtype for leaf in operands.leaves), key=lambda dtype: dtype.itemsize)
    cast = functools.partial(jnp.asarray, dtype=dtype)
    leaves = [cast(leaf) for leaf in operands.leaves]
    numbers = {name: cast(values[0]) for name, values in operands.per_vector.items()}
    entries = {k: [cast(v) for v in vs] for k, vs in operands.entrywise.items()}
    return function(leaves, **entries, **numbers)


def along(axis: Axis, function: Callable[..., Any], operands: Operands) -> Any:
    """Maps `whole` over the vectors of one leaf. A result that is a list is a vector."""
    (leaf,) = operands.leaves
    axes = resolve_axes(axis, leaf.ndim)
    others = [a for a in range(leaf.ndim) if a not in axes]
    front = range(len(others))

    def entries(value: Any) -> Array:  # adding zeros also gives it the leaf's sharding
        return jnp.moveaxis(jnp.asarray(value, leaf.dtype) + jnp.zeros_like(leaf), others, front)

    def vectors(value: Any) -> Array:
        return jnp.squeeze(jnp.asarray(value, leaf.dtype), axes) + jnp.zeros_like(leaf).sum(axes)

    def laid_out(lay: Callable[[Any], Array], values: Any) -> Any:
        return jax.tree.map(lambda v: lay(v) if jnp.ndim(v) else v, values)

    operands = Operands(
        [jnp.moveaxis(leaf, others, front)],
        laid_out(entries, operands.entrywise),
        laid_out(vectors, operands.per_vector),
    )
    in_axes = jax.tree.map(lambda v: 0 if jnp.ndim(v) else None, operands)
    mapped: Callable[..., Any] = functools.partial(whole, function)
    for _ in others:
        mapped = jax.vmap(mapped, (in_axes,))
    result = mapped(operands)
    return [jnp.moveaxis(result[0], front, others)] if isinstance(result, list) else result
