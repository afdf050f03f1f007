"""The problems that a config can name. Each is a table whose `prepare` gives one for any seed."""

from typing import Annotated

import pydantic

from adagrad_jax.lab.problems.base import Problem
from adagrad_jax.lab.problems.counterexamples import Counterexample
from adagrad_jax.lab.problems.language import Characters
from adagrad_jax.lab.problems.libsvm import Libsvm
from adagrad_jax.lab.problems.networks import Embedding, Mnist
from adagrad_jax.lab.problems.physics import Poisson
from adagrad_jax.lab.problems.regression import LeastSquares, Logistic, RobustRegression

AnyProblem = Annotated[
    RobustRegression
    | LeastSquares
    | Logistic
    | Counterexample
    | Libsvm
    | Mnist
    | Embedding
    | Characters
    | Poisson,
    pydantic.Field(discriminator="kind"),
]

__all__ = [
    "Characters",
    "Counterexample",
    "Embedding",
    "LeastSquares",
    "Libsvm",
    "Logistic",
    "Mnist",
    "Poisson",
    "Problem",
    "RobustRegression",
]
