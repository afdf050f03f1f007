"""The linear problems on which Reddi, Kale and Kumar show Adam going the wrong way."""

from pathlib import Path
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from adagrad_jax.lab.optima import Bracket
from adagrad_jax.lab.problems.base import Maker, Problem
from adagrad_jax.lab.schema import Count, Table
from adagrad_jax.sets import Box


def _loss(x: Array, batch: tuple[Array]) -> Array:
    return jnp.mean(batch[0]) * x


def _position(x: Array) -> dict[str, Array]:
    return {"x": x}


class Counterexample(Table):
    """`g x` on [-1, 1], from 0, where one g in every `period` is `rare` and the rest are `usual`.

    `sampling = "in_order"` makes the gradients periodic, and `"replacement"` random.
    """

    kind: Literal["counterexample"] = "counterexample"
    rare: float = 3.0
    usual: float = -1.0
    period: Count = 3

    def prepare(self, folder: Path | None = None) -> Maker:
        """A function that gives the same problem for every seed."""
        gradients = np.append(self.rare, np.full(self.period - 1, self.usual))
        least = -abs(float(gradients.mean()))
        problem = Problem(
            _loss,
            jnp.zeros(()),
            (gradients,),
            Box(-1.0, 1.0),
            metrics=_position,
            optimum=lambda: Bracket(least, least),
        )
        return lambda seed: problem
