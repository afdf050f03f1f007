"""A system of linear equations."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from adagrad_jax._checks import is_concrete
from adagrad_jax._numerics import divide, square_root
from adagrad_jax._trees import pytree_dataclass
from adagrad_jax._vectors import Leaves, cut, dot
from adagrad_jax.sets.base import Axis, ConvexSet
from adagrad_jax.sets.plane import is_negligible


@pytree_dataclass("axis")
@dataclasses.dataclass(frozen=True)
class Affine(ConvexSet):
    """The set `matrix @ x = offset`, where x lists a tree's entries in the order of its leaves.

    With `w = b^(-1/2)`, y projects to `y - w * lstsq(matrix * w, matrix @ y - offset)`.
    A projection costs O(k^2 n) for k equations in n unknowns.

    Args:
        matrix: Shape (k, n). Redundant equations are dropped when the set is built; a traced
            matrix must have independent rows.
        offset: Shape (k,), or a number.
        axis: See `ConvexSet`.

    Examples:
        >>> line = aj.sets.Affine(jnp.array([[1.0, 1.0]]), jnp.array([2.0]))
        >>> line.project(jnp.zeros(2))
        Array([1., 1.], dtype=float32)
    """

    matrix: Any
    offset: Any
    axis: Axis = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        xp: Any = np if is_concrete(self.matrix, self.offset) else jnp
        matrix, offset = xp.asarray(self.matrix), xp.asarray(self.offset)
        if matrix.ndim != 2 or offset.shape not in ((), matrix.shape[:1]):
            raise ValueError(
                f"`matrix` has shape {matrix.shape} and `offset` {offset.shape}; "
                "pass shapes (k, n) and (k,)."
            )
        offset = xp.broadcast_to(offset, matrix.shape[:1])
        if xp is np:
            matrix, offset = _independent_equations(matrix, offset)
        vars(self).update(matrix=matrix, offset=offset)

    def _check_size(self, size: int) -> None:
        if size != self.matrix.shape[1]:
            raise ValueError(
                f"`matrix` has {self.matrix.shape[1]} columns, but the point has {size} entries."
            )

    def _project_leaves(self, ys: Leaves, metric: Leaves) -> Leaves:
        rows, offset = cut(self.matrix, ys), jnp.asarray(self.offset, ys[0].dtype)
        scales = [lax.rsqrt(b) + jnp.zeros_like(y) for y, b in zip(ys, metric, strict=True)]
        basis, triangle = _orthonormalise([a * w[None] for a, w in zip(rows, scales, strict=True)])
        for _ in range(3):  # later passes remove the residual that rounding left
            amounts = solve_triangular(triangle, _apply(rows, ys) - offset, lower=True)
            moves = _combine(basis, amounts)
            ys = [y - w * move for y, w, move in zip(ys, scales, moves, strict=True)]
        return ys

    def _support_leaves(self, directions: Leaves) -> Array:
        rows = cut(self.matrix, directions)
        rows = [a + jnp.zeros_like(d)[None] for a, d in zip(rows, directions, strict=True)]
        basis, triangle = _orthonormalise(rows)
        rest, amounts = _remove_span(basis, directions)
        nearest = solve_triangular(triangle, jnp.asarray(self.offset, amounts.dtype), lower=True)
        return jnp.where(is_negligible(rest, directions), jnp.sum(amounts * nearest), jnp.inf)

    def _diameters_leaves(self, like: Leaves) -> tuple[Any, Any]:
        equations, unknowns = self.matrix.shape
        return (math.inf, math.inf) if equations < unknowns else (0, 0)


def _independent_equations(matrix: np.ndarray, offset: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A largest independent subset of the equations, each scaled to a largest entry of 1."""
    if not (np.isfinite(matrix).all() and np.isfinite(offset).all() and matrix.any()):
        raise ValueError("`matrix` and `offset` must be finite, and `matrix` not all zero.")
    single = np.float32 in (matrix.dtype, offset.dtype)
    eps = float(np.finfo(np.float32 if single else np.float64).eps)
    scale = np.abs(matrix).max(axis=1).astype(float)
    scale[scale == 0] = 1
    matrix, offset = matrix / scale[:, None], offset / scale
    triangle, order = scipy.linalg.qr(matrix.T, mode="r", pivoting=True)
    pivots = np.abs(np.diag(triangle))
    keep = np.sort(order[: np.sum(pivots > 16 * eps * len(matrix) ** 0.5 * pivots[0])])
    if len(keep) < len(matrix):
        x = np.linalg.lstsq(matrix[keep], offset[keep])[0]
        if np.any(np.abs(matrix @ x - offset) > eps**0.5 * np.abs(offset).max()):
            raise ValueError("The equations `matrix @ x = offset` conflict, so the set is empty.")
    return matrix[keep], offset[keep]


def _apply(rows: Leaves, vector: Leaves) -> Array:
    """The product of a matrix, held as one block of columns a leaf, with a vector."""
    blocks = zip(rows, vector, strict=True)
    return jnp.asarray(sum(jnp.sum(a * v[None], axis=tuple(range(1, a.ndim))) for a, v in blocks))


def _combine(rows: Leaves, amounts: Array) -> Leaves:
    """The product of the matrix's transpose with a vector."""
    return [jnp.sum(a * jnp.expand_dims(amounts, range(1, a.ndim)), axis=0) for a in rows]


def _remove_span(basis: Leaves, vector: Leaves) -> tuple[Leaves, Array]:
    """What is left of `vector` outside an orthonormal basis, and its coordinates inside."""
    coordinates = jnp.zeros(len(basis[0]), vector[0].dtype)
    for _ in range(2):  # one pass loses orthogonality when the vector is nearly in the span
        amounts = _apply(basis, vector)
        vector = [v - part for v, part in zip(vector, _combine(basis, amounts), strict=True)]
        coordinates += amounts
    return vector, coordinates


def _orthonormalise(rows: Leaves) -> tuple[Leaves, Array]:
    """Factors `rows = triangle @ basis` by Gram-Schmidt.

    The normal equations would square the condition number, and a library QR would gather
    sharded columns on one device.
    """

    def add(basis: Leaves, item: tuple[Array, Leaves]) -> tuple[Leaves, Array]:
        i, row = item
        rest, coordinates = _remove_span(basis, row)
        length = square_root(dot(rest, rest))
        basis = [
            lax.dynamic_update_index_in_dim(q, divide(r, length), i, 0)
            for q, r in zip(basis, rest, strict=True)
        ]
        return basis, coordinates.at[i].set(length)

    return lax.scan(add, [jnp.zeros_like(a) for a in rows], (jnp.arange(len(rows[0])), rows))
