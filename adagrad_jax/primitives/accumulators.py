"""Statistics that only grow: sums of squared gradients, and a running maximum."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adagrad_jax._checks import check_nonnegative
from adagrad_jax._numerics import is_inexact, scalar_dtype, squared_modulus, widen
from adagrad_jax._trees import PyTree
from adagrad_jax.stepping.leafwise import full_state, stateful


class AccumulatorState(NamedTuple):
    """The statistic so far."""

    accumulator: PyTree


def _accumulator(init_value: Any, on_trees: Any) -> optax.GradientTransformationExtraArgs:
    def update(
        updates: PyTree, state: AccumulatorState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, AccumulatorState]:
        output, accumulator = on_trees(updates, tuple(state))
        return output, AccumulatorState(accumulator)

    return optax.GradientTransformationExtraArgs(lambda p: AccumulatorState(init_value(p)), update)


@stateful
def _add_squares(g: Array, total: Array, elapsed: None) -> tuple[Array, Array]:
    total += squared_modulus(g)
    return total, total


def sum_of_squares(initial_accumulator_value: float = 0.0) -> optax.GradientTransformationExtraArgs:
    """Outputs `s = s + |g|^2`, entry by entry.

    Examples:
        >>> tx = aj.primitives.sum_of_squares(1.0)
        >>> tx.update(jnp.array([3.0]), tx.init(jnp.zeros(1)))[0]
        Array([10.], dtype=float32)
    """
    check_nonnegative("initial_accumulator_value", initial_accumulator_value)
    return _accumulator(lambda p: full_state(p, initial_accumulator_value, jnp.real), _add_squares)


def _row_means(x: Array) -> Array:
    return jnp.sum(x.real, tuple(range(1, x.ndim))) / max(math.prod(x.shape[1:]), 1)


@functools.partial(stateful, per_entry=False)
def _add_row_squares(g: Array, total: Array, elapsed: None) -> tuple[Array, Array]:
    total += _row_means(squared_modulus(g))
    return jnp.expand_dims(total, range(total.ndim, g.ndim)), total


def row_sum_of_squares(
    initial_accumulator_value: float = 0.0,
) -> optax.GradientTransformationExtraArgs:
    """Outputs `s = s + mean(|g|^2)` for each row, that is, each index of a leaf's first axis."""
    check_nonnegative("initial_accumulator_value", initial_accumulator_value)
    return _accumulator(
        lambda p: full_state(p, initial_accumulator_value, _row_means), _add_row_squares
    )


@jax.jit
def _add_all_squares(updates: PyTree, state: tuple[Array]) -> tuple[PyTree, Array]:
    grads = [widen(g) for g in jax.tree.leaves(updates) if is_inexact(g)]
    total = sum((jnp.sum(squared_modulus(g)).astype(state[0].dtype) for g in grads), state[0])
    return jax.tree.map(lambda g: total if is_inexact(g) else None, updates), total


def total_sum_of_squares(
    initial_accumulator_value: float = 0.0,
) -> optax.GradientTransformationExtraArgs:
    """Outputs, for every leaf, the one number `s = s + ||g||^2` taken over the whole tree."""
    check_nonnegative("initial_accumulator_value", initial_accumulator_value)
    return _accumulator(
        lambda p: jnp.array(initial_accumulator_value, scalar_dtype(p)), _add_all_squares
    )


@stateful
def _keep_largest(x: Array, largest: Array, elapsed: None) -> tuple[Array, Array]:
    largest = jnp.maximum(largest, x)
    return largest, largest


def running_max() -> optax.GradientTransformationExtraArgs:
    """Outputs the largest input so far, entry by entry, starting from zero."""
    return _accumulator(lambda p: full_state(p, 0.0, jnp.real), _keep_largest)
