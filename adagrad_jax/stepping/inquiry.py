"""Finding out what the steps inside an optimizer are, however they are wrapped."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from adagrad_jax._numerics import is_inexact, scalar_dtype
from adagrad_jax._trees import Path, PyTree, by_path
from adagrad_jax.geometry import Regulariser
from adagrad_jax.stepping.channel import ask
from adagrad_jax.stepping.rule import Step, StepState
from adagrad_jax.stepping.transformation import as_argument

T = TypeVar("T")


class Report(NamedTuple):
    """A step's answer to an `Inquiry`: what it is, and the state and parameters that it sees."""

    step: Step
    state: StepState
    params: PyTree


def idle_update(
    optimizer: optax.GradientTransformation, state: PyTree, params: PyTree, **extra_args: Any
) -> PyTree:
    """The state after an update on zero gradients, whose purpose is to carry messages."""

    def flat_loss(x: PyTree) -> Array:
        return sum(
            (0 * jnp.sum(v.real) for v in jax.tree.leaves(x) if is_inexact(v)), jnp.zeros(())
        )

    zeros = jax.tree.map(jnp.zeros_like, params)
    line_search = {
        "value": np.zeros((), scalar_dtype(params)),
        "grad": zeros,
        "value_fn": flat_loss,
    }
    return as_argument(optimizer).update(zeros, state, params, **line_search | extra_args)[1]


def steps_of(
    optimizer: optax.GradientTransformation, state: PyTree, params: PyTree, **extra_args: Any
) -> list[Report]:
    """A report from each `StepState` in `state`, in order. Under a trace it costs no work."""
    return ask(lambda s: idle_update(optimizer, s, params, **extra_args), state, StepState)


def inquire(
    read: Callable[[Report], T],
    optimizer: optax.GradientTransformation,
    state: PyTree,
    params: PyTree,
    **extra_args: Any,
) -> list[T]:
    """A fact, holding no array, from each step's report. It computes nothing, traced or not."""
    facts: list[T] = []
    jax.eval_shape(
        lambda *a: facts.extend(map(read, steps_of(optimizer, *a, **extra_args))), state, params
    )
    return facts


def problem_of(
    optimizer: optax.GradientTransformation, state: PyTree, params: PyTree, **extra_args: Any
) -> Regulariser:
    """The sets and penalties that an optimizer solves for."""
    whole = _shapes(params)
    reports = [r for r in steps_of(optimizer, state, params, **extra_args) if r.step.regulariser]
    for report in reports:
        if not _shapes(report.params).items() <= whole.items():
            raise ValueError(
                "A wrapper such as `optax.flatten` reshapes the parameters before they reach the "
                "step that has a set or a penalty, so the objective is unknown. Leave the wrapper "
                "out: one set already constrains a whole tree as one vector."
            )
    return Regulariser.join((r.step.regulariser, _shapes(r.params)) for r in reports)


def _shapes(tree: PyTree) -> dict[Path, tuple[int, ...]]:
    return {path: jnp.shape(leaf) for path, leaf in by_path(tree).items() if leaf is not None}


def if_answered(inquiry: Callable[[], T]) -> T | None:
    """The result of an inquiry made in an `init`, or None if the optimizer's `update` fails.

    It may need keywords that `init` is not given. A real fault shows again in the first update.
    """
    try:
        return inquiry()
    except (TypeError, ValueError):
        return None
