"""A BFGS model of the loss, and the proximal step that minimises it.

The inverse Hessian is `H = V^T D^-1 V + T^T T` with `V = I - Y^T T`. That is L-BFGS's matrix, with
the two-loop recursion multiplied out, so that the diagonal D can be measured anew at every step.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from adagrad_jax.solve._branches import when

Prox = Callable[[Array, Array], Array]
"""The proximal step from a vector, in a diagonal metric."""

_FLOOR = 1e-12  # of a coordinate's measured curvature, relative to the largest
_TRUST = 0.75  # the power of that curvature in the metric: 1 believes it, and 0 ignores it
_BOLDNESS = 0.6  # the metric's scale, from the higher secant estimate at 0 to the lower at 1
_NEWTON_STEPS = 4


class Curvature(NamedTuple):
    """What steps, and the changes of the gradient along them, have shown of the Hessian.

    Attributes:
        pairs: How many have been taken in.
        steps: T, whose rows are the steps, each made conjugate to the later ones.
        changes: Y, whose rows are the changes. Each pair is scaled to an inner product of 1.
        squares: The sum of the squared changes: for n conjugate steps, the Hessian's diagonal.
        metric: D.
    """

    pairs: Array
    steps: Array
    changes: Array
    squares: Array
    metric: Array


def start(x: Array, memory: int) -> Curvature:
    """A model that knows nothing, with room for `memory` pairs."""
    rows = jnp.zeros((memory, x.size), x.dtype)
    return Curvature(jnp.zeros((), jnp.int32), rows, rows, jnp.zeros_like(x), jnp.ones_like(x))


def shape_of(squares: Array) -> Array:
    """The metric's proportions, with a largest entry of 1."""
    top = jnp.max(squares)
    return jnp.where(top > 0, jnp.maximum(squares / top, _FLOOR) ** _TRUST, 1)


def forget(model: Curvature, grad: Array, probe: Array) -> Curvature:
    """The model without its pairs, whose next step moves a coordinate by about `probe`."""
    shape = shape_of(model.squares)
    size = jnp.max(jnp.abs(grad) / shape)
    blank = jnp.zeros_like(model.steps)
    metric = shape * (jnp.where(size > 0, size, 1) / probe)
    return Curvature(0 * model.pairs, blank, blank, model.squares, metric)


def learn(model: Curvature, step: Array, change: Array, usable: Array) -> Curvature:
    """Takes in a pair in place of the oldest, if it is `usable`."""
    root = jnp.sqrt(jnp.sum(step * change))
    s, y = step / root, change / root
    squares = model.squares + y * y
    shape = shape_of(squares)
    high, low = jnp.sum(y * y / shape), 1 / jnp.sum(s * s * shape)
    metric = shape * (high * (low / high) ** _BOLDNESS)
    usable &= jnp.all(jnp.isfinite(metric) & (metric > 0))
    s, y = jnp.where(usable, s, 0), jnp.where(usable, y, 0)
    memory = len(model.steps)
    oldest = usable & (jnp.arange(memory, dtype=jnp.int32) == model.pairs % memory)
    conjugate = model.steps - jnp.outer(_product(model.steps, y), s)
    return Curvature(
        model.pairs + usable.astype(jnp.int32),
        jnp.where(oldest[:, None], s[None], conjugate),
        jnp.where(oldest[:, None], y[None], model.changes),
        jnp.where(usable, squares, model.squares),
        jnp.where(usable, metric, model.metric),
    )


def _product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")


def _solve(matrix: Array, vector: Array) -> Array:
    """Eliminates on the augmented matrix, which spares `linalg.solve`'s loop over the pivots."""
    upper = lax.linalg.lu(jnp.concatenate([matrix, vector[:, None]], axis=1))[0]
    return lax.linalg.triangular_solve(upper[:, :-1], upper[:, -1:], left_side=True)[:, 0]


def _inverse_times(model: Curvature, vector: Array) -> Array:
    along = _product(model.steps, vector)
    rest = (vector - _product(along, model.changes)) / model.metric
    return rest + _product(along - _product(model.changes, rest), model.steps)


def _newton_solver(model: Curvature, root: Array) -> Callable[[Callable, Array], Array]:
    """Solves `(I + (H - I) N) d = r`, for a symmetric map N, in coordinates in which D is I."""
    t, y = model.steps * root[None], model.changes / root[None]
    memory, size = t.shape
    eye = jnp.eye(min(size, 2 * memory), dtype=t.dtype)
    if size <= 2 * memory:
        v = jnp.concatenate([eye - _product(y.T, t), t])
        excess = _product(v.T, v) - eye
        return lambda normal, r: _solve(eye + jax.vmap(normal)(excess), r)

    # H - I is `left.T @ right`, so Woodbury's identity applies.
    left = jnp.concatenate([_product(_product(y, y.T), t) + t - y, -t])
    right = jnp.concatenate([t, y])

    def solve(normal: Callable[[Array], Array], r: Array) -> Array:
        rows = jax.vmap(normal)(right)
        weights = _solve(eye + _product(rows, left.T), _product(rows, r))
        return r - _product(weights, left)

    return solve


def minimiser(model: Curvature, x: Array, grad: Array, prox: Prox | None) -> tuple[Array, Array]:
    """Where the model plus the regulariser is least, and the objective's slope on the way there.

    For any u, `z = prox(u)` is feasible and `v = D (u - z)` is a subgradient of the regulariser at
    z. The minimiser has `z - x + H (grad + v) = 0`. Newton's method solves that for u, starting
    from the proximal gradient step, and needs only the derivative of `prox`. Where a step is
    returned unfinished, it still goes downhill: `<grad + v, z - x>` bounds the slope from above.
    """
    if prox is None:
        move = -_inverse_times(model, grad)
        return x + move, jnp.sum(grad * move)
    metric, root = model.metric, jnp.sqrt(model.metric)
    solve = _newton_solver(model, root)

    def refine(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        count, u, target, slope = carry
        z, tangent = jax.linearize(lambda u: prox(u, metric), u)
        force = grad + metric * (u - z)
        move, residual = root * (z - x), root * (z - x + _inverse_times(model, force))
        found, error, length = jnp.sum(force * (z - x)), jnp.sum(residual**2), jnp.sum(move**2)
        last = (count == _NEWTON_STEPS) | ((count > 0) & ~(error > 1e-4 * length))

        def newton(u: Array) -> Array:
            return u - solve(lambda v: v - root * tangent(v / root), residual) / root

        u = when(~last, newton, u)
        count = jnp.where(last, -1, count + 1)
        return count, u, jnp.where(found < 0, z, target), jnp.where(found < 0, found, slope)

    first = jnp.zeros((), jnp.int32), x - grad / metric, x, jnp.zeros((), x.dtype)
    return lax.while_loop(lambda carry: carry[0] >= 0, refine, first)[2:]
