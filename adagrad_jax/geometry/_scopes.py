"""Which leaves a set or a penalty covers."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from adagrad_jax._trees import Path, PyTree, by_path, covers, describe, overlap, split, structure_of


class Scope(NamedTuple):
    """The subtree at `path`, or only some of its leaves, given by their whole paths."""

    path: Path
    only: tuple[Path, ...] | None = None

    def holds(self, leaf: Path) -> bool:
        """Whether the leaf at a path is covered."""
        return covers(self.path, leaf) and (self.only is None or leaf in self.only)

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

    def subtree(self, leaves: list[Any]) -> PyTree:
        """The subtree of a flattened tree, with None for each leaf that is not covered."""
        covered = set(self.covered)
        return self.structure.unflatten(leaves[i] if i in covered else None for i in self.positions)

    def spread(self, values: Iterable[Any], leaves: list[Any]) -> None:
        """Writes a value for each leaf of the subtree into `leaves`, where it is covered."""
        covered = set(self.covered)
        for i, value in zip(self.positions, values, strict=True):
            if i in covered:
                leaves[i] = value


def locate(scopes: Iterable[Scope], tree: PyTree, name: str) -> list[Span]:
    """Finds each scope in `tree`, whose None leaves count. `name` is the argument to blame."""
    scopes, paths = list(scopes), list(by_path(tree))
    found: dict[Path, tuple[Any, range]] = {}
    # One cut finds any number of subtrees, unless they nest, as those of two partitions can.
    for depth in {len(scope.path) for scope in scopes}:
        entries = {scope.path: scope for scope in scopes if len(scope.path) == depth}
        start = 0
        for part in split(entries, tree, name)[0]:
            structure = structure_of(part.subtree)
            found[part.path] = structure, range(start, start + structure.num_leaves)
            start += structure.num_leaves
    spans = []
    for scope in scopes:
        structure, positions = found[scope.path]
        only = None if scope.only is None else set(scope.only)
        covered = [i for i in positions if only is None or paths[i] in only]
        spans.append(Span(structure, positions, covered))
    return spans


def unseen(name: str, path: Path) -> ValueError:
    """The error for a set or a penalty on a part of the tree that its optimizer is not given."""
    return ValueError(
        f"`{name}` names {describe(path)}, but this optimizer is given no parameter there. Under "
        "`optax.partition` or `optax.masked`, pass it to the optimizer that trains that leaf."
    )
