"""What the runner needs to know about a problem."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from adagrad_jax._trees import PyTree
from adagrad_jax.lab.optima import Bracket


@dataclasses.dataclass(frozen=True)
class Problem:
    """The arguments of `minimize`, and what is known of the answer.

    Attributes:
        loss: `loss(params, batch)`.
        x0: The starting parameters.
        data: A tuple of arrays, the last of which is dense.
        constraint: The set, if any.
        penalty: The penalty, if any.
        metrics: A function from the parameters to a dict of numbers to record.
        optimum: Computes bounds on the least objective, if that can be done.
        smoothness: The Lipschitz constant L of the gradient, if it is known.
        features: If the theorems apply, the matrix that gives the M_j.
        summed: Whether the loss is a sum over the rows, which must then not be sampled.
        sample: If a pass over the data costs too much, the rows on which the loss is measured.
        digest: Identifies the files that the data came from.
    """

    loss: Callable[[PyTree, Any], jax.Array]
    x0: PyTree
    data: tuple[Any, ...]
    constraint: PyTree = None
    penalty: PyTree = None
    metrics: Callable[[PyTree], dict[str, jax.Array]] | None = None
    optimum: Callable[[], Bracket] | None = None
    smoothness: float | None = None
    features: Any = None
    summed: bool = False
    sample: tuple[Any, ...] | None = None
    digest: str | None = None

    @property
    def rows(self) -> int:
        """The number of examples."""
        return len(self.data[-1])


Maker = Callable[[int], Problem]
"""A function from a seed to a problem."""


def digest(*arrays: np.ndarray) -> str:
    """A checksum of some arrays."""
    checksum = hashlib.sha256()
    for array in arrays:
        checksum.update(np.ascontiguousarray(array).data)
    return checksum.hexdigest()
