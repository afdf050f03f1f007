"""Moving averages of gradients and of their squares."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from adagrad_jax._checks import check_decay, check_nonnegative
from adagrad_jax._numerics import divide, square_root, squared_modulus, widen
from adagrad_jax._trees import PyTree
from adagrad_jax.stepping.leafwise import current, full_state, increment, new_count, stateful


class MomentState(NamedTuple):
    """A moving average, and a step count if its decay is a schedule."""

    count: Array | None  # type: ignore[assignment]
    moment: PyTree


class RmsRatioState(NamedTuple):
    """AdaDelta's moving averages of squared gradients and of squared steps."""

    count: Array | None  # type: ignore[assignment]
    gradients: PyTree
    steps: PyTree


def blend(old: Array, new: Array, rate: Any, elapsed: Array | None = None) -> Array:
    """`b * old + (1 - b) * new`, given `rate = 1 - b`; `old` decays for `elapsed` steps.

    Working from the rate keeps a decay such as 0.99999 accurate, as float32 holds the rate to
    seven digits but `1 - b` of the rounded decay to three.
    """
    rate = rate.astype(old.dtype)
    kept = old - rate * old if elapsed is None else old * (1 - rate) ** elapsed.astype(old.dtype)
    return kept + rate * new


def _moving_average(
    name: str, decay: optax.ScalarOrSchedule, on_trees: Any, shape_of: Any, as_rate: bool = True
) -> optax.GradientTransformationExtraArgs:
    check_decay(name, decay)

    def init(params: PyTree) -> MomentState:
        return MomentState(new_count(decay), full_state(params, 0.0, shape_of))

    def update(
        updates: PyTree,
        state: MomentState,
        params: PyTree = None,
        *,
        idle_rows: PyTree = None,
        **extra_args: Any,
    ) -> tuple[PyTree, MomentState]:
        b = current(decay, state.count)
        output, moment = on_trees(updates, (state.moment,), 1 - b if as_rate else b, rows=idle_rows)
        return output, MomentState(increment(state.count), moment)

    return optax.GradientTransformationExtraArgs(init, update)


@stateful
def _first_moment(g: Array, m: Array, rate: Array, elapsed: Array | None) -> tuple[Array, Array]:
    m = blend(m, g.astype(m.dtype), rate, elapsed)
    return m, m


def first_moment(b1: optax.ScalarOrSchedule) -> optax.GradientTransformationExtraArgs:
    """Outputs `m = b1 * m + (1 - b1) * g`, starting from zero.

    Examples:
        >>> tx = aj.primitives.first_moment(0.75)
        >>> tx.update(jnp.array([4.0]), tx.init(jnp.zeros(1)))[0]
        Array([1.], dtype=float32)
    """
    return _moving_average("b1", b1, _first_moment, widen)


@stateful
def _second_moment(g: Array, v: Array, rate: Array, elapsed: Array | None) -> tuple[Array, Array]:
    v = blend(v, squared_modulus(g), rate, elapsed)
    return v, v


def second_moment(b2: optax.ScalarOrSchedule) -> optax.GradientTransformationExtraArgs:
    """Outputs `v = b2 * v + (1 - b2) * |g|^2`, starting from zero."""
    return _moving_average("b2", b2, _second_moment, jnp.real)


def _buffer(
    g: Array, m: Array, decay: Array, elapsed: Array | None, nesterov: bool
) -> tuple[Array, Array]:
    decay, g = decay.astype(m.dtype), g.astype(m.dtype)
    m = decay * m + g
    return (g + decay * m if nesterov else m), m


_BUFFERS = {flag: stateful(functools.partial(_buffer, nesterov=flag)) for flag in (False, True)}


def momentum(
    decay: optax.ScalarOrSchedule, nesterov: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Keeps `m = decay * m + g` and outputs m, or with `nesterov`, `g + decay * m`."""
    return _moving_average("momentum", decay, _BUFFERS[bool(nesterov)], widen, as_rate=False)


@stateful
def _rms_ratio(
    g: Array, v: Array, u: Array, rate: Array, eps: Array, elapsed: Array | None
) -> tuple[Array, Array, Array]:
    squared = squared_modulus(g)
    v = blend(v, squared, rate, elapsed)
    # A row's idle steps come before this one, and each decays u.
    before = (
        u if elapsed is None else blend(u, jnp.zeros_like(u), rate, jnp.maximum(elapsed - 1, 0))
    )
    u = blend(u, (before + eps) * divide(squared, v + eps), rate, elapsed)
    # This is (v + eps) / (before + eps), solved for the new u. Reading only new state lets XLA
    # update it in place; reading the old u costs two copies of every parameter.
    above, below = blend(v + eps, squared, rate), u + (1 - rate) * eps
    return square_root(above) * divide(jnp.ones_like(u), square_root(below)), v, u


def rms_ratio(rho: optax.ScalarOrSchedule, eps: float) -> optax.GradientTransformationExtraArgs:
    """AdaDelta's metric `B = sqrt((v + eps) / (u + eps))`.

    v is the moving average of `|g|^2`, this gradient included, and u that of the earlier
    `|g / B|^2`.
    """
    check_decay("rho", rho)
    check_nonnegative("eps", eps)

    def init(params: PyTree) -> RmsRatioState:
        return RmsRatioState(new_count(rho), *(full_state(params, 0.0, jnp.real) for _ in range(2)))

    def update(
        updates: PyTree,
        state: RmsRatioState,
        params: PyTree = None,
        *,
        idle_rows: PyTree = None,
        **extra_args: Any,
    ) -> tuple[PyTree, RmsRatioState]:
        rate = 1 - current(rho, state.count)
        metric, v, u = _rms_ratio(updates, state[1:], rate, eps, rows=idle_rows)
        return metric, RmsRatioState(increment(state.count), v, u)

    return optax.GradientTransformationExtraArgs(init, update)
