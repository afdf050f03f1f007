"""What the named methods add to a composition: reuse of compiled code."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias

import jax
import optax

from adagrad_jax._checks import is_concrete
from adagrad_jax._recipe import Recipe, reusing
from adagrad_jax._trees import PyTree
from adagrad_jax.stepping.apply import StepState
from adagrad_jax.stepping.leafwise import current

P = ParamSpec("P")
Optimizer: TypeAlias = optax.GradientTransformationExtraArgs


def method(compose: Callable[P, Optimizer]) -> Callable[P, Optimizer]:
    """Decorates a function that composes an optimizer.

    Outside `jax.jit`, the optimizer's update is one compiled call, not one for each primitive and
    leaf. That call takes the hyperparameters as arguments, so rebuilding the optimizer at every
    step, as `optax.inject_hyperparams` does, compiles nothing.
    """
    signature = inspect.signature(compose)

    @functools.wraps(compose)
    def fused(*args: P.args, **kwargs: P.kwargs) -> Optimizer:
        optimizer = compose(*args, **kwargs)
        arguments = signature.bind(*args, **kwargs).arguments

        def update(
            updates: PyTree, state: StepState, params: PyTree = None, **extra_args: Any
        ) -> tuple[PyTree, StepState]:
            if not extra_args and is_concrete(updates, state, params):
                now = dict(arguments)
                for name in now.keys() & {"learning_rate", "weight_decay"}:
                    now[name] = current(now[name], state.count)
                return _update(Recipe.of(compose, **now), updates, state, params)
            return optimizer.update(updates, state, params, **extra_args)

        return Optimizer(optimizer.init, update)

    return reusing(fused)


@jax.jit
def _update(recipe: Recipe, *args: Any) -> tuple[PyTree, StepState]:
    return recipe.build().update(*args)
