"""The mean of a run's iterates, kept at the least cost a step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adagrad_jax._numerics import is_inexact, widen
from adagrad_jax._trees import PyTree, is_none
from adagrad_jax.averaging import add_updates, mean_from_lag
from adagrad_jax.primitives.averaging import AverageState, add_to_average, start_average
from adagrad_jax.stepping.leafwise import copy_state, full_state

BLOCK = 64


class Mean(NamedTuple):
    """The sum of the iterates, the current one included.

    A step only adds to `recent`. After each block of steps, that moves into a compensated sum.

    A lazy run must not touch every row, so it has no `earlier`, and `recent` sums `t * update_t`.
    Subtracting that, over T, from the last iterate gives the same mean.

    The sum begins at step `since`, when the sets or penalties last changed.
    """

    recent: PyTree
    earlier: AverageState | None
    since: Array

    @classmethod
    def upgrade(cls, stored: dict[str, Any], like: "Mean") -> dict[str, Any]:
        """For `migrate`."""
        return {"since": np.zeros((), np.int32)} | stored


def start(params: PyTree, lazy: bool) -> Mean:
    """The state at step 0."""
    since = jnp.zeros((), jnp.int32)
    if lazy:
        return Mean(full_state(params), None, since)
    return Mean(copy_state(params), start_average(params), since)


def add(mean: Mean, params: PyTree, updates: PyTree, steps: Array) -> Mean:
    """Counts the step that reached `params`, which was number `steps`."""
    if mean.earlier is None:
        return mean._replace(recent=add_updates(mean.recent, updates, steps - mean.since))

    def add_leaf(total: Array | None, x: Array) -> Array | None:
        return None if total is None else total + widen(x)

    return mean._replace(recent=jax.tree.map(add_leaf, mean.recent, params, is_leaf=is_none))


def end_block(mean: Mean, steps: Array) -> Mean:
    """Empties `recent` if a block ends here. Where a run paused therefore changes no bit."""
    due = steps % BLOCK == 0
    earlier = add_to_average(mean.earlier, mean.recent, 1.0)
    emptied = Mean(jax.tree.map(jnp.zeros_like, mean.recent), earlier, mean.since)
    return jax.tree.map(lambda new, old: jnp.where(due, new, old), emptied, mean)


def read(mean: Mean, params: PyTree, steps: Array) -> PyTree:
    """The mean of the points where gradients were taken; before any, `params`."""
    steps = steps - mean.since

    def read_leaf(x: Array, recent: Array, total: Array | None = None) -> Array:
        if not is_inexact(x):
            return x
        count = jnp.maximum(steps, 1).astype(recent.dtype)
        if total is None:
            found = mean_from_lag(recent, x, count)
        else:
            found = (total + (recent - widen(x))) / count
        return jnp.where(steps > 0, found.astype(x.dtype), x)

    return jax.tree.map(
        read_leaf, params, mean.recent, *([mean.earlier.total] if mean.earlier else [])
    )
