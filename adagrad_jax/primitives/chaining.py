"""Chains that stay one compiled call."""

from typing import Any

import optax

from adagrad_jax._reuse import bind
from adagrad_jax._trees import PyTree
from adagrad_jax.stepping.transformation import Transformation, as_argument, transformation


def chain(*transformations: optax.GradientTransformation | None) -> Transformation:
    """`optax.chain`, with the same state, whose parts stay visible to the compilation cache.

    A method composed with it from this library's primitives runs outside `jax.jit` as one compiled
    call, and compiles nothing when it is built again with other numbers.

    Args:
        *transformations: The parts, in order. `None` passes its input on.
    """
    parts = [None if tx is None else as_argument(tx) for tx in transformations]
    return transformation(bind(_init, parts), bind(_update, parts))


def _init(parts: list[Transformation | None], params: PyTree) -> tuple[optax.OptState, ...]:
    return tuple(optax.EmptyState() if tx is None else tx.init(params) for tx in parts)


def _update(
    parts: list[Transformation | None],
    updates: PyTree,
    state: tuple[optax.OptState, ...],
    params: PyTree = None,
    **extra_args: Any,
) -> tuple[PyTree, tuple[optax.OptState, ...]]:
    states = []
    for tx, own in zip(parts, state, strict=True):
        if tx is not None:
            updates, own = tx.update(updates, own, params, **extra_args)
        states.append(own)
    return updates, tuple(states)
