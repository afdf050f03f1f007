"""Arguments of sets and penalties that hold a value for each entry, or for each vector.

Each is brought to one form for a leaf: a number, or an array of the leaf's rank that broadcasts.
"""

import itertools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from adagrad_jax._checks import is_concrete
from adagrad_jax._numerics import is_inexact, real_like, round_inside
from adagrad_jax._sharding import take_rows
from adagrad_jax._trees import PyTree, by_path, describe, entry_of_each_leaf

Axis = int | tuple[int, ...] | None
Shape = tuple[int, ...]


def check_entries(
    name: str, value: PyTree, allowed: Callable[[np.ndarray], np.ndarray], remedy: str
) -> None:
    """Raises unless `value` holds real numbers for which `allowed` is true. Traced ones pass."""
    for leaf in jax.tree.leaves(value):
        numeric = isinstance(leaf, numbers.Real | np.ndarray | Array)
        if not numeric or np.iscomplexobj(leaf):
            raise TypeError(f"`{name}` is {leaf!r}; pass real numbers.")
        if is_concrete(leaf):
            entries = np.asarray(leaf, float)
            for entry in entries[~allowed(entries)][:1]:
                raise ValueError(f"`{name}` {'holds' if entries.ndim else 'is'} {entry}; {remedy}.")


def is_amount(entries: np.ndarray) -> np.ndarray:
    """Whether each entry is finite and at least zero."""
    return np.isfinite(entries) & (entries >= 0)


def as_array(name: str, value: Any) -> Any:
    """A number or an array as it is, and a list as an array. Trees are refused."""
    if type(value) in (list, tuple):
        return (np if is_concrete(value) else jnp).asarray(value, float)
    if not jax.tree_util.all_leaves([value]):
        raise TypeError(
            f"`{name}` is {value!r}; pass a number or an array. For a value that differs between "
            "leaves, pass a tree of sets or penalties, such as `{'kernel': L1(0.1)}`."
        )
    return value


def fits(shape: Shape, target: Shape) -> bool:
    """Whether `shape` broadcasts to `target` without enlarging it."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(a in (1, b) for a, b in pairs)


def ranked(value: Any, ndim: int) -> Any:
    """A number as it is, and an array with leading axes added until it has `ndim`."""
    missing = ndim - np.ndim(value)
    return value if missing in (0, ndim) else value.reshape((1,) * missing + value.shape)


def ranked_like(value: Any, leaf: Array) -> Array:
    """`value`, ready to meet `leaf` with no promotion of dtype or rank."""
    return ranked(real_like(value, leaf), leaf.ndim)


def resolve_axes(axis: Axis, ndim: int, name: str = "a leaf") -> list[int]:
    """The axes that `axis` names in an array of `ndim` axes, counted from the front."""
    axes = tuple(range(ndim)) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    if not all(-ndim <= a < ndim for a in axes):
        raise ValueError(
            f"`axis` is {axis}, but {name} has {ndim} axes. Give the set or penalty for the leaves "
            "that it fits, as in `constraint={'kernel': the_set}`."
        )
    return sorted(a % ndim for a in axes)


def members(leaves: list[Any]) -> list[int]:
    """The positions of the leaves that a set applies to. An all-integer point counts as floats."""
    floats = any(map(is_inexact, leaves))
    return [
        i
        for i, leaf in enumerate(leaves)
        if leaf is not None and math.prod(np.shape(leaf)) and (is_inexact(leaf) or not floats)
    ]


def for_each_entry(name: str, value: Any, shape: Shape, axis: Axis, leaf: str = "a leaf") -> Any:
    """An array that broadcasts to `shape`, or is one vector along `axis` that all others share."""
    given = np.shape(value)
    if axis is not None and 0 < len(given) < len(shape):
        axes = resolve_axes(axis, len(shape), leaf)
        placed = tuple(n if a in axes else 1 for a, n in enumerate(shape))
        if given in (tuple(shape[a] for a in axes), (math.prod(placed),)):
            return value.reshape(placed)
    elif fits(given, shape):
        return ranked(value, len(shape))
    wanted = "does not broadcast to" if axis is None else f"fits neither `axis={axis}` nor all of"
    raise ValueError(f"`{name}` has shape {given}, which {wanted} {leaf} of shape {shape}.")


def for_each_vector(name: str, value: Any, shape: Shape, axis: Axis, leaf: str = "a leaf") -> Any:
    """An array with one value for each vector along `axis`, whether it keeps that axis or not."""
    given, axes = np.shape(value), resolve_axes(axis, len(shape), leaf)
    others = tuple(n for a, n in enumerate(shape) if a not in axes)
    kept = tuple(1 if a in axes else n for a, n in enumerate(shape))
    if not given or (len(given) == len(shape) and fits(given, kept)):
        return value
    if not fits(given, others):
        raise ValueError(
            f"`{name}` has shape {given}, but {leaf} of shape {shape} has vectors in the shape "
            f"{others} along `axis={axis}`. Pass one number, or one for each vector."
        )
    sizes = iter(ranked(value, len(others)).shape)
    return value.reshape([1 if a in axes else next(sizes) for a in range(len(shape))])


def for_each_leaf(name: str, value: PyTree, point: PyTree, axis: Axis) -> list[Any]:
    """The entries of `value` for each leaf of `point`; None where it has none.

    `value` is a number, an array, a tree prefix of those, or all the entries as one flat vector.
    """
    paths, leaves = zip(*by_path(point).items(), strict=True)
    sizes = {i: math.prod(np.shape(leaves[i])) for i in members(list(leaves))}
    size = sum(sizes.values())
    if type(value) in (list, tuple):
        indexed = any(path and isinstance(path[0], int) for path in paths)
        if not indexed or len(value) == size > len(leaves):
            value = as_array(name, value)
    values: list[Any] = [None] * len(leaves)
    if axis is None and getattr(value, "shape", None) == (size,):
        for i, end in zip(sizes, itertools.accumulate(sizes.values()), strict=True):
            values[i] = value[end - sizes[i] : end].reshape(np.shape(leaves[i]))
        return values
    given = entry_of_each_leaf(by_path(value), point, name)
    for i in (i for i in sizes if given[i] is not None):
        values[i] = for_each_entry(name, given[i], np.shape(leaves[i]), axis, describe(paths[i]))
    return values


def rows_of(value: Any, ids: Array) -> Any:
    """The rows `ids` of a value in its leaf's form. Padding reads the last row."""
    if not np.ndim(value) or len(value) == 1:
        return value
    return take_rows(jnp.asarray(value), ids, mode="clip")


def narrow(x: Array, dtype: DTypeLike, lower: Any, upper: Any) -> Array:
    """Casts `x` to `dtype` without crossing a bound; None is no bound."""
    if x.dtype == dtype:
        return x
    lower, upper = (None if bound is None else real_like(bound, x) for bound in (lower, upper))
    return round_inside(x, lower, upper, dtype).astype(dtype)
