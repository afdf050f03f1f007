"""How the untuned exact method judges a trial point against its best one."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from adagrad_jax.solve._flat import ravel
from adagrad_jax.solve._problem import Evaluation, Problem
from adagrad_jax.solve._quasi_newton import Curvature


class Search(NamedTuple):
    """What a trial is held to.

    Attributes:
        objective: The value plus the penalty at the best point.
        lowest: The least such sum seen; infinite before the first evaluation.
        scale: The size of the first.
        slope: The objective's change to the trial point, to first order, at most.
        was_cut: Whether the step to the trial was cut short of the model's.
        reach: The most that the next step may promise to gain.
        failures: How many trials in a row were rejected.
        roughness: About the share of recent steps that crossed a kink.
    """

    objective: Array
    lowest: Array
    scale: Array
    slope: Array
    was_cut: Array
    reach: Array
    failures: Array
    roughness: Array


def first_search(dtype: jnp.dtype) -> Search:
    """The search that accepts any finite point."""
    zero, inf = jnp.zeros((), dtype), jnp.array(jnp.inf, dtype)
    return Search(inf, inf, zero, zero, jnp.array(False), inf, jnp.zeros((), jnp.int32), zero)


class Trial(NamedTuple):
    """What became of a trial point, and the step and the change of gradient that reached it."""

    search: Search
    is_valid: Array
    accepted: Array
    teaches: Array
    is_flat: Array
    step: Array
    change: Array


def assess(
    problem: Problem,
    search: Search,
    best: Evaluation,
    found: Evaluation,
    model: Curvature,
    is_rough: Array,
) -> Trial:
    """Accepts a point whose objective is lower, by the values or, below rounding, the gradients."""
    x, grad, old_grad = ravel(found.point), ravel(found.grads), ravel(best.grads)
    eps, first = float(jnp.finfo(x.dtype).eps), jnp.isinf(search.lowest)
    objective = problem.with_penalty(found.value, found.point)
    valid = jnp.isfinite(objective) & jnp.all(jnp.isfinite(grad))
    by_model = ~first & ~is_rough
    step, change = x - ravel(best.point), grad - old_grad
    bend = jnp.sum(step * change)
    curves = bend > 2 * eps * jnp.sum(jnp.abs(step * grad))
    curves |= (bend > 0) & (model.pairs > 0) & (bend > -0.01 * search.slope)

    size = jnp.abs(found.value) + jnp.abs(objective - found.value)
    rise, slack = objective - search.objective, 4 * eps * size
    # A sum with cancellation is noisier than its size shows. A convex loss rises by at most
    # `slope + bend`, so a small rise beyond that is such noise.
    noise = 16 * eps * (size + jnp.sum(model.metric * x * x))
    noise = jnp.minimum(noise, 0.01 * size + 16 * eps * search.scale)
    hidden = (objective <= search.lowest + slack) | (
        (objective <= search.lowest + noise) & (rise > search.slope + bend)
    )
    downhill = by_model & hidden & (search.slope < 0) & ~(search.slope + bend / 2 >= 0)
    accepted = valid & (first | downhill | (rise < -slack))

    # The trapezoid rule is exact for a quadratic. Across a kink it errs by up to half of `bend`.
    error = jnp.abs(found.value - best.value - jnp.sum(step * (grad + old_grad)) / 2)
    telling = by_model & valid & (bend > 16 * slack) & (error <= bend / 2 + slack)
    crossed = jnp.where(error > bend / 10, 1.0, 0.0)
    roughness = jnp.where(telling, 0.9 * search.roughness + 0.1 * crossed, search.roughness)
    roughness = jnp.where(is_rough & accepted & (rise < -noise), 1, roughness)

    gain = -search.slope
    overshoot = jnp.where(jnp.abs(rise) > noise, rise + gain, bend / 2)
    share = jnp.where(overshoot > 0, jnp.clip(gain / (2 * overshoot), 0.1, 0.5), 0.5)
    share = jnp.where(valid, share, jnp.where(search.failures == 0, 0.5, 0.1))
    longer = jnp.where(search.was_cut, 4 * gain, jnp.inf)
    moved = jnp.any(step != 0)
    search = search._replace(
        objective=jnp.where(accepted, objective, search.objective),
        lowest=jnp.where(accepted, jnp.minimum(objective, search.lowest), search.lowest),
        scale=jnp.where(first, size, search.scale),
        reach=jnp.where(by_model & (gain > 0), jnp.where(accepted, longer, share * gain), jnp.inf),
        failures=jnp.where(accepted & (first | moved), 0, search.failures + 1),
        roughness=roughness,
    )
    # A point far up a steep wall says little about the curvature near the best one.
    teaches = by_model & valid & curves & (accepted | (bend < 1e3 * gain) | (model.pairs == 0))
    is_flat = by_model & ~curves & ~search.was_cut & (accepted | (~moved & (model.pairs == 0)))
    return Trial(search, valid, accepted, teaches, is_flat, step, change)
