"""Weighted averages of trees, summed with compensation for rounding."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adagrad_jax._numerics import divide, real_like, scalar_dtype, two_sum
from adagrad_jax._trees import PyTree
from adagrad_jax.stepping.leafwise import full_state, stateful


class AverageState(NamedTuple):
    """Weighted sums, each held as a rounded value and its rounding error.

    Attributes:
        count: The steps taken.
        weight: The sum of the weights, and its error.
        total: The weighted sum of the iterates.
        error: The error of `total`.
    """

    count: Array  # type: ignore[assignment]
    weight: tuple[Array, Array]
    total: PyTree
    error: PyTree


def _add(total: Array, error: Array, term: Array) -> tuple[Array, Array]:
    return two_sum(total, term + error)


@stateful
def _add_iterate(x: Array, total: Array, error: Array, weight: Array) -> Any:
    return None, *_add(total, error, weight.astype(x.dtype) * x)


def start_average(params: PyTree) -> AverageState:
    """The average of no iterates."""
    weight = jnp.zeros((), scalar_dtype(params)), jnp.zeros((), scalar_dtype(params))
    return AverageState(jnp.zeros((), jnp.int32), weight, full_state(params), full_state(params))


@jax.jit
def add_to_average(state: AverageState, params: PyTree, weight: Any) -> AverageState:
    """Adds one iterate, with a weight."""
    _, total, error = _add_iterate(params, (state.total, state.error), weight)
    weights = _add(*state.weight, real_like(weight, state.weight[0]))
    return AverageState(optax.safe_increment(state.count), weights, total, error)


@jax.jit
def read_average(state: AverageState, params: PyTree) -> PyTree:
    """The average in `state`; `aj.average` describes `params`."""
    weight = state.weight[0]

    def mean(total: Array | None, param: Any = jnp.nan) -> Any:
        if total is None:
            return param
        result = jnp.where(weight > 0, divide(total, real_like(weight, total)), param)
        return result if params is None else result.astype(param.dtype)

    if params is None:
        return jax.tree.map(mean, state.total)
    return jax.tree.map(mean, state.total, params, is_leaf=lambda node: node is None)
