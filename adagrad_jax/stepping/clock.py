"""What a row has missed under step sizes that change, in a few numbers.

An idle step t multiplies a row by `q_t = 1 - a_t * decay_t`, and then takes a proximal step of
length `a_t`. For a norm as the penalty, any run of such steps is one step, with the factor
`prod(q_t)` and the length that `C = q_t C + a_t` reaches. The clock runs both sums from the start,
and each row keeps their values from its last touch. Each sum carries its rounding error, so the
difference is accurate however long the run.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from adagrad_jax._numerics import divide, two_sum
from adagrad_jax.stepping.channel import Clock

_LOG_KEPT, _DECAYED_LENGTH, _PLAIN_LENGTH = range(3)
SUMS = 3
_NOTHING_LEFT = -1000.0  # in place of log(0): its exponential is 0 in float64 too


class Missed(NamedTuple):
    """Idle steps as one: the logarithm of its factor, and the length of its proximal step."""

    log_kept: Array
    length: Array


def log_kept(shrink: Array) -> Array:
    """`log(1 - shrink)`, kept finite."""
    return jnp.maximum(jnp.log1p(-shrink), _NOTHING_LEFT)


def repeated(steps: Array, log_factor: Array, length: Array) -> Missed:
    """A number of equal steps, whose lengths sum as a geometric series."""
    series = divide(jnp.expm1(steps * log_factor), jnp.expm1(log_factor))
    return Missed(steps * log_factor, length * jnp.where(log_factor == 0, steps, series))


def needed_sums(decays: bool, penalised: bool) -> list[int]:
    """Which of the sums the rows of a leaf keep."""
    return [_LOG_KEPT] * decays + [_DECAYED_LENGTH if decays else _PLAIN_LENGTH] * penalised


def stamp(clock: Clock, needed: list[int]) -> Array:
    """Those sums as they are now."""
    return jnp.stack([clock.sums[:, i] for i in needed], axis=-1)


def since_stamp(clock: Clock, stamps: Array, needed: list[int]) -> Missed:
    """What the rows with these stamps have missed."""
    change = jnp.broadcast_to(stamp(clock, needed), stamps.shape) - stamps
    change = change[..., 0, :] + change[..., 1, :]
    kept = change[..., 0] if _LOG_KEPT in needed else jnp.zeros_like(change[..., 0])
    if needed == [_LOG_KEPT]:
        return Missed(kept, jnp.zeros_like(kept))
    return Missed(kept, change[..., -1] - jnp.expm1(kept) * stamps[..., 0, -1])


def origin(clock: Clock) -> Array:
    """The number of the step after which the sums start."""
    return jnp.maximum(clock.began, 1)


def _noting(clock: Clock, values: Array, count: Array) -> Clock:
    return clock._replace(
        latest=values, since=jnp.where(values != clock.latest, count, clock.since)
    )


def wound(clock: Clock, values: Array, count: Array) -> Clock:
    """The clock ready to be read after `count` steps, given the hyperparameters as they are now.

    It remembers the last step's size and decay, which lead `values`. The rest it only watches.
    """
    new = count <= clock.began
    clock = clock._replace(
        first=jnp.where(new, values[:2], clock.first), latest=jnp.where(new, values, clock.latest)
    )
    return _noting(clock, jnp.concatenate([clock.latest[:2], values[2:]]), count)


def ticked(clock: Clock, values: Array, count: Array) -> Clock:
    """The clock after a step with these hyperparameters, which followed `count` others."""
    (high, low), rate, shrink = clock.sums, values[0], values[0] * values[1]
    terms = jnp.stack([log_kept(shrink), rate - shrink * high[_DECAYED_LENGTH], rate])
    terms = jnp.where(count >= origin(clock), terms, 0)
    return _noting(clock._replace(sums=jnp.stack(two_sum(high, terms + low))), values, count)
