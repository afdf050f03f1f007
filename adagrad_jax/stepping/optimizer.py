"""Makes an Optax transformation of a rule."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from adagrad_jax._checks import check_rate
from adagrad_jax._numerics import is_narrow, widen
from adagrad_jax._reuse import bind, is_data
from adagrad_jax._trees import PyTree
from adagrad_jax.geometry import Regulariser
from adagrad_jax.stepping import idle
from adagrad_jax.stepping.apply import take_step
from adagrad_jax.stepping.channel import CatchUp, Envelope, Inquiry, Rehearsal, answered
from adagrad_jax.stepping.inquiry import Report
from adagrad_jax.stepping.leafwise import ScalarOrSchedule, new_count
from adagrad_jax.stepping.rule import Mask, MaskOrFunction, Rule, Step, StepState
from adagrad_jax.stepping.transformation import Transformation, Update, call_compiled


def step(
    rule: Rule,
    learning_rate: ScalarOrSchedule,
    *,
    constraint: PyTree = None,
    penalty: PyTree = None,
    weight_decay: ScalarOrSchedule | None = None,
    weight_decay_mask: MaskOrFunction = None,
) -> Transformation:
    """Makes an optimizer of a rule, which proposes a move and a metric B.

        y = (1 - a * weight_decay) * x + move
        x = argmin over z in Q of  a * penalty(z) + |z - y|_B^2 / 2

    The step also supplies schedules, float32 copies of half-precision leaves, and the checks on
    gradients. Put it last in an `optax.chain`: rescaling its output would undo the projection.

    Args:
        rule: The method.
        learning_rate: The step size a, or a schedule.
        constraint: Q: a set from `adagrad_jax.sets`, which constrains the tree as one vector, or a
            tree prefix of sets.
        penalty: A penalty from `adagrad_jax.penalties`, or a tree prefix of penalties.
        weight_decay: Decoupled decay, or a schedule.
        weight_decay_mask: Which leaves decay: a tree prefix of booleans, or a function from the
            parameters to one. By default, all.

    Examples:
        >>> def propose(grads, state, now):
        ...     move = jax.tree.map(lambda g: -now.learning_rate * g, grads)
        ...     return aj.Proposal(move), state
        >>> rule = aj.Rule(init=lambda params: (), propose=propose)
        >>> tx, x = aj.step(rule, 0.5, constraint=aj.sets.NonNegative()), jnp.ones(2)
        >>> tx.update(jnp.array([1.0, 8.0]), tx.init(x), x)[0]
        Array([-0.5, -1. ], dtype=float32)
    """
    check_rate("learning_rate", learning_rate)
    if weight_decay is not None:
        check_rate("weight_decay", weight_decay)
    if isinstance(weight_decay, int | float) and weight_decay == 0:
        weight_decay = None
    mask = True if weight_decay_mask is None or weight_decay is None else weight_decay_mask
    regulariser = Regulariser(constraint, penalty)
    whole = Step(
        rule, regulariser, learning_rate, weight_decay, mask if callable(mask) else Mask.of(mask)
    )
    return Transformation(_StepInit(whole), Update(bind(_update, whole)))


class _StepInit:
    """A step's `init`."""

    def __init__(self, step: Step) -> None:
        self._step, self._narrow = step, False

    def __call__(self, params: PyTree) -> StepState:
        step, leaves = self._step, jax.tree.leaves(params)
        step.regulariser.check(params)
        count = new_count(step.learning_rate, step.weight_decay)
        count = jnp.zeros((), jnp.int32) if step.rule.needs_count else count
        # `optax.tree.map_params` learns the state's layout from a stand-in tree with no leaves, and
        # so no dtypes. It gets the layout of the last real tree, whose state it is about to map.
        narrow = self._narrow = any(map(is_narrow, leaves)) if leaves else self._narrow
        if not narrow:
            return StepState(count, step.rule.init(params), None)
        master = _masters(params)
        wide = jax.tree.map(lambda p, x: p if x is None else x, params, master)
        return StepState(count, step.rule.init(wide), master)


@jax.jit
def _masters(params: PyTree) -> PyTree:
    return jax.tree.map(lambda p: widen(p) if is_narrow(p) else None, params)


def _update(
    step: Step, updates: PyTree, state: StepState | Envelope, params: PyTree = None, **extra: Any
) -> tuple[PyTree, StepState | Envelope]:
    plain = state.state if isinstance(state, Envelope) else state
    reason = step.why_params() or (None if plain.master is None else "half precision")
    if reason and params is None:
        raise ValueError(f"{reason} needs the parameters: call `update(grads, state, params)`.")
    if not isinstance(state, Envelope):
        # With a user's schedules and mask evaluated, the rest is often the library's own code.
        rest = bind(take_step, step.at(state.count, params))
        if is_data(rest):
            return call_compiled(rest, updates, state, params)
        return rest(updates, state, params, **extra)

    message = state.message
    if isinstance(message, Inquiry):
        answered(state, Report(step, plain, updates if params is None else params))
    elif isinstance(message, Rehearsal):
        updates, plain = idle.rehearse(step, updates, plain, params, message, extra)
    elif isinstance(message, CatchUp):
        plain, message = idle.catch_up(step, plain, params, message, extra)
    else:
        updates, plain, message = idle.step_on_rows(step, updates, plain, params, message, extra)
    return updates, dataclasses.replace(state, state=plain, message=message)
