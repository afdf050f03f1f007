"""What every set shares: trees, `axis`, dtypes and the scaling of the metric."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adagrad_jax import _vectors
from adagrad_jax._numerics import is_inexact, round_inside, widen
from adagrad_jax._sharding import placed_like
from adagrad_jax._trees import PyTree, by_path, describe, flatten, is_none, structure_of
from adagrad_jax._vectors import Leaves

Axis = int | tuple[int, ...] | None
Bounds = list[tuple[Any, Any]]

METRIC_FLOOR = 1e-12


class Diameters(NamedTuple):
    """The largest distance between two points of a set; infinite if it is unbounded."""

    l2: Array
    linf: Array


class ConvexSet:
    """A closed convex set of parameter trees.

    With `axis=None` the floating-point leaves of a tree form one vector. With an `axis`, every
    vector along that axis of every leaf must lie in the set: `axis=-1` constrains each row.

    To define a set, subclass this and write `project_vector`. Certificates and
    `adagrad_jax.theory` also need `support_vector` and `diameters_vector`. Like anything that
    `jax.jit` closes over, a set must not change once it is in use.

    Examples:
        >>> class Constant(aj.sets.ConvexSet):  # all entries are equal
        ...     def project_vector(self, y, metric):
        ...         return jnp.full_like(y, jnp.average(y, weights=metric))
        >>> Constant().project(jnp.array([0.0, 4.0]), metric=jnp.array([3.0, 1.0]))
        Array([1., 1.], dtype=float32)
    """

    axis: Axis = None

    def project(self, point: PyTree, metric: PyTree = None) -> PyTree:
        """The x in the set that minimises `sum(metric * (x - point)**2)`.

        Args:
            point: An array or a tree of arrays. None leaves pass through, and so do integer
                leaves beside floating-point ones.
            metric: Nonnegative weights, as a tree like `point` whose leaves broadcast to its
                own; None for the Euclidean projection. Weights below 1e-12 of the largest
                are raised to that, so that no coordinate is left undetermined.
        """
        self.check(point)
        return _run(_project, self, point, metric)

    def contains(self, point: PyTree, tol: float | None = None) -> Array:
        """Whether `point` is in the set, up to `tol` times its largest entry in each coordinate.

        The default `tol` allows for rounding in the dtype of `point`.
        """
        self.check(point)
        return _run(_contains, self, point, tol)

    def support(self, direction: PyTree) -> Array:
        """The largest inner product of `direction` with a point of the set; possibly infinite."""
        self.check(direction)
        return _run(_support, self, direction)

    def diameters(self, like: PyTree) -> Diameters:
        """The set's L2 and L-infinity diameters, for points shaped like `like`."""
        self.check(like)
        return _run(_diameters, self, like)

    def project_vector(self, y: Array, metric: Array) -> Array:
        """Projects a 1-D array, given a 1-D metric with entries in [1e-12, 1]."""
        raise NotImplementedError(f"{type(self).__name__} must define `project_vector`.")

    def support_vector(self, direction: Array) -> Array:
        """The support function at a 1-D array."""
        raise NotImplementedError(f"{type(self).__name__} does not define `support_vector`.")

    def diameters_vector(self, size: int) -> tuple[Any, Any]:
        """The L2 and L-infinity diameters in `size` dimensions."""
        raise NotImplementedError(f"{type(self).__name__} does not define `diameters_vector`.")

    def _project_leaves(self, ys: Leaves, metric: Leaves) -> Leaves:
        metric = [b + jnp.zeros_like(y) for y, b in zip(ys, metric, strict=True)]
        flat = self.project_vector(_vectors.concatenate(ys), _vectors.concatenate(metric))
        return [placed_like(x, y) for x, y in zip(_vectors.cut(flat, ys), ys, strict=True)]

    def _support_leaves(self, directions: Leaves) -> Array:
        return self.support_vector(_vectors.concatenate(directions))

    def _diameters_leaves(self, like: Leaves) -> tuple[Any, Any]:
        return self.diameters_vector(_vectors.size(like))

    def _check_size(self, size: int) -> None:
        """Raises if the set is empty or undefined in `size` dimensions."""

    def bounds(self, like: PyTree) -> Bounds:
        """For each leaf, None included, bounds (or None) that rounding must not cross."""
        return [(None, None) for _ in jax.tree.leaves(like, is_none)]

    def separates_rows(self, ndim: int) -> bool:
        """Whether each row of a leaf with `ndim` axes is constrained on its own."""
        return self.axis is not None and 0 not in resolve_axes(self.axis, ndim)

    def check(self, point: PyTree) -> None:
        """Raises if the set cannot hold a tree like `point`."""
        leaves = by_path(point)
        chosen = constrained(list(leaves.values()))
        members = {path: leaf for i, (path, leaf) in enumerate(leaves.items()) if i in chosen}
        for path, leaf in members.items():
            if jnp.iscomplexobj(leaf):
                raise TypeError(f"{describe(path)} is complex; sets hold real numbers only.")
            if self.axis is not None:
                axes = resolve_axes(self.axis, np.ndim(leaf), describe(path))
                self._check_size(math.prod(np.shape(leaf)[axis] for axis in axes))
        if self.axis is None and members:
            self._check_size(sum(np.size(leaf) for leaf in members.values()))


def constrained(leaves: list[Any]) -> dict[int, Any]:
    """The leaves that a set applies to, by position. An all-integer point counts as floats."""
    floats = any(map(is_inexact, leaves))
    return {
        i: leaf
        for i, leaf in enumerate(leaves)
        if leaf is not None and np.size(leaf) and (is_inexact(leaf) or not floats)
    }


def normalise(metric: Leaves) -> Leaves:
    """Scales a metric into [`METRIC_FLOOR`, 1]. An all-zero metric becomes uniform."""
    top = lax.stop_gradient(_vectors.largest(metric))
    scale = jnp.where(top > 0, 1 / top, 0)
    floor = jnp.where(top > 0, METRIC_FLOOR, 1).astype(top.dtype)
    return [jnp.maximum(b * scale, floor) for b in metric]


def resolve_axes(axis: int | tuple[int, ...], ndim: int, name: str = "a leaf") -> list[int]:
    """The axes that `axis` names in an array of `ndim` axes, counted from the front."""
    axes = axis if isinstance(axis, tuple) else (axis,)
    if not all(-ndim <= a < ndim for a in axes):
        raise ValueError(
            f"`axis` is {axis}, but {name} has {ndim} axes. "
            "Give the set for the leaves that it fits, as in `constraint={'kernel': the_set}`."
        )
    return sorted(a % ndim for a in axes)


_jitted = functools.cache(jax.jit)


def _run(function: Callable[..., Any], the_set: ConvexSet, *args: Any) -> Any:
    """Calls `function` compiled if the set is a pytree, as the built-in ones are."""
    opaque = jax.tree_util.all_leaves([the_set])
    return (function if opaque else _jitted(function))(the_set, *args)


def _each_vector(axis: Axis, function: Callable[..., Any], *trees: Leaves) -> list[Any]:
    """Applies a function of whole vectors: once, or to every vector of every leaf.

    A result that is a list is a vector, and is laid out like the input.
    """
    if axis is None:
        dtype = functools.reduce(jnp.promote_types, (leaf.dtype for leaf in trees[0]))
        return [function(*([leaf.astype(dtype) for leaf in tree] for tree in trees))]
    results = []
    for leaves in zip(*trees, strict=True):
        first = leaves[0]
        others = [a for a in range(first.ndim) if a not in resolve_axes(axis, first.ndim)]
        front = range(len(others))
        mapped = function
        for _ in others:
            mapped = jax.vmap(mapped)
        whole = (leaf.astype(first.dtype) + jnp.zeros_like(first) for leaf in leaves)
        result = mapped(*([jnp.moveaxis(leaf, others, front)] for leaf in whole))
        is_vector = isinstance(result, list)
        results.append([jnp.moveaxis(result[0], front, others)] if is_vector else result)
    return results


def _members(point: PyTree) -> Leaves:
    return [widen(leaf) for leaf in constrained(jax.tree.leaves(point)).values()]


def _weights(point: PyTree, metric: PyTree, chosen: dict[int, Any]) -> Leaves:
    paths = list(by_path(point))
    given = structure_of(point).flatten_up_to(metric)
    for i, leaf in chosen.items():
        if not fits(np.shape(given[i]), np.shape(leaf)):
            raise ValueError(
                f"The metric of {describe(paths[i])} has shape {np.shape(given[i])}, "
                f"which does not broadcast to {np.shape(leaf)}."
            )
    return [widen(given[i]) for i in chosen]


def fits(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether `shape` broadcasts to `target` without enlarging it."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(a in (1, b) for a, b in pairs)


def _project(the_set: ConvexSet, point: PyTree, metric: PyTree) -> PyTree:
    leaves, structure = flatten(point)
    chosen = constrained(leaves)
    if not chosen:
        return point

    def project(ys: Leaves, weights: Leaves | None = None) -> Leaves:
        uniform = [jnp.ones((), y.dtype) for y in ys]
        return the_set._project_leaves(ys, uniform if weights is None else normalise(weights))

    weights = [] if metric is None else [_weights(point, metric, chosen)]
    vectors = _each_vector(the_set.axis, project, _members(point), *weights)
    bounds = the_set.bounds(point)
    for i, x in zip(chosen, (x for vector in vectors for x in vector), strict=True):
        leaves[i] = narrow_like(x, leaves[i], *bounds[i])
    return structure.unflatten(leaves)


def narrow_like(x: Array, leaf: Any, lower: Any, upper: Any) -> Array:
    """Casts a projected `x` back to the dtype of `leaf` without crossing a bound."""
    if not is_inexact(leaf):
        return x
    dtype = jnp.result_type(leaf)
    return round_inside(x, lower, upper, dtype).astype(dtype)


def _contains(the_set: ConvexSet, point: PyTree, tol: float | None) -> Array:
    leaves = _members(point)
    if not leaves:
        return jnp.array(True)
    if tol is None:
        given = [jnp.finfo(jnp.result_type(x)).eps for x in jax.tree.leaves(point) if is_inexact(x)]
        tol = max([32 * float(jnp.finfo(leaves[0].dtype).eps), *(2 * float(e) for e in given)])

    def inside(ys: Leaves) -> Array:
        xs = the_set._project_leaves(ys, [jnp.ones((), y.dtype) for y in ys])
        slack = tol * _vectors.largest(map(jnp.abs, ys))
        return _vectors.total(~(jnp.abs(x - y) <= slack) for x, y in zip(xs, ys, strict=True)) == 0

    return jnp.stack([jnp.all(ok) for ok in _each_vector(the_set.axis, inside, leaves)]).all()


def _support(the_set: ConvexSet, direction: PyTree) -> Array:
    leaves = _members(direction)
    if not leaves:
        return jnp.zeros(())
    return _vectors.total(_each_vector(the_set.axis, the_set._support_leaves, leaves))


def _diameters(the_set: ConvexSet, like: PyTree) -> Diameters:
    def measure(leaves: Leaves) -> Diameters:
        return Diameters(*(jnp.asarray(d, float) for d in the_set._diameters_leaves(leaves)))

    leaves = _members(like)
    return combine(_each_vector(the_set.axis, measure, leaves) if leaves else [])


def combine(factors: list[Diameters]) -> Diameters:
    """The diameters of a product of sets, from arrays of the factors' diameters."""
    if not factors:
        return Diameters(jnp.zeros(()), jnp.zeros(()))
    l2 = _vectors.norm([factor.l2 for factor in factors])
    return Diameters(l2, _vectors.largest(factor.linf for factor in factors))
