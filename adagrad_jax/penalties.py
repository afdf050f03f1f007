"""Penalties, applied by a proximal step in the optimizer's own metric.

A penalty is added to the mean loss: the optimizer minimises `loss(x) + penalty.value(x)`, and the
loss that you differentiate leaves it out. Entries that it removes are exactly zero.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from adagrad_jax._checks import check_nonnegative
from adagrad_jax._numerics import divide, is_inexact, real_like, square_root, squared_modulus, widen
from adagrad_jax._trees import (
    Path,
    PyTree,
    by_path,
    describe,
    entry_of_each_leaf,
    is_none,
    pytree_dataclass,
)
from adagrad_jax.sets import L2Ball
from adagrad_jax.sets.base import METRIC_FLOOR, Axis, resolve_axes

__all__ = ["L1", "ElasticNet", "GroupLasso", "Penalty", "value"]


class Penalty:
    """A convex function that is a sum over the leaves of a tree."""

    def value(self, params: PyTree) -> Array:
        """The penalty at `params`."""
        return value(self, params)

    def prox(self, point: PyTree, step_size: ArrayLike = 1.0, metric: PyTree = None) -> PyTree:
        """The x that minimises `step_size * penalty(x) + sum(metric * (x - point)**2) / 2`."""

        def shrink(y: Any, b: Any) -> Any:
            if not is_inexact(y):
                return y
            return self.prox_leaf(widen(y), b, step_size, None).astype(jnp.result_type(y))

        metric = jax.tree.map(lambda _: 1.0, point) if metric is None else metric
        return jax.tree.map(shrink, point, metric, is_leaf=is_none)

    def value_leaf(self, x: Array) -> Array:
        """The penalty of one array."""
        raise NotImplementedError

    def prox_leaf(self, y: Array, metric: Any, step_size: Any, repeats: Array | None) -> Array:
        """The proximal step on one array; `repeats` counts, for each row, how often to take it."""
        raise NotImplementedError

    def separates_rows(self, ndim: int) -> bool:
        """Whether each row of a leaf with `ndim` axes is penalised on its own."""
        return False


@pytree_dataclass()
@dataclasses.dataclass(frozen=True)
class ElasticNet(Penalty):
    """The penalty `l1 * ||x||_1 + l2 * ||x||_2^2 / 2`.

    Examples:
        >>> aj.penalties.ElasticNet(l1=1.0, l2=1.0).prox(jnp.array([0.5, 3.0]))
        Array([0., 1.], dtype=float32)
    """

    l1: ArrayLike
    l2: ArrayLike

    def __post_init__(self) -> None:
        check_nonnegative("l1", self.l1)
        check_nonnegative("l2", self.l2)

    def value_leaf(self, x: Array) -> Array:
        """The penalty of one array."""
        l1, l2 = real_like(self.l1, x), real_like(self.l2, x)
        return l1 * jnp.sum(jnp.abs(x)) + l2 / 2 * jnp.sum(squared_modulus(x))

    @jax.jit
    def prox_leaf(self, y: Array, metric: Any, step_size: Any, repeats: Array | None) -> Array:
        """Soft-thresholds and shrinks `y`. Repeated steps sum as a geometric series."""
        # The floor keeps a coordinate whose metric is still zero finite; the penalty then decides.
        metric = jnp.maximum(real_like(metric, y), jnp.finfo(y.dtype).tiny ** 0.5)
        cut, rate = (divide(real_like(step_size * k, y), metric) for k in (self.l1, self.l2))
        if repeats is None:
            size = (jnp.abs(y) - cut) / (1 + rate)
        else:
            repeats = repeats.astype(rate.dtype)
            exponent = -repeats * jnp.log1p(rate)
            series = jnp.where(rate > 0, divide(-jnp.expm1(exponent), rate), repeats)
            size = jnp.exp(exponent) * jnp.abs(y) - cut * series
        return jnp.sign(y) * jnp.maximum(size, 0).astype(y.dtype)

    def separates_rows(self, ndim: int) -> bool:
        """Always true: every entry is penalised on its own."""
        return True


@pytree_dataclass()
class L1(ElasticNet):
    """The penalty `strength * ||x||_1`."""

    def __init__(self, strength: ArrayLike) -> None:
        check_nonnegative("strength", strength)
        super().__init__(strength, 0.0)


@pytree_dataclass("axis")
@dataclasses.dataclass(frozen=True)
class GroupLasso(Penalty):
    """The penalty `strength * sum(||group||_2)`, which zeroes whole groups.

    Args:
        strength: The weight of the penalty.
        axis: A group is a vector along this axis: by default a row. None makes each leaf a group.

    Examples:
        >>> aj.penalties.GroupLasso(2.5).prox(jnp.array([[3.0, 4.0], [1.0, 1.0]]))
        Array([[1.5, 2. ],
               [0. , 0. ]], dtype=float32)
    """

    strength: ArrayLike
    axis: Axis = dataclasses.field(default=-1, kw_only=True)

    def __post_init__(self) -> None:
        check_nonnegative("strength", self.strength)

    def _norms(self, x: Array) -> Array:
        return square_root(jnp.sum(squared_modulus(x), self.axis, keepdims=True))

    def value_leaf(self, x: Array) -> Array:
        """The penalty of one array."""
        return real_like(self.strength, x) * jnp.sum(self._norms(x))

    @jax.jit
    def prox_leaf(self, y: Array, metric: Any, step_size: Any, repeats: Array | None) -> Array:
        """Moreau's identity: subtracts a projection on the dual ball, in the inverse metric.

        `repeats` lengthens the step, which equals repeating it when a group's metric is uniform.
        """
        b = real_like(metric, y) + jnp.zeros_like(y)
        floor = METRIC_FLOOR * jnp.max(b, self.axis, keepdims=True, initial=0)
        b = jnp.maximum(b, jnp.maximum(floor, jnp.finfo(y.dtype).tiny ** 0.5))
        if repeats is not None:
            b /= jnp.maximum(repeats, 1).astype(b.dtype)
        radius = real_like(step_size * self.strength, y)
        x = y - L2Ball(radius, axis=self.axis).project(b * y, 1 / b) / b
        x = jnp.where(self._norms(b * y) < radius, 0, x)
        return x if repeats is None else jnp.where(repeats > 0, x, y)

    def separates_rows(self, ndim: int) -> bool:
        """Whether no group spans rows."""
        return self.axis is not None and 0 not in resolve_axes(self.axis, ndim)


def entries(penalty: PyTree) -> dict[Path, Penalty]:
    """The penalties of a tree prefix, by path."""
    found = by_path(penalty, lambda node: isinstance(node, Penalty))
    for path, entry in found.items():
        if not isinstance(entry, Penalty):
            raise TypeError(
                f"The penalty for {describe(path)} is {entry!r}; "
                "pass an instance of a penalty, such as `aj.penalties.L1(1e-4)`."
            )
    return found


def value(penalty: PyTree, params: PyTree) -> Array:
    """The value at `params` of a penalty, or of a tree prefix of penalties."""
    owners = entry_of_each_leaf(entries(penalty), params, "penalty")
    pairs = zip(owners, jax.tree.leaves(params, is_none), strict=True)
    terms = (own.value_leaf(widen(x)) for own, x in pairs if own is not None and is_inexact(x))
    return jnp.asarray(sum(terms, 0.0))
