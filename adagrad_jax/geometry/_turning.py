"""Projections in a metric that is diagonal only in some basis."""

import jax
import jax.numpy as jnp

from adagrad_jax._arguments import for_each_leaf, members
from adagrad_jax._sharding import replicated
from adagrad_jax._trees import PyTree, is_none
from adagrad_jax._vectors import Leaves, cut
from adagrad_jax.geometry.metric import Basis
from adagrad_jax.sets import Affine, ConvexSet, Halfspace, Hyperplane, L2Ball


def turns(the_set: ConvexSet) -> bool:
    """Whether the set is of the same kind in every orthonormal basis."""
    return the_set.is_a(L2Ball, Hyperplane, Halfspace, Affine) and the_set.axis is None


def project(
    the_set: ConvexSet, point: PyTree, weights: Leaves, bases: list[Basis | None]
) -> Leaves:
    """Projects the leaves of `point` in the coordinates where the metric is diagonal."""
    leaves = jax.tree.leaves(point, is_none)
    chosen = members(leaves)
    ys = [leaves[i] for i in chosen]

    def into(leaves: Leaves) -> Leaves:
        return [x if b is None else b.into(x) for x, b in zip(leaves, bases, strict=True)]

    def turned(name: str) -> Leaves:
        values = for_each_leaf(name, getattr(the_set, name), point, None)
        values = [0 if values[i] is None else values[i] for i in chosen]
        pairs = zip(values, ys, strict=True)
        return into([jnp.asarray(v, y.dtype) + jnp.zeros_like(y) for v, y in pairs])

    if isinstance(the_set, Hyperplane | Halfspace):
        kind = Hyperplane if isinstance(the_set, Hyperplane) else Halfspace
        the_set = kind(turned("normal"), the_set.offset)
    elif isinstance(the_set, Affine):
        rows = jax.vmap(into)(cut(the_set.matrix, ys))
        matrix = jnp.concatenate([replicated(a).reshape(len(a), -1) for a in rows], axis=1)
        the_set = Affine(matrix, the_set.offset)
    elif isinstance(the_set, L2Ball) and the_set.center is not None:
        the_set = L2Ball(the_set.radius, center=turned("center"))
    xs = the_set.project(into(ys), weights)
    return [x if b is None else b.back(x) for x, b in zip(xs, bases, strict=True)]
