"""Losses of the linear model, and their optima."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

import adagrad_jax as aj
from adagrad_jax._precision import enable_x64
from adagrad_jax._trees import PyTree
from adagrad_jax.lab import optima
from adagrad_jax.lab.models import Linear

_TERMS: dict[str, Callable[[Array, Array], Array]] = {
    "squared": lambda z, y: jnp.square(z - y) / 2,
    "absolute": lambda z, y: jnp.abs(z - y),
    "logistic": lambda z, y: jax.nn.softplus(-y * z),
    "hinge": lambda z, y: jax.nn.relu(1 - y * z),
}
_SMOOTH = ("squared", "logistic")


def predict(params: PyTree, features: Any) -> Any:
    """The linear model's output for each row."""
    return Linear("intercept" in params).apply({"params": params}, features)


def zero_weights(size: int, intercept: bool = False) -> PyTree:
    """The linear model's starting parameters."""
    return {"weights": jnp.zeros(size)} | ({"intercept": jnp.zeros(())} if intercept else {})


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


@dataclasses.dataclass(frozen=True)
class Fit:
    """A linear model's problem, on NumPy or SciPy data. The set and penalty are the weights'."""

    loss: Loss
    data: tuple[Any, ...]
    constraint: aj.sets.ConvexSet | None = None
    penalty: aj.penalties.ElasticNet | None = None
    intercept: bool = False

    @property
    def size(self) -> int:
        """The number of weights."""
        return self.data[0].shape[1]

    def optimum(self) -> Callable[[], optima.Bracket] | None:
        """What computes the optimum, or None if no dual bound is at hand for such a problem."""
        smooth = self.loss.name in _SMOOTH
        if self.constraint is None:
            return (
                functools.cache(lambda: optima.unconstrained(self._objective())) if smooth else None
            )
        bounded = jnp.isfinite(self.constraint.diameters(jnp.zeros(self.size)).linf)
        if bounded and self.penalty is None and (smooth or not self.intercept):
            return functools.cache(functools.partial(self._on_set, self.constraint))
        return None

    def _objective(self) -> optima.Objective:
        a, *offsets, y = self.data
        if scipy.sparse.issparse(a) or self.intercept:
            a = scipy.sparse.csr_array(a)
        if self.intercept:
            a = scipy.sparse.hstack([a, np.ones((len(y), 1))], format="csr")
        is_weight = np.arange(a.shape[1]) < self.size
        strengths = (0.0, 0.0) if self.penalty is None else (self.penalty.l1, self.penalty.l2)
        l1, l2 = (np.asarray(strength, float) * is_weight for strength in strengths)
        weight = 1.0 if self.loss.summed else 1 / len(y)
        return optima.Objective(self.loss.name, a, sum(offsets, 0 * y), y, weight, l1, l2)

    def _on_set(self, the_set: aj.sets.ConvexSet) -> optima.Bracket:
        with enable_x64():
            options: Any = {
                "constraint": {"weights": the_set},
                "data": self.data,
                "progress": False,
            }
            result = aj.minimize(
                self.loss, zero_weights(self.size, self.intercept), steps=0, **options
            )
            start = float(result.history.loss[-1])
            for steps in (250, 750, 3000, 12_000, 34_000):
                result = aj.minimize(self.loss, result, steps=steps, **options)
                value = float(result.history.loss[-1])
                gap = np.inf if result.gap is None else result.gap
                found = optima.Bracket(max(value - gap, 0.0), value)
                if self.loss.name in _SMOOTH:
                    x = np.append(result.params["weights"], result.params.get("intercept", ()))
                    support = lambda direction: float(the_set.support(direction))  # noqa: E731
                    dual = optima.on_a_set(self._objective(), x, self.size, support)
                    found = optima.Bracket(max(found.lower, dual.lower), dual.upper)
                if not found.upper - found.lower > 1e-13 * start:
                    break
        return found
