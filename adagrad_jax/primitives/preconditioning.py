"""Joining a direction and a metric."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from adagrad_jax._checks import is_concrete
from adagrad_jax._numerics import divide, real_like
from adagrad_jax._trees import (
    PyTree,
    by_path,
    describe,
    entry_of_each_leaf,
    nodes_at_leaves,
    structure_of,
)
from adagrad_jax.sets.base import fits
from adagrad_jax.stepping.apply import Context, Proposal, Rule, step
from adagrad_jax.stepping.leafwise import in_each_precision


class PreconditionedState(NamedTuple):
    """The states of a direction and of a metric."""

    direction: optax.OptState
    metric: optax.OptState


@jax.jit
def _scale_leaf(m: Array, b: Array | None, factor: Array) -> Array:
    scaled = m if b is None else divide(m, real_like(b, m))
    return factor.astype(m.dtype) * scaled


def scale(direction: PyTree, metric: PyTree, factor: Any) -> PyTree:
    """`factor * direction / metric`, and zero where the metric is zero."""
    cast = in_each_precision(factor)
    return structure_of(direction).unflatten(
        None if m is None or (b is None and metric is not None) else _scale_leaf(m, b, *cast(m))
        for m, b in zip(*nodes_at_leaves(direction, direction, metric), strict=True)
    )


def _as_metric(metric: Any) -> optax.GradientTransformationExtraArgs:
    """A transformation as it is, or one that outputs fixed weights."""
    if isinstance(metric, optax.GradientTransformation):
        return optax.with_extra_args_support(metric)
    entries = by_path(metric)
    if is_concrete(metric) and not all(np.all(np.isfinite(b) & (b > 0)) for b in entries.values()):
        raise ValueError("A fixed `metric` must be finite and positive throughout.")

    def weights(path: Any, grad: Any, b: Any) -> Array | None:
        if grad is None:
            return None
        if b is not None and not fits(jnp.shape(b), jnp.shape(grad)):
            raise ValueError(
                f"`metric` has shape {jnp.shape(b)}, which does not broadcast to the gradient of "
                f"{describe(path)}, of shape {jnp.shape(grad)}."
            )
        return jnp.asarray(1.0 if b is None else b)

    def update(
        updates: PyTree, state: optax.EmptyState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, optax.EmptyState]:
        leaves = zip(
            by_path(updates).items(), entry_of_each_leaf(entries, updates, "metric"), strict=True
        )
        structure = structure_of(updates)
        return structure.unflatten(weights(path, g, b) for (path, g), b in leaves), state

    return optax.GradientTransformationExtraArgs(lambda params: optax.EmptyState(), update)


def preconditioned(
    learning_rate: optax.ScalarOrSchedule,
    direction: optax.GradientTransformation | None = None,
    metric: optax.GradientTransformation | PyTree = None,
    *,
    constraint: PyTree = None,
    penalty: PyTree = None,
    weight_decay: optax.ScalarOrSchedule | None = None,
    weight_decay_mask: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """The step that joins a direction m, a diagonal metric B and a step size a.

        x+ = argmin over z in Q of  <m, z> + penalty(z) + sum(B * (z - x)^2) / (2 a)

    With no penalty that is `x - a m / B`, projected on Q in the norm of B. Put it last in an
    `optax.chain`: rescaling its output would undo the projection.

    Args:
        learning_rate: The step size a, or a schedule.
        direction: Maps gradients to m. None takes the gradient itself.
        metric: Maps gradients to B. An array or a tree prefix of arrays is a fixed
            preconditioner, and None the Euclidean metric. Where B is 0, `m / B` counts as 0.
        constraint: A set from `adagrad_jax.sets`, which constrains the tree as one vector, or a
            tree prefix of sets.
        penalty: A penalty from `adagrad_jax.penalties`, or a tree prefix of penalties.
        weight_decay: Decoupled decay: x is first multiplied by `1 - a * weight_decay`.
        weight_decay_mask: Which leaves decay: a tree prefix of booleans, or a function from the
            parameters to one.

    Examples:
        >>> from adagrad_jax.primitives import first_moment, root, sum_of_squares
        >>> adagrad_with_momentum = aj.preconditioned(
        ...     0.5, first_moment(0.5), optax.chain(sum_of_squares(), root(1e-10))
        ... )
        >>> state = adagrad_with_momentum.init(jnp.zeros(1))
        >>> adagrad_with_momentum.update(jnp.array([8.0]), state)[0]
        Array([-0.25], dtype=float32)
    """
    towards = None if direction is None else optax.with_extra_args_support(direction)
    weigh = None if metric is None else _as_metric(metric)

    def init(params: PyTree) -> PreconditionedState:
        return PreconditionedState(*(tx and tx.init(params) for tx in (towards, weigh)))

    def propose(
        grads: PyTree, state: PreconditionedState, now: Context
    ) -> tuple[Proposal, PreconditionedState]:
        m, b, (m_state, b_state) = grads, None, state
        if towards is not None and not now.settling:
            m, m_state = towards.update(grads, m_state, now.params, **now.extra_args)
        if weigh is not None:
            # With no momentum an idle row stands still, so decaying its metric for the steps it
            # missed gives the dense run. With momentum, both statistics pause together.
            lazy = {"idle_rows": now.rows} if towards is None and now.rows is not None else {}
            b, advanced = weigh.update(grads, b_state, now.params, **now.extra_args, **lazy)
            b_state = b_state if now.settling and not lazy else advanced
        return Proposal(scale(m, b, -now.learning_rate), b), PreconditionedState(m_state, b_state)

    return step(
        Rule(init, propose),
        learning_rate,
        constraint=constraint,
        penalty=penalty,
        weight_decay=weight_decay,
        weight_decay_mask=weight_decay_mask,
    )


def scale_by_metric(
    metric: optax.GradientTransformation | PyTree,
) -> optax.GradientTransformationExtraArgs:
    """Diagonal scaling for a flat `optax.chain`: outputs `g / B`, with B from `metric`.

    Nothing later in the chain knows B, so under a constraint use `preconditioned` instead.
    """
    weigh = _as_metric(metric)

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, optax.OptState]:
        b, state = weigh.update(updates, state, params, **extra_args)
        return scale(updates, b, 1.0), state

    return optax.GradientTransformationExtraArgs(weigh.init, update)


def project(constraint: PyTree, metric: PyTree = None) -> optax.GradientTransformationExtraArgs:
    """Ends an `optax.chain` by changing its updates so that they land in a set.

    The projection is Euclidean, or in a fixed `metric`. That is right after SGD, and for a box
    after any diagonal method. Otherwise an adaptive method needs its own `constraint=`.

    Examples:
        >>> tx = optax.chain(optax.sgd(1.0), aj.primitives.project(aj.sets.NonNegative()))
        >>> x = jnp.array([0.5])
        >>> tx.update(jnp.array([2.0]), tx.init(x), x)[0]
        Array([-0.5], dtype=float32)
    """
    weigh = None if metric is None else _as_metric(metric)

    def propose(updates: PyTree, state: None, now: Context) -> tuple[Proposal, None]:
        return Proposal(updates, weigh and weigh.update(updates, optax.EmptyState())[0]), state

    return step(Rule(lambda params: None, propose), 1.0, constraint=constraint)
