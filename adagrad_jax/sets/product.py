"""Different sets for different parts of a tree."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from adagrad_jax._numerics import is_inexact, scalar_dtype
from adagrad_jax._trees import Part, Path, PyTree, by_path, describe, split
from adagrad_jax.sets.base import Bounds, ConvexSet, Diameters, combine
from adagrad_jax.sets.box import Box

_FREE = Box(None, None)


@jax.tree_util.register_pytree_node_class
class Product(ConvexSet):
    """A set for each of some subtrees; the rest of the tree is free.

    Optimizers and `minimize` take the tree prefix directly as `constraint`. Build a `Product`
    to project on it or measure it yourself.

    Args:
        sets: A tree prefix of the parameters that holds sets. A key that is None or left out
            is unconstrained. Plain dicts also address Flax's own containers.

    Examples:
        >>> product = aj.sets.Product({"weights": aj.sets.NonNegative()})
        >>> product.project({"bias": jnp.array(-1.0), "weights": jnp.array([-1.0, 2.0])})["weights"]
        Array([0., 2.], dtype=float32)
    """

    def __init__(self, sets: PyTree) -> None:
        self.sets: dict[Path, ConvexSet] = {}
        for path, entry in by_path(sets, lambda node: isinstance(node, ConvexSet)).items():
            if type(entry) is Product:
                self.sets.update({path + rest: inner for rest, inner in entry.sets.items()})
            elif isinstance(entry, ConvexSet):
                self.sets[path] = entry
            else:
                raise TypeError(
                    f"The constraint for {describe(path)} is {entry!r}; "
                    "pass an instance of a set, such as `aj.sets.Simplex()`."
                )

    @classmethod
    def from_paths(cls, sets: dict[Path, ConvexSet]) -> "Product":
        """The product of sets given by the keys that lead to their subtrees."""
        product = cls(None)
        product.sets = sets
        return product

    def tree_flatten(self) -> tuple[Any, Any]:
        """The sets, and their paths."""
        return list(self.sets.values()), tuple(self.sets)

    @classmethod
    def tree_unflatten(cls, paths: Any, sets: Any) -> "Product":
        """The inverse of `tree_flatten`."""
        return cls.from_paths(dict(zip(paths, sets, strict=True)))

    def __repr__(self) -> str:
        return f"Product({ {describe(path): s for path, s in self.sets.items()} })"

    def parts(self, tree: PyTree) -> tuple[list[Part], Any]:
        """The subtrees of `tree`, each with its set or None, and the structure above them."""
        return split(self.sets, tree, "constraint")

    def _factors(self, tree: PyTree) -> list[tuple[ConvexSet, PyTree]]:
        # Beside floating-point leaves, a lone integer leaf is not part of any set.
        parts = self.parts(tree)[0]
        return [(p.value or _FREE, p.subtree) for p in parts if p.value or is_inexact(p.subtree)]

    def check(self, point: PyTree) -> None:
        """Raises if a set cannot hold its subtree."""
        for the_set, part in self._factors(point):
            the_set.check(part)

    def project(self, point: PyTree, metric: PyTree = None) -> PyTree:
        """Projects each subtree on its own set."""
        parts, structure = self.parts(point)
        metrics = [None] * len(parts) if metric is None else structure.flatten_up_to(metric)
        return structure.unflatten(
            part.subtree if part.value is None else part.value.project(part.subtree, weights)
            for part, weights in zip(parts, metrics, strict=True)
        )

    def contains(self, point: PyTree, tol: float | None = None) -> Array:
        """Whether every subtree is in its set."""
        return jnp.array([s.contains(part, tol) for s, part in self._factors(point)], bool).all()

    def support(self, direction: PyTree) -> Array:
        """The sum of the parts' support functions."""
        dtype, factors = scalar_dtype(direction), self._factors(direction)
        return jnp.array([s.support(part).astype(dtype) for s, part in factors], dtype).sum()

    def diameters(self, like: PyTree) -> Diameters:
        """The diameters of the whole; infinite if any part is free."""
        return combine([s.diameters(part) for s, part in self._factors(like)])

    def bounds(self, like: PyTree) -> Bounds:
        """For each leaf, the bounds of the set that covers it."""
        parts = self.parts(like)[0]
        return [pair for part in parts for pair in (part.value or _FREE).bounds(part.subtree)]
