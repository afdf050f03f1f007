"""The extra arguments through which higher layers talk to a step.

Optax's wrappers pass extra keyword arguments inwards, so these reach a step through `chain`,
`partition`, `inject_hyperparams` and the rest. Leaves are named by path, which masking preserves.
"""

import dataclasses
from typing import NamedTuple

from jax import Array

from adagrad_jax._trees import Path
from adagrad_jax.penalties import Penalty
from adagrad_jax.sets import Product


class Rows:
    """Which rows of a leaf a lazy step is given.

    Attributes:
        ids: The rows, with `shape[0]` marking an unused slot; None for the whole leaf.
        shape: The shape of the whole leaf.
        timed: Whether anything has asked for `elapsed`. If not, `lazy` need not keep time.
    """

    def __init__(self, ids: Array | None, shape: tuple[int, ...], elapsed: Array) -> None:
        self.ids, self.shape, self.timed, self._elapsed = ids, shape, False, elapsed

    def elapsed(self) -> Array:
        """The steps since each row's last update, shaped to broadcast against the rows."""
        self.timed = True
        return self._elapsed


@dataclasses.dataclass(frozen=True)
class TouchedRows:
    """The `touched_rows` argument, passed by `sparse.lazy`."""

    rows: dict[Path, Rows]
    settling: bool = False
    """True when no step is to be taken, and rows are only to be brought up to date."""


class StepReport(NamedTuple):
    """What a step appends to the list passed as `step_reports`: the problem that it solves."""

    paths: tuple[Path, ...]
    constraint: Product
    penalties: dict[Path, Penalty]
