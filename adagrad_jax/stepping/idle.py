"""A step on some rows only: it brings them up to date, and then takes the dense step."""

from typing import Any

import jax
import jax.numpy as jnp

from adagrad_jax._trees import (
    PyTree,
    by_path,
    map_nodes,
    nodes_at_leaves,
    nodes_of_type,
    replace_nodes,
    structure_of,
)
from adagrad_jax.stepping.apply import prepare, round_into_updates, step_from
from adagrad_jax.stepping.backlog import Backlog
from adagrad_jax.stepping.channel import CatchUp, Rehearsal, TouchedRows
from adagrad_jax.stepping.missed import forces_on
from adagrad_jax.stepping.rule import Step, StepState
from adagrad_jax.stepping.timing import Forgetful


def step_on_rows(
    step: Step,
    updates: PyTree,
    state: StepState,
    params: PyTree,
    touched: TouchedRows,
    extra_args: dict[str, Any],
) -> tuple[PyTree, StepState, TouchedRows]:
    """The updates of the given rows, their state, and the reply."""
    grads, point = prepare(step, updates, state, params)
    backlog = Backlog(step, state, grads, point, params, touched, extra_args)
    now, moved = backlog.step.at(state.count, params), backlog.point()
    updates, state = step_from(
        now,
        updates,
        grads,
        point if moved is None else moved,
        state._replace(inner=backlog.inner),
        params,
        extra_args,
        point_moved=moved is not None,
    )
    return updates, state, backlog.reply(after=now)


def catch_up(
    step: Step, state: StepState, params: PyTree, message: CatchUp, extra_args: dict[str, Any]
) -> tuple[StepState, CatchUp]:
    """The state with every row up to date, and the reply, which holds the parameters."""
    grads, point = prepare(step, params, state, params)
    backlog = Backlog(step, state, grads, point, params, message.behind, extra_args)
    leaves, master = dict(zip(message.behind.paths, message.leaves, strict=True)), state.master
    if (goal := backlog.point()) is not None:
        updates, master = round_into_updates(step, params, params, master, None, goal)
        pairs = zip(by_path(params).items(), *nodes_at_leaves(params, updates), strict=True)
        leaves.update({path: x + update for (path, x), update in pairs if path in leaves})
    reply = CatchUp(backlog.reply(after=None), list(leaves.values()))
    return StepState(state.count, backlog.inner, master), reply


def rehearse(
    step: Step,
    updates: PyTree,
    state: StepState,
    params: PyTree,
    message: Rehearsal,
    extra_args: dict[str, Any],
) -> tuple[PyTree, StepState]:
    """The rule's part of a step. What a `Backlog` makes good is left out, or stands as a token."""
    grads, point = prepare(step, updates, state, params)
    move, inner, rule = grads, state.inner, step.rule
    if rule.idle_rows != "move" and rule.locate is None:
        fading = () if rule.idle_rows == "pause" else Forgetful
        blank = map_nodes(lambda node: jax.tree.map(jnp.zeros_like, node), inner, fading)
        now = step.context(state.count, point, params, extra_args)
        (move, *_), inner = rule.propose(grads, blank, now)
        inner = replace_nodes(inner, fading, nodes_of_type(state.inner, fading))
    tokens = dict(zip(message.paths, message.tokens, strict=True))
    forces = forces_on(step, grads if params is None else params)
    leaves = zip(by_path(grads), forces, *nodes_at_leaves(grads, updates, move), strict=True)
    moves = []
    for path, acting, given, m in leaves:
        m = given if m is None else m.astype(given.dtype)
        moves.append(m + tokens[path] if path in tokens and any(acting) else m)
    return structure_of(grads).unflatten(moves), state._replace(inner=inner)
