"""The step that every method ends in.

A method's `Rule` proposes a move and names its metric. This module adds weight decay, applies the
penalty and the projection in that metric, and rounds the result into updates.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adagrad_jax._checks import check_rate
from adagrad_jax._numerics import (
    cast,
    is_inexact,
    is_narrow,
    real_like,
    round_to,
    widen,
    working_dtype,
)
from adagrad_jax._trees import (
    PyTree,
    by_path,
    describe,
    nodes_at_leaves,
    select,
    structure_of,
)
from adagrad_jax.sets import Product
from adagrad_jax.stepping._regulariser import Regulariser
from adagrad_jax.stepping._rounding import update_to_reach
from adagrad_jax.stepping.channel import StepReport, TouchedRows
from adagrad_jax.stepping.leafwise import (
    check_shapes,
    current,
    gradient_leaves,
    increment,
    new_count,
)


class StepState(NamedTuple):
    """The state of every optimizer in this library.

    Attributes:
        count: The steps taken, if the method or a schedule needs them.
        inner: The method's own statistics.
        master: For half-precision leaves, the float32 value that the stored one rounds.
    """

    count: Array | None  # type: ignore[assignment]
    inner: Any
    master: PyTree


@dataclasses.dataclass(frozen=True)
class Context:
    """What a rule may know about this step. Trees hold None where there is no gradient."""

    learning_rate: Any
    count: Array | None
    point: PyTree
    """The parameters in at least float32; None unless the step needs them."""
    params: PyTree
    constraint: Product
    rows: PyTree
    """Under `sparse.lazy`, the `Rows` given for each leaf."""
    settling: bool
    extra_args: dict[str, Any]


class Proposal(NamedTuple):
    """The move that a rule would make with no set and no penalty."""

    move: PyTree
    metric: PyTree = None
    penalty_weight: Any = None
    """How many steps' worth of penalty to apply, if not those elapsed."""


class Rule(NamedTuple):
    """A method: how it starts, and what it proposes at each step."""

    init: Callable[[PyTree], Any]
    propose: Callable[[PyTree, Any, Context], tuple[Proposal, Any]]
    needs_point: bool = False
    needs_count: bool = False
    row_by_row: bool = True
    """Whether leaving out the rows with no gradient is meaningful."""


def step(
    rule: Rule,
    learning_rate: optax.ScalarOrSchedule,
    *,
    constraint: PyTree = None,
    penalty: PyTree = None,
    weight_decay: optax.ScalarOrSchedule | None = None,
    weight_decay_mask: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Makes an optimizer of a rule. `preconditioned` describes the arguments."""
    check_rate("learning_rate", learning_rate)
    if weight_decay is not None:
        check_rate("weight_decay", weight_decay)
    if isinstance(weight_decay, int | float) and weight_decay == 0:
        weight_decay = None
    regulariser = Regulariser(constraint, penalty)
    reasons = {
        "`constraint`": regulariser.sets.sets,
        "`penalty`": regulariser.penalties,
        "`weight_decay`": weight_decay is not None,
        "this method": rule.needs_point,
    }
    needs_params = next((reason for reason, holds in reasons.items() if holds), None)

    def init(params: PyTree) -> StepState:
        regulariser.check(params)
        count = (
            jnp.zeros((), jnp.int32) if rule.needs_count else new_count(learning_rate, weight_decay)
        )
        narrow = any(map(is_narrow, jax.tree.leaves(params)))
        if not narrow:
            return StepState(count, rule.init(params), None)
        master = _masters(params)
        wide = jax.tree.map(lambda p, x: p if x is None else x, params, master)
        return StepState(count, rule.init(wide), master)

    def update(
        updates: PyTree,
        state: StepState,
        params: PyTree = None,
        *,
        touched_rows: TouchedRows | None = None,
        step_reports: list[StepReport] | None = None,
        **extra_args: Any,
    ) -> tuple[PyTree, StepState]:
        reason = needs_params or (None if state.master is None else "half precision")
        if reason and params is None:
            raise ValueError(f"{reason} needs the parameters: call `update(grads, state, params)`.")
        if step_reports is not None:
            paths = tuple(by_path(updates))
            step_reports.append(StepReport(paths, regulariser.sets, regulariser.penalties))
        grads, point = _prepare(updates, params, state.master, with_point=bool(reason))
        rows = _rows_of(grads, touched_rows, rule)
        settling = touched_rows is not None and touched_rows.settling
        count = state.count
        if settling:  # the last step's hyperparameters still hold, and no gradient is new
            count = None if count is None else jnp.maximum(count - 1, 0)
            grads = jax.tree.map(jnp.zeros_like, grads)

        rate = current(learning_rate, count)
        context = Context(rate, count, point, params, regulariser.sets, rows, settling, extra_args)
        proposal, inner = rule.propose(grads, state.inner, context)
        move = proposal.move
        if weight_decay is not None:
            mask = True if weight_decay_mask is None else weight_decay_mask
            flags = select(mask, params, "weight_decay_mask")
            move = _decay(move, point, rate * current(weight_decay, count), flags, rows)
        targets = regulariser.apply(point, params, proposal._replace(move=move), rate, rows)
        updates, master = _finish(updates, params, state.master, point, move, targets)
        return updates, StepState(increment(state.count), inner, master)

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit
def _masters(params: PyTree) -> PyTree:
    return jax.tree.map(lambda p: widen(p) if is_narrow(p) else None, params)


def _prepare(
    updates: PyTree, params: PyTree, master: PyTree, with_point: bool
) -> tuple[PyTree, PyTree]:
    """Checks the gradients; returns them and the point in the working dtypes."""
    like = updates if params is None else params
    grads = gradient_leaves(updates, like)
    check_shapes(grads, like)
    points = []
    for i, (leaf, own) in enumerate(zip(*nodes_at_leaves(like, like, master), strict=True)):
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


def _rows_of(grads: PyTree, touched: TouchedRows | None, rule: Rule) -> PyTree:
    """Under `sparse.lazy`, the tree of the `Rows` given for each leaf."""
    if touched is None:
        return None
    paths = by_path(grads)
    rows = [touched.rows.get(path) for path in paths]
    for path, given in zip(paths, rows, strict=True):
        if not rule.row_by_row and given is not None and given.ids is not None:
            raise ValueError(
                f"This method moves or couples rows that have no gradient, so it cannot update "
                f"{describe(path)} lazily. Use a dense gradient, or another method for that leaf."
            )
    return structure_of(grads).unflatten(rows)


@jax.jit
def _decay_leaf(move: Array, x: Array, rate: Array, flag: Any, elapsed: Array | None) -> Array:
    shrink = jnp.where(flag, real_like(rate, x), 0)
    if elapsed is not None:
        k = elapsed.astype(shrink.dtype)
        gentle = -jnp.expm1(k * jnp.log1p(-jnp.minimum(shrink, 0.5)))
        shrink = jnp.where(shrink < 0.5, gentle, 1 - (1 - shrink) ** k)
    return move - shrink.astype(x.dtype) * x


def _decay(move: PyTree, point: PyTree, rate: Array, flags: list[Any], rows: PyTree) -> PyTree:
    """Adds decoupled weight decay, compounded over the elapsed steps, to a move."""
    leaves = zip(flags, *nodes_at_leaves(move, move, point, rows), strict=True)
    return structure_of(move).unflatten(
        None if m is None else _decay_leaf(m, x, rate, flag, lazy and lazy.elapsed())
        for flag, m, x, lazy in leaves
    )


def _finish(
    grads: PyTree, params: PyTree, master: PyTree, point: PyTree, move: PyTree, targets: Any
) -> tuple[PyTree, PyTree]:
    """The updates, in the dtypes of the gradients, and the new master copies."""
    leaves = nodes_at_leaves(move, grads, params, master, point, move)
    targets = targets or [None] * len(leaves[0])
    updates, masters = [], []
    for target, g, param, own, x, m in zip(targets, *leaves, strict=True):
        if m is None:
            update = _no_update(g, param)
        else:
            same_kind = is_inexact(g) and jnp.iscomplexobj(g) == jnp.iscomplexobj(m)
            dtype = jnp.result_type(g) if same_kind else m.dtype
            if target is None and own is None:
                update = cast(m, dtype)
            else:
                goal, lower, upper = (x + m, None, None) if target is None else target
                update, goal = update_to_reach(goal, param, lower, upper, dtype)
                own = None if own is None else goal
        updates.append(update)
        masters.append(own)
    structure = structure_of(move)
    return structure.unflatten(updates), None if master is None else structure.unflatten(masters)


def _no_update(grad: Any, param: Any) -> Array | None:
    """Zeros that `optax.apply_updates` can add to a leaf with no gradient."""
    if param is not None:
        return jnp.zeros_like(param)
    # Booleans add to integers of any width without changing their dtype.
    return None if grad is None else jnp.zeros(grad.shape, bool)
