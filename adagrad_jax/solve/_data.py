"""A run's data, and the rows that each step takes from it."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from adagrad_jax._checks import check_count
from adagrad_jax._sharding import take_rows
from adagrad_jax._trees import PyTree, flatten
from adagrad_jax.sparse import SparseMatrix

Sampling = Literal["replacement", "shuffle", "in_order"]
Seed = tuple[int, ...]
Capacities = tuple[int | None, ...]
"""For each leaf that is an uneven sparse matrix, the pieces that a batch has room for."""

# Indices are drawn on the host, about this many at a time. Drawing them inside the loop would
# cost several times as much as a small step.
_DRAW = 2**16
PASS_ROWS = 8192


def _is_matrix(node: Any) -> bool:
    return isinstance(node, SparseMatrix) or scipy.sparse.issparse(node)


def _leaves(data: PyTree) -> list[Any]:
    return jax.tree.leaves(data, _is_matrix)


def as_array(value: Any, name: str) -> Array:
    """`jnp.asarray`, which refuses to wrap a large integer around."""
    if isinstance(value, Array):
        return value
    given = np.asarray(value)
    if given.dtype.kind in "iu" and given.dtype.itemsize == 8 and given.size:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(given.dtype))
        for extreme in (int(given.min()), int(given.max())):
            if not limits.min <= extreme <= limits.max:
                raise ValueError(
                    f"`{name}` holds the integer {extreme}, which does not fit in {limits.dtype}. "
                    "Convert it to floating point, renumber it, or set `jax_enable_x64`."
                )
    return jax.device_put(given)


def to_device(data: PyTree) -> PyTree:
    """The data as JAX arrays and `SparseMatrix`es. Sharded arrays stay as they are."""

    def convert(leaf: Any) -> Any:
        if scipy.sparse.issparse(leaf):
            return SparseMatrix.from_scipy(leaf)
        return leaf if isinstance(leaf, SparseMatrix) else as_array(leaf, "data")

    return jax.tree.map(convert, data, is_leaf=_is_matrix)


def count_rows(data: PyTree) -> int:
    """The length that every array in the data shares."""
    shapes = [leaf.shape for leaf in _leaves(data)]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0] or not shapes[0][0]:
        raise ValueError(
            f"`data` holds arrays of shapes {shapes}. To be sampled they need the same, nonzero "
            "number of rows; close over anything else in the loss."
        )
    return shapes[0][0]


@functools.partial(jax.jit, static_argnames="capacities")
def take_batch(data: PyTree, rows: Array, capacities: Capacities) -> PyTree:
    """The given rows of every array."""
    leaves, structure = flatten(data, _is_matrix)
    return structure.unflatten(
        leaf.take(rows, room) if isinstance(leaf, SparseMatrix) else take_rows(leaf, rows, "clip")
        for leaf, room in zip(leaves, capacities, strict=True)
    )


def _pieces(data: PyTree) -> list[np.ndarray | None]:
    """For each leaf that is an uneven sparse matrix, the pieces in each of its rows."""
    return [
        None if getattr(x, "starts", None) is None else np.diff(x.starts) for x in _leaves(data)
    ]


def covering_batches(rows: int, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Full batches, and weights under which they count every row exactly once.

    The rows are taken in order. Those left over are repeated to fill a batch, and any that this
    repeats less often than the others fill a further, lighter batch. So the weighted mean of a loss
    over these batches is right whether it averages over its rows or sums them.
    """
    whole = rows // batch_size
    batches = [np.arange(whole * batch_size, dtype=np.int32).reshape(whole, batch_size)]
    weights, owed = [np.ones(whole)], 1.0
    left = np.arange(whole * batch_size, rows, dtype=np.int32)
    while left.size:
        repeats, extra = divmod(batch_size, left.size)
        owed /= repeats + (extra > 0)
        batches.append(np.resize(left, (1, batch_size)))
        weights.append(np.array([owed]))
        left = left[extra or left.size :]
    return np.concatenate(batches), np.concatenate(weights)


class Sampler:
    """The rows for every step. They depend on the seed and the step alone, so a run can resume."""

    def __init__(self, data: PyTree, batch_size: int, sampling: Sampling) -> None:
        check_count("batch_size", batch_size)
        if sampling not in get_args(Sampling):
            raise ValueError(f"`sampling` is {sampling!r}; choose from {get_args(Sampling)}.")
        self.rows, self.batch_size = count_rows(data), batch_size
        self.block_steps = max(1, _DRAW // batch_size)
        self._sampling = sampling
        self._stretch = (
            _DRAW if sampling == "replacement" else self.rows * max(1, _DRAW // self.rows)
        )
        self._latest: dict[str, tuple[tuple[Seed, int], Any]] = {}
        self._pieces = _pieces(data)
        self._usual = [None if p is None else _usual_capacity(p, batch_size) for p in self._pieces]

    def _drawn(self, draw: Callable[[Seed, int], Any], seed: Seed, number: int) -> Any:
        """`draw(seed, number)`, of which the latest is remembered."""
        if self._latest.get(draw.__name__, (None,))[0] != (seed, number):
            self._latest[draw.__name__] = (seed, number), draw(seed, number)
        return self._latest[draw.__name__][1]

    def _draw_stretch(self, seed: Seed, number: int) -> np.ndarray:
        """One stretch of the endless stream of rows: whole epochs, unless they are independent."""
        rng = np.random.default_rng([number, *seed])
        if self._sampling == "replacement":
            return rng.integers(self.rows, size=self._stretch, dtype=np.int32)
        epochs = np.tile(np.arange(self.rows, dtype=np.int32), (self._stretch // self.rows, 1))
        return (rng.permuted(epochs, axis=1) if self._sampling == "shuffle" else epochs).ravel()

    def _draw_block(self, seed: Seed, number: int) -> tuple[Array, np.ndarray, np.ndarray]:
        """A block's rows, the size class of each batch, and the steps where that changes."""
        size = self.block_steps * self.batch_size
        start, stop, parts = number * size, (number + 1) * size, []
        while start < stop:
            stretch, offset = divmod(start, self._stretch)
            drawn = self._drawn(self._draw_stretch, seed, stretch)
            parts.append(drawn[offset : offset + stop - start])
            start += len(parts[-1])
        rows = np.concatenate(parts).reshape(self.block_steps, self.batch_size)
        levels = self._levels(rows)
        return (
            jnp.asarray(rows),
            levels,
            np.append(np.flatnonzero(np.diff(levels)) + 1, len(levels)),
        )

    def _levels(self, batches: np.ndarray) -> np.ndarray:
        """The size class of each batch."""
        levels = np.zeros(len(batches), np.int8)
        for pieces, usual in zip(self._pieces, self._usual, strict=True):
            if pieces is not None and usual is not None:
                classes = usual * 4.0 ** np.arange(32)
                levels = np.maximum(levels, np.searchsorted(classes, pieces[batches].sum(axis=1)))
        return levels

    def capacities(self, level: int = 0) -> Capacities:
        """The room that a batch of some size class needs."""
        return tuple(usual and usual * 4**level for usual in self._usual)

    def whole_pass(self) -> Iterator[tuple[Capacities, np.ndarray, np.ndarray]]:
        """For each size class, its `covering_batches` and their weights, in equal chunks."""
        batches, weights = covering_batches(self.rows, self.batch_size)
        levels = self._levels(batches)
        for level in np.flatnonzero(np.bincount(levels)):
            chosen = np.flatnonzero(levels == level)
            chunks = math.ceil(len(chosen) / max(1, PASS_ROWS // self.batch_size))
            padded = np.resize(chosen, (chunks, math.ceil(len(chosen) / chunks)))
            shares = weights[padded]
            shares.flat[len(chosen) :] = 0
            yield self.capacities(int(level)), batches[padded], shares

    def next_steps(self, seed: Seed, step: int) -> tuple[Array, Capacities, int]:
        """The block that holds `step`, the room that its batch needs, and how far both serve.

        A batch with unusually long sparse rows runs in a roomier program, so that the usual
        batch does not pay for the longest row.
        """
        number, offset = divmod(step, self.block_steps)
        rows, levels, changes = self._drawn(self._draw_block, seed, number)
        capacities = self.capacities(int(levels[offset]))
        end = changes[np.searchsorted(changes, offset, side="right")]
        return rows, capacities, number * self.block_steps + int(end)


def _usual_capacity(pieces: np.ndarray, batch_size: int) -> int:
    """Room for the pieces of 19 batches in 20."""
    trials = np.random.default_rng(0).choice(pieces, (max(20, _DRAW // batch_size), batch_size))
    return max(1, math.ceil(np.quantile(trials.sum(axis=1), 0.95)))
