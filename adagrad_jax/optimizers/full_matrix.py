"""Full-matrix AdaGrad, in blocks."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from adagrad_jax._checks import check_count, check_nonnegative
from adagrad_jax._numerics import divide, is_inexact, real_like, working_dtype
from adagrad_jax._sharding import placed_like, replicated
from adagrad_jax._trees import PyTree, by_path, describe, flatten, nodes_at_leaves, structure_of
from adagrad_jax._vectors import Leaves, cut
from adagrad_jax.optimizers._method import method
from adagrad_jax.primitives.preconditioning import scale
from adagrad_jax.sets import Affine, ConvexSet, Halfspace, Hyperplane, L2Ball, Product
from adagrad_jax.stepping.apply import Context, Proposal, Rule, step

BLOCK_SIZE = 256
MAX_STATE_BYTES = 2**30

Blocks = tuple[Array, ...]
"""Square matrices for one leaf: a stack for its full blocks, and one for what is left over."""


class FullMatrixState(NamedTuple):
    """For each leaf, the stacked triangular factors R of its blocks of `sum of g g^T = R^T R`."""

    factors: PyTree


def _stack_shape(size: int, block_size: int) -> tuple[int, int, int]:
    width = min(size, block_size)
    return -(-size // block_size), width, width


def _unstack(stack: Array, size: int) -> Blocks:
    """A leaf's blocks. A short last one takes up the top left corner of its place in the stack."""
    full, rest = divmod(size, stack.shape[1])
    return (stack[:full], stack[full:, :rest, :rest]) if rest else (stack,)


def _restack(blocks: Leaves) -> Array:
    width = blocks[0].shape[1]
    return jnp.concatenate([jnp.pad(b, [(0, 0), *2 * [(0, width - b.shape[1])]]) for b in blocks])


def _in_blocks(x: Array, blocks: Blocks) -> Leaves:
    return cut(replicated(x).ravel(), [jnp.zeros(b.shape[:2], x.dtype) for b in blocks])


def _as_leaf(pieces: Leaves, like: Array) -> Array:
    flat = jnp.concatenate([piece.ravel() for piece in pieces])
    return placed_like(flat.reshape(like.shape), like)


def _rotate(x: Array, bases: Blocks, back: bool = False) -> Array:
    """`x` in the coordinates of the metric's eigenvectors, or back from them."""
    if not x.size:
        return x
    product = "bji,bj->bi" if back else "bij,bj->bi"
    pairs = zip(bases, _in_blocks(x, bases), strict=True)
    return _as_leaf([jnp.einsum(product, *pair, precision="highest") for pair in pairs], x)


def _decompose(rows: Array) -> tuple[Array, Array, Array]:
    """The triangular factor of `rows^T rows`, its singular values (NaN on overflow) and vectors."""
    factor = jnp.linalg.qr(rows, mode="r")
    finite = jnp.isfinite(factor).all()
    _, values, basis = jnp.linalg.svd(jnp.where(finite, factor, 0))
    return factor, jnp.where(finite, values, jnp.nan), basis


@jax.jit
def _absorb(g: Array, stack: Array, eps: Array) -> tuple[Array, Array, Blocks, Array]:
    """Adds `g g^T`. Returns `B^-1 g`, the eigenvalues and eigenvectors of B, and the factors.

    Updating a factor keeps the root's eigenvalues accurate to rounding. Forming the sum itself
    would lose, in float32, all that are under a three-thousandth of the largest.
    """
    if not g.size:
        return g, g, (), stack
    factors, grown, bases, metric, gains = _unstack(stack, g.size), [], [], [], []
    for factor, piece in zip(factors, _in_blocks(g, factors), strict=True):
        # On a CPU, batched decompositions of several leaves can deadlock XLA's thread pool.
        factor, values, basis = lax.platform_dependent(
            jnp.concatenate([factor, piece[:, None]], axis=1),
            cpu=functools.partial(lax.map, _decompose),
            default=jax.vmap(_decompose),
        )
        floored = jnp.maximum(values, 64 * jnp.finfo(g.dtype).eps * values[:, :1])
        weights = floored + real_like(eps, g)
        # Below the floor an eigenvector is mostly rounding, so the gradient along it is damped.
        gains.append(divide(jnp.minimum(divide(values, floored), 1), weights))
        grown.append(factor)
        bases.append(basis)
        metric.append(weights)
    direction = _rotate(_rotate(g, tuple(bases)) * _as_leaf(gains, g), tuple(bases), back=True)
    return direction, _as_leaf(metric, g), tuple(bases), _restack(grown)


def _project(the_set: ConvexSet, point: PyTree, metric: PyTree, bases: PyTree) -> PyTree:
    """In the eigenvectors' coordinates the metric is diagonal, and the set is of the same kind."""
    ys, structure = flatten(point, is_leaf=None)
    blocks = structure.flatten_up_to(bases)

    def rotate(leaves: Leaves, back: bool = False) -> Leaves:
        return [_rotate(x, b, back) for x, b in zip(leaves, blocks, strict=True)]

    if isinstance(the_set, Hyperplane | Halfspace):
        normal, offset = the_set.equation(ys)
        the_set = type(the_set)(rotate(normal), offset)
    elif isinstance(the_set, Affine):
        rows = jax.vmap(rotate)(cut(the_set.matrix, ys))
        matrix = jnp.concatenate([replicated(a).reshape(len(a), -1) for a in rows], axis=1)
        the_set = Affine(matrix, the_set.offset)
    return structure.unflatten(rotate(the_set.project(rotate(ys), jax.tree.leaves(metric)), True))


@method
def full_matrix_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    eps: float = 1e-10,
    *,
    block_size: int | None = None,
    max_state_bytes: int | None = None,
    constraint: PyTree = None,
) -> optax.GradientTransformationExtraArgs:
    """Full-matrix AdaGrad (Duchi, Hazan and Singer, 2011), which also undoes correlations.

        B = sqrtm(sum of g g^T) + eps I
        x = project(x - a B^-1 g, metric=B)

    Each leaf is flattened and cut into blocks, and B is block diagonal. For n parameters in blocks
    of b, the state holds `n b` numbers and a step costs O(n b^2). Blocks cut across a sharded leaf,
    so each step gathers it, and the state is whole on every device.

    Args:
        learning_rate: The step size a, or a schedule.
        eps: Added to the eigenvalues of the root.
        block_size: The widest block; 256 if None.
        max_state_bytes: `init` refuses a larger state; 1 GiB if None. A step needs about six
            times the state's memory.
        constraint: `L2Ball`, `Hyperplane`, `Halfspace` or `Affine` without `axis`, or a tree prefix
            of those. Other sets have no exact projection in a full metric short of a QP solver.

    Examples:
        >>> tx = aj.full_matrix_adagrad(1.0)
        >>> tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))[0]
        Array([-0.6, -0.8], dtype=float32)
    """
    width = BLOCK_SIZE if block_size is None else block_size
    limit = MAX_STATE_BYTES if max_state_bytes is None else max_state_bytes
    check_nonnegative("eps", eps)
    check_count("block_size", width)
    check_count("max_state_bytes", limit)
    for the_set in Product(constraint).sets.values():
        if (
            not isinstance(the_set, L2Ball | Hyperplane | Halfspace | Affine)
            or the_set.axis is not None
        ):
            raise ValueError(
                f"`full_matrix_adagrad` cannot project exactly on {the_set!r}. It takes L2Ball, "
                "Hyperplane, Halfspace and Affine without `axis`. `accelerated_adagrad` takes "
                "any set."
            )

    def propose(grads: PyTree, state: FullMatrixState, now: Context) -> tuple[Proposal, Any]:
        structure = structure_of(grads)
        results = [
            (None, None, None, factors) if g is None else _absorb(g, factors, eps)
            for g, factors in zip(*nodes_at_leaves(grads, grads, state.factors), strict=True)
        ]
        direction, metric, bases, factors = (
            structure.unflatten(result[i] for result in results) for i in range(4)
        )
        move = scale(direction, None, -now.learning_rate)
        if now.constraint.sets:
            move = _constrain(now.constraint, now.point, move, metric, bases)
        return Proposal(move), FullMatrixState(factors)

    rule = Rule(functools.partial(_init, width=width, limit=limit), propose, row_by_row=False)
    return step(rule, learning_rate, constraint=constraint)


def _constrain(sets: Product, point: PyTree, move: PyTree, metric: PyTree, bases: PyTree) -> PyTree:
    """The move to the projection of `point + move`."""
    parts, structure = sets.parts(jax.tree.map(jnp.add, point, move))
    projected = [
        _project(part.value, part.subtree, *rest)
        if part.value and jax.tree.leaves(part.subtree)
        else part.subtree
        for part, *rest in zip(parts, *map(structure.flatten_up_to, (metric, bases)), strict=True)
    ]
    return jax.tree.map(jnp.subtract, structure.unflatten(projected), point)


def _init(params: PyTree, width: int, limit: int) -> FullMatrixState:
    leaves = {path: leaf for path, leaf in by_path(params).items() if is_inexact(leaf)}
    needed = 0
    for path, leaf in leaves.items():
        if jnp.iscomplexobj(leaf):
            raise TypeError(
                f"{describe(path)} is complex; `full_matrix_adagrad` needs real numbers."
            )
        entries = math.prod(_stack_shape(jnp.size(leaf), width))
        needed += entries * working_dtype(leaf).itemsize
    if needed > limit:
        raise ValueError(
            f"Blocks of {width} need {needed / 2**30:.3g} GiB of state, over the limit of "
            f"{limit / 2**30:.3g} GiB. Lower `block_size`, or raise `max_state_bytes`."
        )

    def stack(leaf: Any) -> Array | None:
        shape = _stack_shape(jnp.size(leaf), width)
        return jnp.zeros(shape, working_dtype(leaf)) if is_inexact(leaf) else None

    return FullMatrixState(jax.tree.map(stack, params))
