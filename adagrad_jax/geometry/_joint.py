"""A set together with the penalties on its leaves: the proximal step and the conjugate."""

import jax
import jax.numpy as jnp
from jax import Array

from adagrad_jax._numerics import divide
from adagrad_jax._sharding import replicated
from adagrad_jax._vectors import Leaves, cut
from adagrad_jax.geometry.metric import Basis
from adagrad_jax.penalties import ElasticNet, Penalty
from adagrad_jax.sets import Affine, Box, ConvexSet, Halfspace, Hyperplane, L2Ball


def has_joint_step(the_set: ConvexSet, penalty: Penalty) -> bool:
    """Whether the two have an exact proximal step together."""
    return isinstance(the_set, Box) and isinstance(penalty, ElasticNet)


def turns(the_set: ConvexSet) -> bool:
    """Whether the set is of the same kind in every orthonormal basis."""
    return isinstance(the_set, L2Ball | Hyperplane | Halfspace | Affine) and the_set.axis is None


def project_in_bases(
    the_set: ConvexSet, ys: Leaves, weights: Leaves, bases: list[Basis | None]
) -> Leaves:
    """Projects in the coordinates where the metric is diagonal."""

    def into(leaves: Leaves) -> Leaves:
        return [x if b is None else b.into(x) for x, b in zip(leaves, bases, strict=True)]

    if isinstance(the_set, Hyperplane | Halfspace):
        normal, offset = the_set.equation(ys)
        the_set = type(the_set)(into(normal), offset)
    elif isinstance(the_set, Affine):
        rows = jax.vmap(into)(cut(the_set.matrix, ys))
        matrix = jnp.concatenate([replicated(a).reshape(len(a), -1) for a in rows], axis=1)
        the_set = Affine(matrix, the_set.offset)
    xs = the_set.project(into(ys), weights)
    return [x if b is None else b.back(x) for x, b in zip(xs, bases, strict=True)]


def boxed_conjugate(penalty: Penalty | None, d: Array, lower: Array, upper: Array) -> Array:
    """The largest `<d, x> - penalty(x)` between bounds."""
    if penalty is None:
        return Box(lower, upper).support(d)
    if not isinstance(penalty, ElasticNet):
        return jnp.asarray(jnp.inf, d.dtype)
    l1, l2 = jnp.asarray(penalty.l1, d.dtype), jnp.asarray(penalty.l2, d.dtype)
    excess = jnp.maximum(jnp.abs(d) - l1, 0)
    size = jnp.where((l2 == 0) & (excess > 0), jnp.inf, divide(excess, l2))
    x = jnp.clip(jnp.sign(d) * size, lower, upper)
    return jnp.where(jnp.isinf(x).any(), jnp.inf, jnp.sum(d * x) - penalty.value_leaf(x))
