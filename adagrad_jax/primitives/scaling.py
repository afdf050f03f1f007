"""Entrywise maps that turn a statistic into a direction or a metric."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adagrad_jax._checks import check_decay, check_nonnegative
from adagrad_jax._numerics import scalar_dtype, square_root
from adagrad_jax._trees import PyTree
from adagrad_jax.primitives.moments import blend
from adagrad_jax.stepping.leafwise import current, increment, new_count, stateless


class DebiasState(NamedTuple):
    """The total weight of a moving average's terms, and a step count if its decay is a schedule."""

    count: Array | None  # type: ignore[assignment]
    weight: Array


class CountState(NamedTuple):
    """The number of steps taken."""

    count: Array  # type: ignore[assignment]


@stateless
def _multiply(x: Array, factor: Array) -> Array:
    return x * factor.astype(x.dtype)


@jax.jit
def _next_weight(weight: Array, rate: Array) -> Array:
    return blend(weight, jnp.ones_like(weight), jnp.asarray(rate, weight.dtype))


def debias(decay: optax.ScalarOrSchedule) -> optax.GradientTransformationExtraArgs:
    """Divides a moving average by the total weight of its terms, `1 - prod(decay)`.

    The weight is itself the moving average of ones, which holds for any schedule and involves
    no cancellation.

    Examples:
        >>> tx = optax.chain(aj.primitives.first_moment(0.75), aj.primitives.debias(0.75))
        >>> tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))[0]
        Array([4.], dtype=float32)
    """
    check_decay("decay", decay)

    def init(params: PyTree) -> DebiasState:
        return DebiasState(new_count(decay), jnp.zeros((), scalar_dtype(params)))

    def update(
        updates: PyTree, state: DebiasState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, DebiasState]:
        weight = _next_weight(state.weight, 1 - current(decay, state.count))
        return _multiply(updates, 1 / weight), DebiasState(increment(state.count), weight)

    return optax.GradientTransformationExtraArgs(init, update)


def divide_by_count() -> optax.GradientTransformationExtraArgs:
    """Divides the input of step t by t, which turns a sum into a mean."""

    def update(
        updates: PyTree, state: CountState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, CountState]:
        count = optax.safe_increment(state.count)
        return _multiply(updates, 1 / count.astype(float)), CountState(count)

    return optax.GradientTransformationExtraArgs(
        lambda params: CountState(jnp.zeros((), jnp.int32)), update
    )


@stateless
def _root(v: Array, eps: Array, eps_root: Array | None) -> Array:
    return square_root(v if eps_root is None else v + eps_root) + eps


def root(eps: float = 0.0, eps_root: float | None = None) -> optax.GradientTransformationExtraArgs:
    """Outputs `sqrt(v + eps_root) + eps`. If v has overflowed, the output is NaN."""
    check_nonnegative("eps", eps)
    if eps_root is not None:
        check_nonnegative("eps_root", eps_root)

    def update(
        updates: PyTree, state: optax.EmptyState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, optax.EmptyState]:
        return _root(updates, eps, eps_root), state

    return optax.GradientTransformationExtraArgs(lambda params: optax.EmptyState(), update)
