"""Accelerated AdaGrad on a vector, which the untuned exact method turns to at kinks."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from adagrad_jax._numerics import divide
from adagrad_jax.optimizers.accelerated import next_weight
from adagrad_jax.solve._quasi_newton import Prox, shape_of

_REACH = 16  # the step size, over the distance travelled


class RoughState(NamedTuple):
    """The state of `accelerated_adagrad`, and what sets its step size.

    Attributes:
        squares: The weighted sum of squared gradients.
        z: The fast-moving point.
        c: Nesterov's weight; 1 before the first step.
        radius: The step size.
        anchor: The best point when this stage began.
    """

    squares: Array
    z: Array
    c: Array
    radius: Array
    anchor: Array


def start(x: Array, radius: Array) -> RoughState:
    """The state from which to leave `x`."""
    return RoughState(jnp.zeros_like(x), x, jnp.ones((), x.dtype), radius, x)


def restart(state: RoughState, x: Array) -> RoughState:
    """The same, within a stage."""
    return start(x, state.radius)._replace(anchor=state.anchor)


def reach(state: RoughState, best: Array, squares: Array) -> Array:
    """The step size that suits this stage's movement, weighted by the measured curvature."""
    weights = jnp.sqrt(shape_of(squares))
    return _REACH * jnp.sqrt(jnp.sum(weights * (best - state.anchor) ** 2) / jnp.sum(weights))


def next_stage(state: RoughState, best: Array, squares: Array) -> RoughState:
    """The state for a new stage."""
    return start(best, jnp.maximum(reach(state, best, squares), state.radius / 2))


def step(state: RoughState, x: Array, grad: Array, prox: Prox | None) -> tuple[Array, RoughState]:
    """The next point. With a regulariser, the step of z is its proximal step."""
    squares = state.squares + (state.c * grad) ** 2
    metric = jnp.sqrt(squares) / (state.radius * state.c)
    z = state.z - divide(grad, metric)
    z = z if prox is None else prox(z, metric)
    to_y, c = (z - state.z) / state.c, next_weight(state.c)
    return x + to_y + (z - x - to_y) / c, state._replace(squares=squares, z=z, c=c)
