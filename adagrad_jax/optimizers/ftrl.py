"""Methods that penalise the sum of all gradients, and so find exact zeros despite noise.

Each keeps the point that it would be at with no set and no penalty. The shared step then applies
t steps' worth of penalty to that point.
"""

from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from adagrad_jax._checks import check_nonnegative
from adagrad_jax._numerics import divide, real_like, scalar_dtype, square_root, squared_modulus
from adagrad_jax._trees import PyTree
from adagrad_jax.optimizers._method import method
from adagrad_jax.stepping.apply import Context, Proposal, Rule, step
from adagrad_jax.stepping.leafwise import copy_state, full_state, stateful


class FtrlState(NamedTuple):
    """The sum of squares, the unpenalised point `-z / H`, and the last step size."""

    sum_of_squares: PyTree
    leader: PyTree
    learning_rate: Array


class DualAveragingState(NamedTuple):
    """The sums of squares and of gradients, and the starting point."""

    sum_of_squares: PyTree
    sum_of_gradients: PyTree
    start: PyTree


def _leader(
    g: Array,
    squares: Array,
    leader: Array,
    x: Array,
    rate: Array,
    growth: Array,
    eps: Array,
    _: None,
) -> tuple[Any, ...]:
    before = square_root(squares) + eps
    squares += squared_modulus(g)
    metric = square_root(squares) + eps
    # The share of H that is new. A rising step size would make it negative.
    fresh = jnp.maximum(divide(metric - growth * before, metric), 0)
    leader += fresh.astype(x.dtype) * (x - leader) - rate.astype(x.dtype) * divide(g, metric)
    return leader - x, metric, squares, leader


def _dual_average(
    g: Array, squares: Array, total: Array, start: Array, x: Array, rate: Array, eps: Array, _: None
) -> tuple[Any, ...]:
    squares, total = squares + squared_modulus(g), total + g
    metric = square_root(squares) + eps
    goal = start - rate.astype(x.dtype) * divide(total, metric)
    return goal - x, metric, squares, total


_follow_leader = stateful(_leader, outputs=2, inputs=1)
_average_dual = stateful(_dual_average, outputs=2, inputs=2)


@method
def ftrl(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: float = 0.0,
    eps: float = 1e-10,
    *,
    constraint: PyTree = None,
    penalty: PyTree = None,
    penalize: Literal["mean", "sum"] = "mean",
) -> optax.GradientTransformationExtraArgs:
    """Follow the regularised leader, in its proximal form (McMahan et al., 2013).

        H = (sqrt(sum of g^2) + eps) / a
        z = z + g - (H - H_before) x
        x = -soft_threshold(z, t * l1) / (H + t * l2)

    With no penalty and no set it is `adagrad`.

    Args:
        learning_rate: The step size a, or a schedule that does not rise.
        initial_accumulator_value: Where the sum of squares starts.
        eps: Added to its root; McMahan et al. call it beta.
        constraint: See `preconditioned`.
        penalty: See `preconditioned`.
        penalize: `"mean"` adds the penalty to the mean loss, like every other method here.
            `"sum"` adds it once to the summed loss, dropping the factors t, as McMahan et al.
            and Keras do.

    Examples:
        >>> tx, x = aj.ftrl(1.0, penalty=aj.penalties.L1(1.0)), jnp.zeros(2)
        >>> tx.update(jnp.array([-0.5, -4.0]), tx.init(x), x)[0]
        Array([0.  , 0.75], dtype=float32)
    """
    check_nonnegative("initial_accumulator_value", initial_accumulator_value)
    check_nonnegative("eps", eps)
    if penalize not in ("mean", "sum"):
        raise ValueError(f"`penalize` is {penalize!r}; choose 'mean' or 'sum'.")

    def init(params: PyTree) -> FtrlState:
        squares = full_state(params, initial_accumulator_value, jnp.real)
        return FtrlState(squares, copy_state(params), jnp.zeros((), scalar_dtype(params)))

    def propose(grads: PyTree, state: FtrlState, now: Context) -> tuple[Proposal, FtrlState]:
        rate = real_like(now.learning_rate, state.learning_rate)
        # On the first step this is 0, which makes the current point the start.
        growth = divide(rate, state.learning_rate)
        move, metric, squares, leader = _follow_leader(
            grads, (*state[:2], now.point), rate, growth, eps
        )
        weight = _steps(now) if penalize == "mean" else 1.0
        return Proposal(move, metric, weight), FtrlState(squares, leader, rate)

    rule = Rule(init, propose, needs_point=True, needs_count=True)
    return step(rule, learning_rate, constraint=constraint, penalty=penalty)


@method
def dual_averaging(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: float = 0.0,
    eps: float = 1e-10,
    *,
    constraint: PyTree = None,
    penalty: PyTree = None,
) -> optax.GradientTransformationExtraArgs:
    """AdaGrad in its dual averaging form (Duchi, Hazan and Singer, 2011).

        H = (sqrt(sum of g^2) + eps) / a
        x = soft_threshold(H x_1 - sum of g, t * l1) / (H + t * l2)

    x_1 is the tree given to `init`. The keywords are those of `preconditioned`.

    Examples:
        >>> tx, x = aj.dual_averaging(1.0, penalty=aj.penalties.L1(1.0)), jnp.zeros(2)
        >>> tx.update(jnp.array([-0.5, -4.0]), tx.init(x), x)[0]
        Array([0.  , 0.75], dtype=float32)
    """
    check_nonnegative("initial_accumulator_value", initial_accumulator_value)
    check_nonnegative("eps", eps)

    def init(params: PyTree) -> DualAveragingState:
        squares = full_state(params, initial_accumulator_value, jnp.real)
        return DualAveragingState(squares, full_state(params), copy_state(params))

    def propose(
        grads: PyTree, state: DualAveragingState, now: Context
    ) -> tuple[Proposal, DualAveragingState]:
        move, metric, squares, total = _average_dual(
            grads, (*state, now.point), now.learning_rate, eps
        )
        return Proposal(move, metric, _steps(now)), DualAveragingState(squares, total, state.start)

    rule = Rule(init, propose, needs_point=True, needs_count=True)
    return step(rule, learning_rate, constraint=constraint, penalty=penalty)


def _steps(now: Context) -> Array:
    """The number of gradients seen, this one included."""
    return jnp.asarray(now.count, float) + 1
