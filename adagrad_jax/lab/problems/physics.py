"""A differential equation with a known solution."""

from pathlib import Path
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jax import Array

from adagrad_jax._trees import PyTree
from adagrad_jax.lab.models import PoissonNetwork
from adagrad_jax.lab.problems.base import Maker, Problem
from adagrad_jax.lab.schema import Table


class Poisson(Table):
    """The mean squared residual of `models.PoissonNetwork` at random points of the unit square.

    The metric `relative_error` is the distance from the exact solution. `loss` is measured on the
    first 1,024 points.

    Attributes:
        layers: The number of hidden layers.
        width: The units in each.
        frequency: The solution is `sin(pi x) sin(frequency pi y)`.
        points: The number of points that batches are drawn from.
    """

    kind: Literal["poisson"] = "poisson"
    layers: Annotated[int, pydantic.Field(ge=1, le=96)] = 3
    width: Annotated[int, pydantic.Field(ge=1, le=2**14)] = 64
    frequency: Annotated[int, pydantic.Field(ge=1, le=16)] = 2
    points: Annotated[int, pydantic.Field(ge=1, le=10**8)] = 2**16

    def prepare(self, folder: Path | None = None) -> Maker:
        """Draws the points; the seed then draws the starting weights."""
        model = PoissonNetwork(self.layers, self.width, self.frequency)
        points = jnp.asarray(np.random.default_rng(0).uniform(size=(self.points, 2)))
        init = jax.jit(model.init)

        def loss(params: PyTree, batch: tuple[Array]) -> Array:
            return model.loss(params, batch[0])

        def metrics(params: PyTree) -> dict[str, Array]:
            return {"relative_error": model.error(params)}

        def make(seed: int) -> Problem:
            x0 = init(jax.random.key(seed), points[:1])["params"]
            return Problem(loss, x0, (points,), metrics=metrics, sample=(points[:1024],))

        return make
