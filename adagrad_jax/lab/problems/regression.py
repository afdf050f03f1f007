"""Regressions on random data."""

import functools
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
import pydantic

from adagrad_jax.lab import optima
from adagrad_jax.lab.problems.base import Maker, Problem
from adagrad_jax.lab.problems.linear import Fit, Loss, zero_weights
from adagrad_jax.lab.schema import Amount, Constraint, Count, Table
from adagrad_jax.sets import Box

MAX_ENTRIES = 10**8


class _Random(Table):
    rows: Count
    features: Count
    noise: Amount = 1e-3

    @pydantic.model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.rows * self.features > MAX_ENTRIES:
            raise ValueError(f"`rows` times `features` is over the limit of {MAX_ENTRIES:,}.")
        return self

    def prepare(self, folder: Path | None = None) -> Maker:
        """A function from a seed to a problem with fresh data."""
        return lambda seed: self._draw(np.random.default_rng(seed))

    def _draw(self, rng: np.random.Generator) -> Problem:
        raise NotImplementedError


class RobustRegression(_Random):
    """`mean |A x - b|` on the cube [-1, 1]^n, where b comes from random signs and Laplace noise.

    Attributes:
        columns: Column j is `"scaled"` by 1 / j^2, `"sparse"` with a share 1 / j^2 of its entries
            kept, or `"plain"`.
        rows: The rows of A.
        features: Its columns, n.
        noise: The scale of the noise.
    """

    kind: Literal["robust-regression"] = "robust-regression"
    columns: Literal["scaled", "sparse", "plain"] = "scaled"
    rows: Count = 500
    features: Count = 100

    def _draw(self, rng: np.random.Generator) -> Problem:
        a = rng.normal(size=(self.rows, self.features))
        decay = np.arange(1, self.features + 1) ** -2.0
        if self.columns != "plain":
            a *= decay if self.columns == "scaled" else rng.uniform(size=a.shape) < decay
        b = a @ rng.choice([-1.0, 1.0], self.features) + rng.laplace(0, self.noise, self.rows)
        optimum = functools.cache(lambda: optima.least_absolute_deviations(a, b))
        x0 = zero_weights(self.features)
        return Problem(Loss("absolute"), x0, (a, b), Box(-1.0, 1.0), optimum=optimum, features=a)


def _of_length(length: float, size: int, rng: np.random.Generator) -> np.ndarray:
    vector = rng.normal(size=size)
    return length * vector / np.linalg.norm(vector)


class _Conditioned(_Random):
    rows: Count = 200
    features: Count = 50
    condition: Annotated[float, pydantic.Field(ge=1, le=1e16)] = 1e2
    aligned: bool = False
    constraint: Constraint | None = None

    def _matrix(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A, whose singular values fall geometrically to 0.1, and `A x + noise` for a unit x."""
        u, _, v = np.linalg.svd(rng.normal(size=(self.rows, self.features)), full_matrices=False)
        values = np.geomspace(0.1 * self.condition**0.5, 0.1, len(v))
        a = u * values @ (np.eye(*v.shape) if self.aligned else v)
        return a, a @ _of_length(1, self.features, rng) + _of_length(self.noise, self.rows, rng)

    def _problem(self, loss: str, data: tuple[np.ndarray, ...], curvature: float) -> Problem:
        fit = Fit(
            Loss(loss, summed=True), data, self.constraint.build() if self.constraint else None
        )
        return Problem(
            fit.loss,
            zero_weights(self.features),
            data,
            fit.constraint,
            optimum=fit.optimum(),
            smoothness=curvature * 0.01 * self.condition,
            summed=True,
        )


class LeastSquares(_Conditioned):
    """`sum (A x - y)^2 / 2`.

    Attributes:
        rows: The rows of A.
        features: Its columns.
        condition: The condition number of `A^T A`.
        aligned: Whether that comes from the scales of orthogonal columns, not from correlation.
        noise: The length of the noise vector.
        constraint: A set, if any.
    """

    kind: Literal["least-squares"] = "least-squares"

    def _draw(self, rng: np.random.Generator) -> Problem:
        return self._problem("squared", self._matrix(rng), 1.0)


class Logistic(_Conditioned):
    """`sum log(1 + exp(-y (A x + b)))` for fixed offsets b, with the keys of `LeastSquares`."""

    kind: Literal["logistic"] = "logistic"

    def _draw(self, rng: np.random.Generator) -> Problem:
        a, signal = self._matrix(rng)
        offsets = _of_length(0.1, self.rows, rng)
        labels = np.sign(signal + offsets)
        return self._problem("logistic", (a, offsets, labels), 0.25)
