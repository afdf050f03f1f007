"""Runs an optimizer on only the rows that a gradient touches."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from adagrad_jax._numerics import filled_like, is_inexact, widen, working_dtype
from adagrad_jax._recipe import reusing
from adagrad_jax._sharding import put_rows, replicated, take_rows
from adagrad_jax._trees import (
    PyTree,
    by_path,
    describe,
    flatten,
    is_none,
    nodes_at_leaves,
    nodes_of_type,
    structure_of,
)
from adagrad_jax.primitives.averaging import AverageState, with_extra_args
from adagrad_jax.sparse.rows import RowSparse
from adagrad_jax.stepping.apply import StepState
from adagrad_jax.stepping.channel import Rows, StepReport, TouchedRows


class LazyState(NamedTuple):
    """The state of a lazy optimizer.

    Attributes:
        count: The steps taken.
        marks: An integer for each row of each leaf. It is scratch space for merging duplicates,
            and between steps holds the count at the row's last update, if anything needs that.
        inner: The wrapped optimizer's state, for the whole tables.
    """

    count: Array  # type: ignore[assignment]
    marks: PyTree
    inner: optax.OptState


@reusing
def lazy(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Makes an optimizer take `RowSparse` gradients, at a cost set by the rows that they touch.

    The optimizer sees the touched rows of each table, and of its state, as if they were the whole
    table, with duplicates merged. Dense leaves pass through. Wrap the whole chain, clipping
    included, and donate the parameters and state to your jitted step, or each step copies them.

    Plain SGD, the AdaGrad family, RMSProp and AdaDelta give the dense run. Methods with momentum,
    and Optax's own moving averages, pause on a row until it is touched again. The weight decay and
    penalty that a row misses are applied at its next touch, or by `catch_up`.

    Examples:
        >>> tx, table = aj.sparse.lazy(aj.adagrad(0.5)), jnp.zeros(4)
        >>> grads = aj.sparse.grad(lambda table: table[jnp.array([2, 2])].sum())(table)
        >>> updates, state = tx.update(grads, tx.init(table), table)
        >>> optax.apply_updates(table, updates)
        Array([ 0. ,  0. , -0.5,  0. ], dtype=float32)
    """
    inner = with_extra_args(optimizer)

    def init(params: PyTree) -> LazyState:
        state = inner.init(params)
        for kind, name in (
            (optax.MultiStepsState, "optax.MultiSteps"),
            (AverageState, "averaged"),
            (LazyState, "lazy"),
        ):
            if nodes_of_type(state, kind):
                raise ValueError(
                    f"`{name}` cannot go inside `lazy`, as it must see every row at every step. To "
                    "accumulate sparse gradients, add them; to average, wrap `lazy` in `averaged`."
                )
        return LazyState(jnp.zeros((), jnp.int32), _new_marks(params), state)

    def update(
        updates: PyTree,
        state: LazyState,
        params: PyTree = None,
        *,
        settle_rows: bool = False,
        **extra_args: Any,
    ) -> tuple[PyTree, LazyState]:
        if settle_rows:
            return _settle(inner, state, params, extra_args)
        return _step(inner, updates, state, params, extra_args)

    return optax.GradientTransformationExtraArgs(init, update)


def catch_up(
    optimizer: optax.GradientTransformation,
    state: optax.OptState,
    params: PyTree,
    **extra_args: Any,
) -> tuple[PyTree, optax.OptState]:
    """Brings untouched rows up to date. Call it before evaluating or saving a model.

    It applies the weight decay and penalty that each row has missed, in closed form and at the
    latest step size, and takes no step. It costs one dense update. Momentum has no closed form
    under an adaptive metric or a set, so it stays paused.

    Args:
        optimizer: What `lazy` returned.
        state: Its state.
        params: The parameters.
        **extra_args: Any that the wrapped optimizer requires.

    Returns:
        The new parameters and state. Training can go on from them.
    """
    if not isinstance(state, LazyState):
        raise TypeError("`catch_up` takes an optimizer returned by `lazy`, and that one's state.")
    updates, state = optimizer.update(None, state, params, settle_rows=True, **extra_args)
    return optax.apply_updates(params, updates), state


@jax.jit
def _new_marks(params: PyTree) -> PyTree:
    def marks(leaf: Array) -> Array:
        by_row = jnp.any(leaf != 0, axis=tuple(range(1, leaf.ndim)))
        return filled_like(by_row.astype(jnp.int32), 0)

    return jax.tree.map(lambda leaf: marks(leaf) if is_inexact(leaf) else None, params)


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


def _tables_of_state(state: optax.OptState, marks: PyTree) -> list[int | None]:
    """For each leaf of the state, the position of the parameter that it has a row for, or None.

    Optax states mirror the parameter tree, so such a leaf's path ends with the parameter's.
    """
    entries = jax.tree.flatten_with_path(marks, is_none)[0]
    owners = {path: (i, own) for i, (path, own) in enumerate(entries) if own is not None}

    def owner(path: tuple[Any, ...], leaf: Any) -> int | None:
        ends = (path[start:] for start in range(len(path) + 1))
        i, own = next((owners[end] for end in ends if end in owners), (None, None))
        return i if own is not None and jnp.shape(leaf)[:1] == own.shape else None

    return [owner(path, leaf) for path, leaf in jax.tree.flatten_with_path(state)[0]]


def _read(table: Array, ids: Array) -> Array:
    """The rows of a parameter or of its state."""
    rows = take_rows(jnp.asarray(table), ids)
    if rows.ndim == 1 or not jnp.issubdtype(rows.dtype, jnp.floating):
        return rows
    # Dividing by 1 changes no value. XLA's CPU backend then compiles the gather as part of an
    # elementwise kernel, which takes a third off a step on wide rows.
    return rows / jnp.where(jnp.isnan(rows), rows, 1)


def _elapsed(count: Array, marks: Array, ndim: int) -> Array:
    return jnp.expand_dims(count - marks, range(marks.ndim, ndim))


def _step(
    inner: Any, updates: PyTree, state: LazyState, params: PyTree, extra_args: dict[str, Any]
) -> tuple[PyTree, LazyState]:
    structure, paths = structure_of(state.marks), list(by_path(state.marks))
    grads, leaves, marks = map(list, nodes_at_leaves(state.marks, updates, params, state.marks))
    count = optax.safe_increment(state.count)
    rows: dict[int, Rows] = {}
    for i, (grad, leaf, last) in enumerate(zip(grads, leaves, marks, strict=True)):
        if isinstance(grad, RowSparse):
            if grad.shape[:1] != last.shape or (leaf is not None and grad.shape != leaf.shape):
                shape = last.shape if leaf is None else leaf.shape
                raise ValueError(
                    f"{describe(paths[i])} has shape {shape}, "
                    f"but its gradient has shape {grad.shape}."
                )
            ids, grads[i], last, marks[i] = _merge(grad, last)
            rows[i] = Rows(ids, grad.shape, _elapsed(count, last, len(grad.shape)))
            leaves[i] = None if leaf is None else _read(leaf, ids)
        elif last is not None:
            rows[i] = Rows(None, jnp.shape(grad), _elapsed(count, last, jnp.ndim(grad)))

    whole, state_structure = flatten(state.inner, is_leaf=None)
    ids_of = [
        rows[i].ids if i in rows else None for i in _tables_of_state(state.inner, state.marks)
    ]
    compact = [x if ids is None else _read(x, ids) for x, ids in zip(whole, ids_of, strict=True)]
    moves, new_state = inner.update(
        structure.unflatten(grads),
        state_structure.unflatten(compact),
        None if params is None else structure.unflatten(leaves),
        touched_rows=TouchedRows({paths[i]: given for i, given in rows.items()}),
        **extra_args,
    )
    written = zip(whole, ids_of, state_structure.flatten_up_to(new_state), strict=True)
    whole = [
        new if ids is None else put_rows(x, ids, new.astype(x.dtype)) for x, ids, new in written
    ]

    moves = list(structure.flatten_up_to(moves))
    for i, given in rows.items():
        if given.ids is None:
            marks[i] = filled_like(marks[i], count)
        else:
            moves[i] = RowSparse(given.ids, moves[i], given.shape[0])
            marks[i] = put_rows(marks[i], given.ids, count) if given.timed else marks[i]
    return structure.unflatten(moves), LazyState(
        count, structure.unflatten(marks), state_structure.unflatten(whole)
    )


def _settle(
    inner: Any, state: LazyState, params: PyTree, extra_args: dict[str, Any]
) -> tuple[PyTree, LazyState]:
    """One dense update in which this library's steps only catch up; the rest is discarded."""
    leaves = by_path(params)
    rows = {
        path: Rows(None, jnp.shape(leaf), _elapsed(state.count, last, jnp.ndim(leaf)))
        for (path, leaf), last in zip(
            leaves.items(), *nodes_at_leaves(params, state.marks), strict=True
        )
        if last is not None
    }
    reports: list[StepReport] = []
    zeros = jax.tree.map(jnp.zeros_like, params)
    touched = TouchedRows(rows, settling=True)
    moves, advanced = inner.update(
        zeros, state.inner, params, touched_rows=touched, step_reports=reports, **extra_args
    )
    settled = {path for report in reports for path in report.paths}
    kept = [
        move if path in settled and move is not None else zero
        for path, move, zero in zip(leaves, *nodes_at_leaves(params, moves, zeros), strict=True)
    ]

    def keep_rows(old: Any, new: Any) -> Any:
        if not isinstance(old, StepState):
            return old
        before, structure = flatten(old, is_leaf=None)
        pairs = zip(before, jax.tree.leaves(new), _tables_of_state(old, state.marks), strict=True)
        return structure.unflatten(a if table is None else b for a, b, table in pairs)

    new_state = jax.tree.map(
        keep_rows, state.inner, advanced, is_leaf=lambda x: isinstance(x, StepState)
    )
    marks = jax.tree.map(lambda own: filled_like(own, state.count), state.marks)
    moves = structure_of(params).unflatten(
        jnp.where(state.count > 0, move, zero) if is_inexact(zero) else zero
        for move, zero in zip(kept, *nodes_at_leaves(params, zeros), strict=True)
    )
    return moves, LazyState(state.count, marks, new_state)
