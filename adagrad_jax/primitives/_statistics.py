"""Finds the moments in the state of any transformation, and carries them into a new basis."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import DictKey, KeyPath

from adagrad_jax._numerics import is_inexact
from adagrad_jax.primitives._blocks import Stacks
from adagrad_jax.primitives._factors import Rotation, carry_over


def stack_of(path: KeyPath, names: Mapping[str, object]) -> str | None:
    """The name of the stack that an array in a state belongs to, if it is one of `names`."""
    return next((k.key for k in path if isinstance(k, DictKey) and k.key in names), None)


def check_movable(name: str, state: optax.OptState, stacks: Stacks) -> None:
    """Raises unless each array has a number for each entry, for each block, or just one."""
    unaffected = {0, 1, *(len(stack) for stack in stacks.values())}
    for path, leaf in jax.tree.leaves_with_path(state):
        own = stack_of(path, stacks)
        if is_inexact(leaf) and jnp.size(leaf) not in unaffected:
            if own is not None and jnp.shape(leaf) == stacks[own].shape:
                continue
            raise ValueError(
                f"`{name}` keeps state{jax.tree_util.keystr(path)}, of shape {jnp.shape(leaf)}, "
                "which cannot follow the basis when it turns. Use a transformation whose state "
                "has one number for each entry, such as `aj.primitives.second_moment`."
            )


def signs(run: Callable[[list[Stacks]], optax.OptState], stacks: Stacks) -> optax.OptState:
    """For each array of a state, whether it changes sign when the gradients do.

    That tells a first moment from a second, whoever wrote the transformation. `run` takes two
    gradients from a new state; they are constants of one entry, which the compiler folds away.
    """

    def after(sign: int) -> optax.OptState:
        return run(
            [
                {name: jnp.full((1, 1, 1), sign * size, x.dtype) for name, x in stacks.items()}
                for size in (1, 2)
            ]
        )

    return jax.tree.map(
        lambda a, b: is_inexact(a) and jnp.any(jnp.real(a * b) < 0), after(1), after(-1)
    )


def carried(
    state: optax.OptState, signed: optax.OptState, turns: dict[str, Rotation], stacks: Stacks
) -> optax.OptState:
    """A state, with its moments in the bases after `turns`."""

    def follow(path: KeyPath, leaf: Array, flag: Array) -> Array:
        name = stack_of(path, turns)
        if name is None or not is_inexact(leaf) or jnp.shape(leaf) != stacks[name].shape:
            return leaf
        return carry_over(leaf, turns[name], flag)

    return jax.tree.map_with_path(follow, state, signed)
