"""Averages of an optimizer's iterates."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adagrad_jax._numerics import divide, real_like, scalar_dtype, two_sum
from adagrad_jax._recipe import reusing
from adagrad_jax._trees import PyTree, nodes_of_type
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


class AveragedState(NamedTuple):
    """The state of an optimizer, and the average of its iterates."""

    inner: optax.OptState
    average: AverageState


def _add(total: Array, error: Array, term: Array) -> tuple[Array, Array]:
    return two_sum(total, term + error)


@stateful
def _add_iterate(x: Array, total: Array, error: Array, weight: Array, elapsed: None) -> Any:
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


@reusing
def averaged(
    optimizer: optax.GradientTransformation, weight: optax.Schedule | None = None
) -> optax.GradientTransformationExtraArgs:
    """Makes any optimizer also keep the average of its iterates; `average` reads it.

    After T steps the average covers x_1..x_T, the points where gradients were taken, as the
    theorems do. The sums are compensated, so float32 stays accurate over tens of millions of steps.

    Args:
        optimizer: Any Optax transformation. Its updates are unchanged.
        weight: The weight of each iterate, from the step count; uniform if None. For example,
            `lambda count: count + 1` favours later iterates, and `lambda count: count >= 1000`
            averages a tail.

    Examples:
        >>> tx, x = aj.averaged(aj.sgd(1.0)), jnp.array(0.0)
        >>> state = tx.init(x)
        >>> for _ in range(3):
        ...     updates, state = tx.update(jnp.array(-1.0), state, x)
        ...     x = optax.apply_updates(x, updates)
        >>> float(aj.average(state))  # of 0, 1 and 2
        1.0
    """
    if weight is not None and not callable(weight):
        raise TypeError(f"`weight` is {weight!r}; pass a function of the step count, or None.")
    inner = with_extra_args(optimizer)

    def init(params: PyTree) -> AveragedState:
        return AveragedState(inner.init(params), start_average(params))

    def update(
        updates: PyTree, state: AveragedState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, AveragedState]:
        if params is None:
            raise ValueError("Averaging needs the parameters: call `update(grads, state, params)`.")
        updates, inner_state = inner.update(updates, state.inner, params, **extra_args)
        share = 1.0 if weight is None else weight(state.average.count)
        return updates, AveragedState(inner_state, add_to_average(state.average, params, share))

    return optax.GradientTransformationExtraArgs(init, update)


def with_extra_args(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """An optimizer that accepts extra arguments, and passes them on if it can."""
    if isinstance(optimizer, optax.MultiSteps):  # takes them, but is not of the type that says so
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"Expected an optimizer, such as `aj.adagrad(0.1)`, but got {optimizer!r}.")
    return optax.with_extra_args_support(optimizer)


def average(state: optax.OptState, params: PyTree = None) -> PyTree:
    """The averaged iterate in the state of an `averaged` optimizer, however that is wrapped.

    Args:
        state: The optimizer's state.
        params: The current parameters. If given, the result has their dtypes and their integer
            leaves, and equals them until an iterate has had any weight. Otherwise it is in at
            least float32, and NaN until then.
    """
    found = nodes_of_type(state, AverageState)
    if len(found) != 1:
        raise ValueError(
            f"The state holds {len(found)} averages. Wrap the optimizer in `aj.averaged` once."
        )
    return read_average(found[0], params)


@jax.jit
def read_average(state: AverageState, params: PyTree) -> PyTree:
    """The average in `state`; `average` describes `params`."""
    weight = state.weight[0]

    def mean(total: Array | None, param: Any = jnp.nan) -> Any:
        if total is None:
            return param
        result = jnp.where(weight > 0, divide(total, real_like(weight, total)), param)
        return result if params is None else result.astype(param.dtype)

    if params is None:
        return jax.tree.map(mean, state.total)
    return jax.tree.map(mean, state.total, params, is_leaf=lambda node: node is None)
