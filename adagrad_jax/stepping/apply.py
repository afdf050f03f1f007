"""One step: the rule's move, weight decay, the penalties and sets in its metric, and rounding."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from adagrad_jax._numerics import (
    cast,
    is_inexact,
    real_like,
    round_to,
    scalar_dtype,
    widen,
    working_dtype,
)
from adagrad_jax._trees import PyTree, nodes_at_leaves, structure_of
from adagrad_jax.stepping._rounding import update_to_reach
from adagrad_jax.stepping.leafwise import check_shapes, gradient_leaves, increment
from adagrad_jax.stepping.rule import Proposal, Step, StepState


def take_step(
    step: Step, updates: PyTree, state: StepState, params: PyTree, **extra_args: Any
) -> tuple[PyTree, StepState]:
    """The dense step, for hyperparameters that have been evaluated."""
    grads, point = prepare(step, updates, state, params)
    return step_from(step, updates, grads, point, state, params, extra_args)


def prepare(step: Step, updates: PyTree, state: StepState, params: PyTree) -> tuple[PyTree, PyTree]:
    """Checks the gradients; returns them and, if it is needed, the point, in the working dtypes."""
    with_point = params is not None and (step.why_params() is not None or state.master is not None)
    like = updates if params is None else params
    grads = gradient_leaves(updates, like)
    check_shapes(grads, like)
    points = []
    for i, (leaf, own) in enumerate(zip(*nodes_at_leaves(like, like, state.master), strict=True)):
        active = grads[i] is not None and is_inexact(leaf)
        grads[i] = _as_working(grads[i], leaf) if active else None
        points.append(_exact(leaf, own) if active and with_point else None)
    structure = structure_of(like)
    return structure.unflatten(grads), structure.unflatten(points) if with_point else None


def _as_working(grad: Any, leaf: Any) -> Array:
    if jnp.iscomplexobj(grad) and not jnp.iscomplexobj(leaf):
        raise TypeError("A real parameter has a complex gradient; make the parameter complex.")
    return cast(grad, working_dtype(leaf))


def _exact(param: Any, master: Array | None) -> Array:
    """The master copy, unless something else has changed the parameter since."""
    if master is None:
        return widen(param)
    return jnp.where(round_to(master, param.dtype) == widen(param), master, widen(param))


def step_from(
    step: Step,
    updates: PyTree,
    grads: PyTree,
    point: PyTree,
    state: StepState,
    params: PyTree,
    extra_args: dict[str, Any],
    *,
    point_moved: bool = False,
) -> tuple[PyTree, StepState]:
    """Steps from `point`, which with `point_moved` is no longer where `params` is."""
    now = step.context(state.count, point, params, extra_args)
    proposal, inner = step.rule.propose(grads, state.inner, now)
    if step.weight_decay is not None:
        proposal = proposal._replace(move=_decayed(step, proposal.move, point, params))
    goal = None if point is None else destination(step, proposal, point, params)
    # A plain move is its own update, which is cheaper and more exact than a difference of points.
    move = None if point_moved else proposal.move
    updates, master = round_into_updates(step, updates, params, state.master, move, goal)
    return updates, StepState(increment(state.count), inner, master)


def destination(step: Step, proposal: Proposal, point: PyTree, params: PyTree) -> PyTree:
    """Where a proposal leads, once the penalties and sets are applied in its metric."""
    step.regulariser.check_frozen(point, params)
    size = step.learning_rate if proposal.penalty_step is None else proposal.penalty_step
    size = jnp.asarray(size, scalar_dtype(point))
    return step.regulariser.prox(jax.tree.map(jnp.add, point, proposal.move), proposal.metric, size)


@jax.jit
def _decay_leaf(move: Array, x: Array, rate: Array, decay: Array) -> Array:
    return move - (real_like(rate, x) * real_like(decay, x)).astype(x.dtype) * x


def _decayed(step: Step, move: PyTree, point: PyTree, params: PyTree) -> PyTree:
    leaves = zip(step.decays(params), *nodes_at_leaves(move, move, point), strict=True)
    return structure_of(move).unflatten(
        _decay_leaf(m, x, step.learning_rate, step.weight_decay) if flag and m is not None else m
        for flag, m, x in leaves
    )


def round_into_updates(
    step: Step, grads: PyTree, params: PyTree, master: PyTree, move: PyTree, goal: PyTree
) -> tuple[PyTree, PyTree]:
    """The updates that reach `goal`, in the dtypes of the gradients, and the new master copies."""
    like = grads if params is None else params
    terms, bounds = step.regulariser.terms(like), step.regulariser.bounds(like)
    leaves = zip(
        terms, bounds, *nodes_at_leaves(like, grads, params, master, move, goal), strict=True
    )
    updates, masters = [], []
    for term, (lower, upper), g, param, own, m, target in leaves:
        known = target if m is None else m
        if known is None:
            update = _no_update(g, param)
        else:
            same_kind = is_inexact(g) and jnp.iscomplexobj(g) == jnp.iscomplexobj(known)
            dtype = jnp.result_type(g) if same_kind else known.dtype
            if m is not None and own is None and not any(term):
                update = cast(m, dtype)
            else:
                update, target = update_to_reach(target, param, lower, upper, dtype)
                own = None if own is None else target
        updates.append(update)
        masters.append(own)
    structure = structure_of(like)
    return structure.unflatten(updates), None if master is None else structure.unflatten(masters)


def _no_update(grad: Any, param: Any) -> Array | None:
    """Zeros that `optax.apply_updates` can add to a leaf with no gradient."""
    if param is not None:
        return jnp.zeros_like(param)
    # Booleans add to integers of any width without changing their dtype.
    return None if grad is None else jnp.zeros(grad.shape, bool)
