"""What every penalty shares: trees and dtypes."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from adagrad_jax._arguments import Shape, ranked_like
from adagrad_jax._numerics import is_inexact, real_like, scalar_dtype, widen
from adagrad_jax._trees import Path, PyTree, by_path, describe, entry_of_each_leaf, is_none


class Penalty:
    """A convex function that is a sum over the leaves of a tree.

    To define one, subclass this and write `value_leaf` and `prox_leaf`. A gap also needs
    `conjugate_leaf`, and sparse steps need `separates_rows`.

    Examples:
        >>> class Linear(aj.penalties.Penalty):  # sum(x)
        ...     def value_leaf(self, x):
        ...         return jnp.sum(x)
        ...
        ...     def prox_leaf(self, y, metric, step_size):
        ...         return y - step_size / metric
        >>> Linear().prox(jnp.ones(2), metric=jnp.array([1.0, 2.0]))
        Array([0. , 0.5], dtype=float32)
    """

    def value(self, params: PyTree) -> Array:
        """The penalty at `params`."""
        return value(self, params)

    def prox(self, point: PyTree, step_size: ArrayLike = 1.0, metric: PyTree = None) -> PyTree:
        """The x that minimises `step_size * penalty(x) + sum(metric * (x - point)**2) / 2`.

        Args:
            point: An array or a tree of arrays. None and integer leaves pass through.
            step_size: A number.
            metric: Nonnegative weights, as a tree like `point`; None for all ones.
        """

        def shrink(y: Any, b: Any) -> Any:
            if not is_inexact(y):
                return y
            x = widen(y)
            x = self.prox_leaf(x, ranked_like(b, x), real_like(step_size, x))
            return x.astype(jnp.result_type(y))

        metric = jax.tree.map(lambda _: 1.0, point) if metric is None else metric
        return jax.tree.map(shrink, point, metric, is_leaf=is_none)

    def value_leaf(self, x: Array) -> Array:
        """The penalty of one array."""
        raise NotImplementedError(f"{type(self).__name__} must define `value_leaf`.")

    def prox_leaf(self, y: Array, metric: Array, step_size: Array) -> Array:
        """The proximal step on one array, to which the metric and the step size broadcast."""
        raise NotImplementedError(f"{type(self).__name__} must define `prox_leaf`.")

    def conjugate_leaf(self, direction: Array) -> Array:
        """The largest `<direction, x> - penalty(x)` on one array, or anything above it."""
        return real_like(np.inf, direction)

    def separates_rows(self, ndim: int) -> bool:
        """Whether each row of a leaf with `ndim` axes is penalised on its own."""
        return False

    def at_rows(self, ids: Array, shape: Shape) -> Self:
        """The penalty for the rows `ids` of a leaf, if it `separates_rows`."""
        return self

    def check_leaf(self, shape: Shape, name: str) -> None:
        """Raises if the penalty does not fit the leaf called `name`."""

    def is_a(self, kind: type["Penalty"]) -> bool:
        """Whether this is a built-in penalty of some kind, with that penalty's own step."""
        return isinstance(self, kind) and type(self).prox_leaf is kind.prox_leaf


def _check_definition(kind: type[Penalty]) -> None:
    """Refuses a subclass whose value and step would describe different penalties."""
    methods = ("value_leaf", "prox_leaf", "value", "prox")
    value_leaf, prox_leaf, *outer = (next(c for c in kind.__mro__ if m in vars(c)) for m in methods)
    stale = value_leaf is not prox_leaf and any(
        cls.__module__.startswith(__package__) for cls in (value_leaf, prox_leaf)
    )
    if stale or outer != [Penalty, Penalty]:
        raise TypeError(
            f"{kind.__name__} must define both `value_leaf` and `prox_leaf`, and not `value` or "
            "`prox`: a step applies a penalty leaf by leaf."
        )


def entries(penalty: PyTree) -> dict[Path, Penalty]:
    """The penalties of a tree prefix, by path."""
    found = by_path(penalty, lambda node: isinstance(node, Penalty))
    for path, entry in found.items():
        if not isinstance(entry, Penalty):
            raise TypeError(
                f"The penalty for {describe(path)} is {entry!r}; "
                "pass an instance of a penalty, such as `aj.penalties.L1(1e-4)`."
            )
        _check_definition(type(entry))
    return found


def value(penalty: PyTree, params: PyTree) -> Array:
    """The value of a penalty.

    Args:
        penalty: A penalty, a tree prefix of penalties, or None.
        params: A tree of arrays.

    Examples:
        >>> aj.penalties.value({"w": aj.penalties.L1(2.0)}, {"w": jnp.ones(3), "b": jnp.ones(())})
        Array(6., dtype=float32)
    """
    owners, dtype = entry_of_each_leaf(entries(penalty), params, "penalty"), scalar_dtype(params)
    pairs = zip(owners, jax.tree.leaves(params, is_none), strict=True)
    terms = (own.value_leaf(widen(x)) for own, x in pairs if own is not None and is_inexact(x))
    return jnp.array([jnp.asarray(term, dtype) for term in terms], dtype).sum()
