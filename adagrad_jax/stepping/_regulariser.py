"""A step's sets and penalties, matched to the leaves of the parameters."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from adagrad_jax import penalties
from adagrad_jax._numerics import is_inexact
from adagrad_jax._sharding import take_rows
from adagrad_jax._trees import (
    PyTree,
    by_path,
    describe,
    entry_of_each_leaf,
    is_none,
    nodes_at_leaves,
    overlap,
    structure_of,
)
from adagrad_jax.sets import Box, Product
from adagrad_jax.stepping.channel import Rows

if TYPE_CHECKING:
    from adagrad_jax.stepping.apply import Proposal

Target = tuple[Array, Any, Any]
"""Where a leaf should go, and the lower and upper bounds (or None) to clip that to."""


class Regulariser:
    """Applies the penalties and then the sets, which together is the exact proximal step."""

    def __init__(self, constraint: PyTree, penalty: PyTree) -> None:
        self.sets = Product(constraint)
        self.penalties = penalties.entries(penalty)
        for here, the_set in self.sets.sets.items():
            for there, term in self.penalties.items():
                entrywise = isinstance(the_set, Box) and isinstance(term, penalties.ElasticNet)
                if overlap(here, there) and not entrywise:
                    raise ValueError(
                        f"{type(term).__name__} and {type(the_set).__name__} both apply to "
                        f"{describe(max(here, there, key=len))}, and have no exact joint step "
                        "here. `L1` and `ElasticNet` combine with a `Box`; otherwise choose one."
                    )
        # A box is applied last, by the clip that also guards its bounds against rounding.
        curved = {path: s for path, s in self.sets.sets.items() if not isinstance(s, Box)}
        self._curved = Product.from_paths(curved)

    def check(self, params: PyTree) -> None:
        """Raises if the sets or penalties do not fit `params`."""
        if not (self.sets.sets or self.penalties) or not jax.tree.leaves(params):
            return
        entry_of_each_leaf(self.penalties, params, "penalty")
        self.sets.bounds(params)
        for part in self.sets.parts(params)[0]:
            if part.value is not None:
                part.value.check(part.subtree)

    def apply(
        self,
        point: PyTree,
        params: PyTree,
        proposal: "Proposal",
        step_size: Any,
        rows: PyTree,
    ) -> list[Target | None] | None:
        """The target of each leaf that has a set or a penalty."""
        if not (self.sets.sets or self.penalties):
            return None
        structure = structure_of(point)
        sets = entry_of_each_leaf(self.sets.sets, point, "constraint")
        terms = entry_of_each_leaf(self.penalties, point, "penalty")
        metric, given = nodes_at_leaves(point, proposal.metric, rows)
        _check_frozen(self._curved, point, params)
        if rows is not None:
            _check_rows(point, sets, given)
            _check_rows(point, terms, given)

        ys = structure.flatten_up_to(jax.tree.map(jnp.add, point, proposal.move))
        weight = proposal.penalty_weight
        for i, (y, term, b, lazy) in enumerate(zip(ys, terms, metric, given, strict=True)):
            if y is not None and term is not None:
                repeats = lazy.elapsed() if lazy is not None and weight is None else None
                size = step_size if weight is None else step_size * weight
                ys[i] = term.prox_leaf(y, 1.0 if b is None else b, size, repeats)
        if self._curved.sets:
            ys = structure.flatten_up_to(
                self._curved.project(structure.unflatten(ys), proposal.metric)
            )

        whole = structure.unflatten(
            y if y is None or lazy is None else jax.ShapeDtypeStruct(lazy.shape, y.dtype)
            for y, lazy in zip(ys, given, strict=True)
        )
        leaves = zip(ys, sets, terms, given, self.sets.bounds(whole), strict=True)
        return [
            None
            if y is None or (the_set is None and term is None)
            else (y, _bound_rows(lower, lazy), _bound_rows(upper, lazy))
            for y, the_set, term, lazy, (lower, upper) in leaves
        ]


def _bound_rows(bound: Any, rows: Rows | None) -> Any:
    """The part of a bound that applies to the rows being updated."""
    if bound is None or rows is None or rows.ids is None or jnp.ndim(bound) < len(rows.shape):
        return bound
    return take_rows(jnp.asarray(bound), rows.ids, mode="clip")


def _check_frozen(sets: Product, point: PyTree, params: PyTree) -> None:
    """Refuses a set that ties a leaf with no gradient to leaves that have one."""
    parts, structure = sets.parts(point)
    for part, stored in zip(parts, structure.flatten_up_to(params), strict=True):
        if part.value is None or part.value.axis is not None or not jax.tree.leaves(part.subtree):
            continue
        pairs = zip(by_path(part.subtree).items(), jax.tree.leaves(stored, is_none), strict=True)
        for (path, x), param in pairs:
            if x is None and is_inexact(param):
                raise ValueError(
                    f"{describe(part.path + path)} has no gradient, but "
                    f"{type(part.value).__name__} ties it to other leaves. "
                    "Give the set for the trained leaves only."
                )


def _check_rows(point: PyTree, owners: list[Any], rows: list[Any]) -> None:
    """Refuses a set or penalty that ties the rows being updated to the others."""
    for path, owner, lazy in zip(by_path(point), owners, rows, strict=True):
        if owner and lazy and lazy.ids is not None and not owner.separates_rows(len(lazy.shape)):
            raise ValueError(
                f"{type(owner).__name__} ties the rows of {describe(path)} together, so they "
                "cannot be updated lazily. Apply it to each row (`axis=-1`), or use a dense "
                "gradient."
            )
