"""Accelerated projected gradient that measures its own metric and step, for smooth losses.

It takes one gradient a step and no line search. The metric is AdaGrad's, built from changes in the
gradient, which unlike the gradient itself carry no trace of the active constraints.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adagrad_jax._numerics import divide, scalar_dtype
from adagrad_jax._trees import PyTree
from adagrad_jax._vectors import dot, largest
from adagrad_jax.optimizers.accelerated import next_weight
from adagrad_jax.sets import Product

_RELAXATION = 0.7  # the curvature estimate may fall by this factor a step
_FLOOR = 1e-8  # of the metric's square, relative to its largest entry
_CALIBRATION_STEPS = 4
_KINK = 300  # curvature this many times that first measured means the loss is not smooth here


class SmoothState(NamedTuple):
    """The last query and its gradient, the last projected step, and what has been measured."""

    count: Array  # type: ignore[assignment]
    x: PyTree
    grads: PyTree
    y: PyTree
    c: Array
    squares: PyTree
    curvature: Array
    """The inverse step; before the first step, the inverse length of a probing one."""
    first_curvature: Array
    measurements: Array


def inner(a: PyTree, b: PyTree) -> Array:
    """The inner product of two trees."""
    return dot(jax.tree.leaves(a), jax.tree.leaves(b))


def max_abs(tree: PyTree) -> Array:
    """The L-infinity norm of a tree."""
    return jnp.maximum(largest(map(jnp.abs, jax.tree.leaves(tree))), 0)


def metric_of(squares: PyTree) -> PyTree:
    """The metric, with a largest entry of 1."""
    top = max_abs(squares)
    return jax.tree.map(
        lambda v: jnp.sqrt(jnp.where(top > 0, jnp.maximum(v / top, _FLOOR), 1)), squares
    )


def start(x: PyTree, squares: PyTree, probe: Array) -> SmoothState:
    """The state from which the first step moves a coordinate by at most `probe`."""
    zero, count = jnp.zeros((), scalar_dtype(x)), jnp.zeros((), jnp.int32)
    grads = optax.tree.zeros_like(x)
    return SmoothState(count, x, grads, x, zero + 1, squares, zero + 1 / probe, zero, count)


def step(x: PyTree, grads: PyTree, state: SmoothState, sets: Product) -> tuple[PyTree, SmoothState]:
    """The next query."""
    started = state.count > 0
    dx = optax.tree.sub(x, state.x)
    dg = jax.tree.map(lambda new, old: jnp.where(started, new - old, 0), grads, state.grads)
    size = max_abs(dg)
    unit = jax.tree.map(lambda d: divide(d, size.astype(d.dtype)), dg)
    squares = optax.tree.add_scale(
        state.squares,
        divide(jnp.ones_like(size), inner(unit, unit)),
        jax.tree.map(jnp.square, unit),
    )
    metric = metric_of(squares)
    direction = optax.tree.div(grads, metric)

    # The larger of the two secant estimates: it notices a stiff direction before that grows.
    bend = inner(unit, dx)
    measured = jnp.where(
        bend > 0, size * divide(inner(unit, optax.tree.div(unit, metric)), bend), 0
    )
    relaxed = (
        jnp.where(state.measurements > 0, _RELAXATION, jnp.where(measured > 0, 0, 0.1))
        * state.curvature
    )
    curvature = jnp.where(
        started, jnp.maximum(measured, relaxed), state.curvature * max_abs(direction)
    )
    curvature = jnp.maximum(
        curvature, jnp.finfo(curvature.dtype).eps ** 2 * max_abs(direction) / (1 + max_abs(x))
    )

    rate = divide(jnp.ones_like(curvature), curvature)
    y = sets.project(optax.tree.add_scale(x, -rate, direction), metric)
    progress = optax.tree.sub(y, state.y)
    uphill = inner(optax.tree.mul(metric, optax.tree.sub(x, y)), progress) > 0
    c = jnp.where(uphill, 1, state.c)
    query = sets.project(optax.tree.add_scale(y, (c - 1) / next_weight(c), progress), metric)
    first = jnp.where(
        state.measurements < _CALIBRATION_STEPS,
        jnp.maximum(state.first_curvature, measured),
        state.first_curvature,
    )
    return query, SmoothState(
        state.count + 1,
        x,
        grads,
        y,
        next_weight(c),
        squares,
        curvature,
        first,
        state.measurements + (measured > 0),
    )


def is_stuck(query: PyTree, state: SmoothState) -> Array:
    """Whether the steps have collapsed, as they do at a kink or at the limit of precision."""
    moved = max_abs(optax.tree.sub(query, state.x))
    collapsed = (state.curvature > _KINK * state.first_curvature) | (moved == 0)
    return (
        collapsed
        & (state.count > 2 * _CALIBRATION_STEPS)
        & ((state.measurements > 0) | (moved == 0))
    )
