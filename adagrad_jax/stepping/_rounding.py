"""Turns the point that a step should reach into an update that `optax.apply_updates` lands on it.

Adding an update to a parameter rounds twice: the update to its own dtype, and the sum to the
parameter's. Both are reproduced here, so that no bound is crossed.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from adagrad_jax._numerics import nudge_inside, real_like, round_inside, round_to, widen


@functools.partial(jax.jit, static_argnames="dtype")
def update_to_reach(
    target: Array, param: Array, lower: Any, upper: Any, dtype: jnp.dtype
) -> tuple[Array, Array]:
    """The update of `dtype` from `param` to `target` within bounds, and that bounded target."""
    lower, upper = (None if b is None else real_like(b, target) for b in (lower, upper))
    bounded = lower is not None or upper is not None
    start = widen(param)
    if bounded:
        target = jnp.clip(target, lower, upper)
    update = round_to(round_inside(target, lower, upper, param.dtype) - start, dtype)
    if bounded:
        # The update is off by at most half a unit in its last place, so one unit puts it right.
        coarser = min(dtype, update.dtype, key=lambda d: d.itemsize)
        update = nudge_inside(update, round_to(start + update, param.dtype), lower, upper, coarser)
    return update.astype(dtype), target
