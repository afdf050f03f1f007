"""Which leaves a set or a penalty covers."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from adagrad_jax._trees import (
    Path,
    PyTree,
    by_path,
    covers,
    describe,
    flatten,
    overlap,
    split,
    structure_of,
)

T = TypeVar("T")


class Scope(NamedTuple):
    """The subtree at `path`, cut down to `only` some leaves, or `without` some."""

    path: Path
    only: frozenset[Path] | None = None
    without: frozenset[Path] = frozenset()

    def holds(self, leaf: Path) -> bool:
        """Whether the leaf at a path is covered."""
        listed = self.only is None or leaf in self.only
        return listed and leaf not in self.without and covers(self.path, leaf)

    def meets(self, other: "Scope") -> bool:
        """Whether two scopes can share a leaf."""
        if not overlap(self.path, other.path):
            return False
        if self.only is not None:
            return any(map(other.holds, self.only))
        return other.only is None or other.meets(self)


class Span(NamedTuple):
    """A scope in a given tree: the positions of its subtree's leaves, and those that it covers."""

    structure: Any
    positions: range
    covered: list[int]

    def pick(self, leaves: list[Any]) -> dict[int, Any]:
        """The covered leaves of a flattened tree, by position, but for None and empty ones."""
        present = (i for i in self.covered if leaves[i] is not None)
        return {i: leaves[i] for i in present if math.prod(np.shape(leaves[i]))}

    def subtree(self, leaves: Mapping[int, Any]) -> PyTree:
        """The subtree with the leaves given by position, and None for the others."""
        return self.structure.unflatten(map(leaves.get, self.positions))


def locate(scopes: Iterable[Scope], tree: PyTree, name: str) -> list[Span]:
    """Finds each scope in `tree`, whose None leaves count. `name` is the argument to blame."""
    scopes, paths = list(scopes), list(by_path(tree))
    found = {path: (structure_of(None), range(i, i + 1)) for i, path in enumerate(paths)}
    # One cut finds any number of subtrees, unless they nest, as those of two partitions can.
    for depth in {len(scope.path) for scope in scopes if scope.path not in found}:
        entries = {scope.path: scope for scope in scopes if len(scope.path) == depth}
        start = 0
        for part in split(entries, tree, name)[0]:
            structure = structure_of(part.subtree)
            found[part.path] = structure, range(start, start + structure.num_leaves)
            start += structure.num_leaves
    spans = []
    for scope in scopes:
        structure, positions = found[scope.path]
        spans.append(Span(structure, positions, [i for i in positions if scope.holds(paths[i])]))
    return spans


def unseen(name: str, path: Path) -> ValueError:
    """The error for a set or a penalty on a part of the tree that its optimizer is not given."""
    return ValueError(
        f"`{name}` names {describe(path)}, but this optimizer is given no parameter there. Under "
        "`optax.partition` or `optax.masked`, pass it to the optimizer that trains that leaf."
    )


def owners(entries: Mapping[Scope, T], tree: PyTree, name: str) -> list[T | None]:
    """The entry that covers each leaf of `tree`, None leaves too, or None."""
    found: list[T | None] = [None] * structure_of(tree).num_leaves
    for entry, span in zip(entries.values(), locate(entries, tree, name), strict=True):
        for i in span.covered:
            found[i] = entry
    return found


def merged(
    earlier: Mapping[Scope, T], more: Mapping[Scope, T], seen: list[Path], name: str
) -> dict[Scope, T]:
    """Adds the entries of a step that sees only some leaves. Projecting twice is no conflict."""
    added = {}
    for scope, entry in more.items() if seen else ():
        narrowed = Scope(scope.path, frozenset(filter(scope.holds, seen)))
        if not narrowed.only:
            raise unseen(name, scope.path)
        for there, other in earlier.items():
            repeated = name == "constraint" and there == narrowed and _same(other, entry)
            if there.meets(narrowed) and not repeated:
                raise ValueError(
                    f"Two steps give {describe(max(there.path, scope.path, key=len))} a `{name}`: "
                    f"{other!r} and {entry!r}. Give it to the last step only."
                )
        added[narrowed] = entry
    return {**earlier, **added}


def _same(first: object, second: object) -> bool:
    (these, structure), (those, other) = flatten(first), flatten(second)
    return structure == other and all(
        x is y or (isinstance(x, float | int) and type(x) is type(y) and x == y)
        for x, y in zip(these, those, strict=True)
    )


def at_rows(
    entries: Mapping[Scope, T], rows: Mapping[Path, Any], gather: Callable[[T, Path, Path], T]
) -> dict[Scope, T]:
    """Gives each leaf in `rows` an entry of its own: `gather(entry, path, path within it)`."""
    split_up = {}
    for scope, entry in entries.items():
        paths = list(filter(scope.holds, rows))
        if scope.path not in paths:
            split_up[scope._replace(without=scope.without.union(paths))] = entry
        split_up |= {Scope(path): gather(entry, path, path[len(scope.path) :]) for path in paths}
    return split_up
