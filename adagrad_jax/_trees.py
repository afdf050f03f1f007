"""Naming the parts of a parameter tree."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import jax
from jax import tree_util

PyTree = Any
Path = tuple[Any, ...]
T = TypeVar("T")


def is_none(node: Any) -> bool:
    """An `is_leaf` that keeps None as a leaf."""
    return node is None


def flatten(tree: PyTree, is_leaf: Callable[[Any], bool] | None = is_none) -> tuple[list[Any], Any]:
    """The leaves of `tree`, by default with None among them, and its structure."""
    return jax.tree.flatten(tree, is_leaf)


def structure_of(tree: PyTree) -> Any:
    """The structure of `tree`, in which None is a leaf."""
    return jax.tree.structure(tree, is_none)


def _plain(path: tree_util.KeyPath) -> Path:
    return tuple(
        getattr(key, "key", getattr(key, "idx", getattr(key, "name", key))) for key in path
    )


def describe(path: Path) -> str:
    """A path as users would index it, for error messages."""
    return "params" + "".join(f"[{key!r}]" for key in path)


def covers(prefix: Path, path: Path) -> bool:
    """Whether `path` lies in the subtree at `prefix`."""
    return path[: len(prefix)] == prefix


def overlap(first: Path, second: Path) -> bool:
    """Whether one of two subtrees contains the other."""
    return covers(first, second) or covers(second, first)


def by_path(tree: PyTree, is_leaf: Callable[[Any], bool] = is_none) -> dict[Path, Any]:
    """The leaves of `tree`, None included, in order and under their keys."""
    return {_plain(path): leaf for path, leaf in jax.tree.flatten_with_path(tree, is_leaf)[0]}


class Part(NamedTuple):
    """A subtree, and what a prefix assigns to it (None for nothing)."""

    path: Path
    value: Any
    subtree: PyTree


def split(entries: dict[Path, Any], tree: PyTree, name: str) -> tuple[list[Part], Any]:
    """Cuts `tree` at the paths of `entries`; returns the parts and the structure above them.

    Matching by keys, not by container types, lets a plain dict address an `nnx.State` or a
    `FrozenDict`, and lets it leave keys out.
    """
    nodes, structure = jax.tree.flatten_with_path(
        tree, lambda path, node: node is None or _plain(path) in entries, is_leaf_takes_path=True
    )
    parts = [Part(path := _plain(key), entries.get(path), node) for key, node in nodes]
    found = {part.path for part in parts}
    for path in entries.keys() - found:
        known = ", ".join(describe(leaf) for leaf in list(by_path(tree))[:6])
        raise ValueError(
            f"`{name}` names {describe(path)}, which does not exist. The leaves include {known}."
        )
    return parts, structure


def entry_of_each_leaf(entries: dict[Path, Any], tree: PyTree, name: str) -> list[Any]:
    """The entry that covers each leaf of `tree` (None leaves too), or None."""
    parts, _ = split(entries, tree, name)
    return [part.value for part in parts for _ in jax.tree.leaves(part.subtree, is_none)]


def select(mask: Any, tree: PyTree, name: str) -> list[Any]:
    """The flag of each leaf, from an Optax-style mask: a prefix of booleans, or a function."""
    flags = entry_of_each_leaf(by_path(mask(tree) if callable(mask) else mask), tree, name)
    return [False if flag is None else flag for flag in flags]


def pytree_dataclass(*static: str) -> Callable[[type[T]], type[T]]:
    """Registers a frozen dataclass as a pytree whose rebuilding skips `__post_init__`."""

    def register(cls: type[T]) -> type[T]:
        dynamic = [f.name for f in dataclasses.fields(cls) if f.name not in static]  # type: ignore[arg-type]

        def flatten(node: T) -> tuple[list[Any], tuple[Any, ...]]:
            return [getattr(node, f) for f in dynamic], tuple(getattr(node, f) for f in static)

        def unflatten(fixed: tuple[Any, ...], children: Any) -> T:
            node = object.__new__(cls)
            vars(node).update(zip((*static, *dynamic), (*fixed, *children), strict=True))
            return node

        tree_util.register_pytree_node(cls, flatten, unflatten)
        return cls

    return register


def nodes_of_type(tree: PyTree, kind: Any) -> list[Any]:
    """The outermost nodes of `tree` that are instances of `kind`."""
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def nodes_at_leaves(like: PyTree, *trees: PyTree) -> list[list[Any]]:
    """Each tree's node at every leaf of `like`. A tree that is None gives None throughout."""
    structure = structure_of(like)
    blank = [None] * structure.num_leaves
    return [blank if tree is None else structure.flatten_up_to(tree) for tree in trees]


def map_nodes(function: Callable[[Any], Any], tree: PyTree, kind: Any) -> PyTree:
    """`tree` with `function` applied, in order, to the outermost instances of `kind`."""

    def is_node(node: Any) -> bool:
        return isinstance(node, kind)

    return jax.tree.map(lambda x: function(x) if is_node(x) else x, tree, is_leaf=is_node)


def replace_nodes(tree: PyTree, kind: Any, replacements: Iterable[Any]) -> PyTree:
    """`tree` with its outermost instances of `kind` replaced, in order."""
    remaining = iter(replacements)
    return map_nodes(lambda _: next(remaining), tree, kind)
