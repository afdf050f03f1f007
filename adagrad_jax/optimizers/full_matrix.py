"""Full-matrix AdaGrad, in blocks."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from adagrad_jax._checks import check_count, check_nonnegative
from adagrad_jax._numerics import divide, is_inexact, real_like, working_dtype
from adagrad_jax._reuse import bind
from adagrad_jax._sharding import placed_like, replicated
from adagrad_jax._trees import PyTree, by_path, describe, nodes_at_leaves, structure_of
from adagrad_jax._vectors import Leaves, cut
from adagrad_jax.geometry import Basis, Metric, Regulariser
from adagrad_jax.stepping import Context, Proposal, Rule, step
from adagrad_jax.stepping.leafwise import ScalarOrSchedule, squarable
from adagrad_jax.stepping.transformation import Transformation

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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Eigenvectors(Basis):
    """The eigenvectors of each of a leaf's blocks, as the rows of a matrix."""

    blocks: Blocks

    def into(self, x: Array) -> Array:
        return self._multiply("bij,bj->bi", x)

    def back(self, x: Array) -> Array:
        return self._multiply("bji,bj->bi", x)

    def _multiply(self, product: str, x: Array) -> Array:
        pairs = zip(self.blocks, _in_blocks(x, self.blocks), strict=True)
        return _as_leaf([jnp.einsum(product, *pair, precision="highest") for pair in pairs], x)


@jax.custom_jvp
def _decompose(rows: Array) -> tuple[Array, Array, Array]:
    """The triangular factor of `rows^T rows`, its singular values (NaN on overflow) and vectors."""
    factor = jnp.linalg.qr(rows, mode="r")
    finite = jnp.isfinite(factor).all()
    _, values, basis = jnp.linalg.svd(jnp.where(finite, factor, 0))
    return factor, jnp.where(finite, values, jnp.nan), basis


@_decompose.defjvp
def _no_derivative(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        "`full_matrix_adagrad` cannot be differentiated in its gradients: its metric starts "
        "singular, where a matrix root has no derivative. Use a diagonal method such as `adagrad`."
    )


@jax.jit
def _absorb(g: Array, stack: Array, eps: Array) -> tuple[Array, Array, Basis | None, Array]:
    """Adds `g g^T`. Returns `B^-1 g`, the eigenvalues and eigenvectors of B, and the factors.

    Updating a factor keeps the root's eigenvalues accurate to rounding. Forming the sum itself
    would lose, in float32, all that are under a three-thousandth of the largest.
    """
    if not g.size:
        return g, g, None, stack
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
        gains.append(divide(jnp.minimum(divide(values, floored), 1) ** 4, weights))
        grown.append(factor)
        bases.append(basis)
        metric.append(weights)
    vectors = _Eigenvectors(tuple(bases))
    direction = vectors.back(vectors.into(g) * _as_leaf(gains, g))
    return direction, _as_leaf(metric, g), vectors, _restack(grown)


def full_matrix_adagrad(
    learning_rate: ScalarOrSchedule,
    eps: ArrayLike = 1e-10,
    *,
    block_size: int | None = None,
    max_state_bytes: int | None = None,
    constraint: PyTree = None,
) -> Transformation:
    """Full-matrix AdaGrad, which also undoes correlations.

        B = sqrtm(sum of g g^T) + eps I
        x = project(x - a B^-1 g, metric=B)

    It is that of [Duchi, Hazan and Singer, 2011](https://jmlr.org/papers/v12/duchi11a.html).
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
    Regulariser(constraint).check_in_basis("full_matrix_adagrad")
    rule = Rule(bind(_init, options=(width, limit)), bind(_propose, eps))
    return step(rule, learning_rate, constraint=constraint)


def _propose(
    eps: ArrayLike, grads: PyTree, state: FullMatrixState, now: Context
) -> tuple[Proposal, FullMatrixState]:
    results = [
        (None, None, None, factors) if g is None else _absorb(g, factors, eps)
        for g, factors in zip(*nodes_at_leaves(grads, squarable(grads), state.factors), strict=True)
    ]
    direction, weights, bases, factors = (
        structure_of(grads).unflatten(result[i] for result in results) for i in range(4)
    )
    move = Metric().scale(direction, -now.learning_rate)
    return Proposal(move, Metric(weights, bases)), FullMatrixState(factors)


def _init(width: int, limit: int, params: PyTree) -> FullMatrixState:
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
