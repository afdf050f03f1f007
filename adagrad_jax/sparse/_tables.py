"""Taking the touched rows out of tables and of their state, and putting them back."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from adagrad_jax._numerics import filled_like, is_inexact, widen, working_dtype
from adagrad_jax._sharding import put_rows, replicated, take_rows
from adagrad_jax._trees import (
    Path,
    PyTree,
    by_path,
    describe,
    is_none,
    nodes_at_leaves,
    structure_of,
)
from adagrad_jax.sparse.rows import RowSparse
from adagrad_jax.stepping.channel import Rows


@jax.jit
def new_marks(params: PyTree) -> PyTree:
    """A zero for each row of each leaf, sharded like it."""

    def marks(leaf: Array) -> Array:
        by_row = jnp.any(leaf != 0, axis=tuple(range(1, leaf.ndim)))
        return filled_like(by_row.astype(jnp.int32), 0)

    return jax.tree.map(lambda leaf: marks(leaf) if is_inexact(leaf) else None, params)


@dataclasses.dataclass(frozen=True)
class Selection:
    """The rows that a step's gradients touch, as if they were the whole of each table.

    Attributes:
        grads: The gradients, with each `RowSparse` replaced by its distinct rows.
        params: The parameters, with each table replaced by those rows.
        rows: For the path of each floating-point leaf, which rows those are.
        marks: The marks, of which those of the touched rows have been used as scratch space.
    """

    grads: PyTree
    params: PyTree
    rows: dict[Path, Rows]
    marks: PyTree

    @classmethod
    def of(cls, updates: PyTree, params: PyTree, marks: PyTree) -> "Selection":
        """Merges the duplicates in each sparse gradient, and reads its rows."""
        structure, rows = structure_of(marks), {}
        grads, leaves, used = map(list, nodes_at_leaves(marks, updates, params, marks))
        for i, (path, last) in enumerate(by_path(marks).items()):
            grad, leaf = grads[i], leaves[i]
            if isinstance(grad, RowSparse):
                shape = jnp.shape(last if leaf is None else leaf)
                if grad.shape[: None if leaf is not None else len(shape)] != shape:
                    raise ValueError(
                        f"{describe(path)} has shape {shape}, "
                        f"but its gradient has shape {grad.shape}."
                    )
                ids, grads[i], last, used[i] = _merge(grad, last)
                rows[path] = Rows(grad.shape, ids, last)
                leaves[i] = None if leaf is None else _read(leaf, ids)
            elif last is not None:
                rows[path] = Rows(getattr(grad, "shape", ()), None, last)
        compact = None if params is None else structure.unflatten(leaves)
        return cls(structure.unflatten(grads), compact, rows, structure.unflatten(used))

    def tables(self) -> dict[Path, Rows]:
        """The leaves that have sparse gradients."""
        return {path: rows for path, rows in self.rows.items() if rows.ids is not None}

    def owners(self, state: PyTree) -> list[Path | None]:
        """For each leaf of a whole state, the path of the table that it has rows for, or None.

        Optax states mirror the parameter tree, so such a leaf's path ends with the table's.
        """
        entries = zip(
            jax.tree.flatten_with_path(self.marks, is_none)[0], by_path(self.marks), strict=True
        )
        known = {keys: (path, own) for (keys, own), path in entries if own is not None}
        tables = self.tables()

        def owner(keys: tuple[Any, ...], leaf: Any) -> Path | None:
            ends = (keys[start:] for start in range(len(keys) + 1))
            path, own = next((known[end] for end in ends if end in known), (None, None))
            return path if path in tables and jnp.shape(leaf)[:1] == jnp.shape(own)[:1] else None

        return [owner(keys, leaf) for keys, leaf in jax.tree.flatten_with_path(state)[0]]

    def _ids(self, state: PyTree) -> list[Array | None]:
        return [None if path is None else self.rows[path].ids for path in self.owners(state)]

    def read(self, state: PyTree) -> PyTree:
        """A state for just these rows."""
        leaves, structure = jax.tree.flatten(state)
        pairs = zip(leaves, self._ids(state), strict=True)
        return structure.unflatten(x if ids is None else _read(x, ids) for x, ids in pairs)

    def write(self, state: PyTree, compact: PyTree) -> PyTree:
        """The whole state, with these rows replaced."""
        leaves, structure = jax.tree.flatten(state)
        triples = zip(leaves, self._ids(state), structure.flatten_up_to(compact), strict=True)
        return structure.unflatten(
            new if ids is None else put_rows(x, ids, new.astype(x.dtype)) for x, ids, new in triples
        )

    def scattered(self, updates: PyTree) -> PyTree:
        """The updates of these rows, with a `RowSparse` for each table."""
        tables, (leaves,) = self.tables(), nodes_at_leaves(self.marks, updates)
        return structure_of(self.marks).unflatten(
            RowSparse(tables[path].ids, leaf, tables[path].shape[0]) if path in tables else leaf
            for path, leaf in zip(by_path(self.marks), leaves, strict=True)
        )

    def marked(self, count: Array, stepped: Array) -> PyTree:
        """The marks after a step, if it was taken, that brings the count to `count`."""
        marks, (grads,) = by_path(self.marks), nodes_at_leaves(self.marks, self.grads)
        for (path, own), grad in zip(marks.items(), grads, strict=True):
            if own is None:
                continue
            rows = self.rows[path]
            # A leaf with no gradient is frozen, so it falls no further behind.
            now = jnp.where(stepped, rows.last + 1 if grad is None else count, rows.last)
            marks[path] = now if rows.ids is None else put_rows(own, rows.ids, now)
        return structure_of(self.marks).unflatten(marks.values())


def _merge(grad: RowSparse, marks: Array) -> tuple[Array, Array, Array, Array]:
    """Sums duplicate rows without sorting.

    Returns distinct ids, their rows, the marks that those rows had, and the used-up marks.
    """
    ids, size, padding = grad.ids, len(grad.rows), grad.num_rows

    def sum_into(slots: Array, count: int) -> Array:
        zeros = jnp.zeros((count, *grad.shape[1:]), working_dtype(grad.rows))
        return put_rows(zeros, slots, widen(grad.rows), add=True).astype(grad.rows.dtype)

    if size >= padding:  # the whole table is the smaller of the two
        touched = put_rows(jnp.zeros(padding, bool), ids, True)
        distinct = jnp.where(touched, jnp.arange(padding, dtype=ids.dtype), padding)
        return distinct, sum_into(ids, padding), replicated(marks), marks
    # Each entry writes its position to its row's mark. One wins, and the others add to it.
    last, positions = take_rows(marks, ids, mode="clip"), jnp.arange(size, dtype=jnp.int32)
    # No mark is negative. Depending on the read keeps it first; otherwise XLA copies the marks.
    marks = put_rows(marks, ids, jnp.where(last < 0, 0, positions))
    winners = jnp.where(ids < padding, take_rows(marks, ids, mode="clip"), size)
    return jnp.where(winners == positions, ids, padding), sum_into(winners, size), last, marks


def _read(table: Array, ids: Array) -> Array:
    """The rows of a parameter or of its state."""
    rows = take_rows(jnp.asarray(table), ids)
    if rows.ndim == 1 or not jnp.issubdtype(rows.dtype, jnp.floating):
        return rows
    # Dividing by 1 changes no value. XLA's CPU backend then compiles the gather as part of an
    # elementwise kernel, which takes a third off a step on wide rows.
    return rows / jnp.where(jnp.isnan(rows), rows, 1)
