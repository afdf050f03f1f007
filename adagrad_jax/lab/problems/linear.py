"""Losses of the linear model."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from adagrad_jax._precision import enable_x64
from adagrad_jax._trees import PyTree
from adagrad_jax.lab import optima
from adagrad_jax.lab.models import Linear
from adagrad_jax.lab.problems.base import Problem

_TERMS: dict[str, Callable[[Array, Array], Array]] = {
    "squared": lambda z, y: jnp.square(z - y) / 2,
    "absolute": lambda z, y: jnp.abs(z - y),
    "logistic": lambda z, y: jax.nn.softplus(-y * z),
    "hinge": lambda z, y: jax.nn.relu(1 - y * z),
}


def predict(params: PyTree, features: Any) -> Any:
    """The linear model's output for each row."""
    return Linear().apply({"params": params}, features)


def zero_weights(size: int) -> PyTree:
    """The linear model's starting parameters."""
    return {"weights": jnp.zeros(size)}


@dataclasses.dataclass(frozen=True)
class Loss:
    """A mean or sum over a batch of `(features, targets)` or `(features, offsets, targets)`."""

    name: str
    summed: bool = False

    def __call__(self, params: PyTree, batch: tuple[Any, ...]) -> Array:
        """The loss of a batch."""
        features, *offsets, targets = batch
        terms = _TERMS[self.name](sum(offsets, predict(params, features)), targets)
        return jnp.sum(terms) if self.summed else jnp.mean(terms)


def with_optimum(problem: Problem, is_smooth: bool) -> Problem:
    """A linear model's problem with a general way to compute its optimum, if there is one."""
    loss, x0, data, optimum = problem.loss, problem.x0, problem.data, None

    def unconstrained() -> float:
        l1, l2 = (0, 0) if problem.penalty is None else (problem.penalty.l1, problem.penalty.l2)
        both = jax.jit(jax.value_and_grad(lambda x, data: loss({"weights": x}, data)))
        with enable_x64():
            return optima.smooth(lambda x: both(x, data), len(x0["weights"]), l1, l2)

    if problem.constraint is None:
        optimum = unconstrained if is_smooth else None
    elif problem.penalty is None and jnp.isfinite(problem.constraint.diameters(x0).linf):
        optimum = functools.partial(optima.certified, loss, x0, data, problem.constraint)
    return dataclasses.replace(problem, optimum=optimum and functools.cache(optimum))
