"""Derivatives of a solution, from the equation that it satisfies and not from the steps to it.

With w the parameters and multipliers, G the Lagrangian's gradient in the first and minus that in
the second, and any diagonal metric D, a solution has `w = prox(w - G(w) / D)`. For P the derivative
of that `prox` and K that of G, a change of the problem therefore moves it by dw, where

    (I - P + P K / D) dw  =  the change of `prox(w - G(w) / D)` at fixed w.

The optimal value needs no such solve: by the envelope theorem, it changes as the Lagrangian does.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import jax.scipy.sparse.linalg
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from adagrad_jax._numerics import is_inexact
from adagrad_jax._reuse import Compiled
from adagrad_jax._trees import PyTree, flatten
from adagrad_jax.solve._flat import largest, probes, ravel, unravel
from adagrad_jax.solve._problem import Problem
from adagrad_jax.solve.result import Multipliers

Linear = Callable[[Array], Array]

_DENSE = 1000  # the most unknowns for which the system is factorised


class Solution(NamedTuple):
    """What a solve found. `others` depend on its steps, so they have no derivative."""

    params: PyTree
    multipliers: Multipliers | None
    loss: Any
    others: PyTree


class _Conditions:
    """The conditions of optimality, as functions of the vector w and of the problem."""

    def __init__(self, solution: Solution, model_state: PyTree) -> None:
        self.params, self.model_state = solution.params, model_state
        x = ravel(solution.params)
        duals = (
            [] if solution.multipliers is None else [ravel(solution.multipliers).astype(x.dtype)]
        )
        self.size, self.point = x.size, jnp.concatenate([x, *duals])

    def _params(self, w: Array) -> PyTree:
        return unravel(w[: self.size], self.params)

    def lagrangian(self, w: Array, problem: Problem) -> Array:
        value = problem.objective.value(self._params(w), self.model_state).astype(w.dtype)
        if problem.constraints is None:
            return value
        values = problem.constraints(self._params(w), self.model_state)
        return value + jnp.sum(w[self.size :] * values)

    def field(self, w: Array, problem: Problem) -> Array:
        grad = jax.grad(self.lagrangian)(w, problem)
        return jnp.where(np.arange(w.size) < self.size, grad, -grad)

    def prox(self, u: Array, metric: Array, problem: Problem) -> Array:
        x, y = (
            ravel(problem.regulariser.prox(self._params(u), self._params(metric))),
            u[self.size :],
        )
        if problem.constraints is not None:
            y = jnp.where(problem.constraints.is_equality | (y > 0), y, 0)
        return jnp.concatenate([x, y])

    def envelope(self, u: Array, metric: Array, problem: Problem) -> Array:
        """Moreau's envelope, which changes with the sets and penalties as the optimum does."""
        z = self.prox(u, metric, problem)
        return problem.with_penalty(jnp.sum(metric * (z - u) ** 2) / 2, self._params(z))


def _balancing_metric(jacobian: Linear, rows: Array, flat: Array) -> Array:
    """A metric in which the rows of K have length 1 (Ruiz), with `flat` for those that are zero."""

    def balance(_: int, metric: Array) -> Array:
        root = jnp.sqrt(metric)
        images = jax.vmap(lambda row: jacobian(row / root) / root)(rows)
        lengths = jnp.sqrt(jnp.sum(images**2, axis=0))
        return jnp.where(lengths > 0, metric * lengths, metric)

    return lax.fori_loop(0, 5, balance, jnp.full(rows.shape[1], flat))


def _solver(system: Linear, size: int, dtype: jnp.dtype) -> Linear:
    """The inverse of a linear map, which gives NaN unless it finds a solution.

    A singular map will do if the right side is in its range, as with redundant constraints.
    """
    eps = float(jnp.finfo(dtype).eps)
    if size <= _DENSE:
        matrix = jax.vmap(system, out_axes=1)(jnp.eye(size, dtype=dtype))
        shifted = lax.stop_gradient(matrix) + 4 * eps * jnp.eye(size, dtype=dtype)
        factors, system = jax.scipy.linalg.lu_factor(shifted), functools.partial(jnp.matmul, matrix)

    def solve(transposed: int, matvec: Linear, b: Array) -> Array:
        def refine(_: int, x: Array) -> Array:
            return x + jax.scipy.linalg.lu_solve(factors, b - matvec(x), transposed)

        if size <= _DENSE:
            x = lax.fori_loop(0, 3, refine, jnp.zeros_like(b))
        else:
            options: Any = {"restart": 100, "maxiter": 20, "solve_method": "incremental"}
            x = jax.scipy.sparse.linalg.gmres(matvec, b, tol=eps**0.7, **options)[0]
        solved = jnp.linalg.norm(b - matvec(x)) <= eps**0.3 * jnp.linalg.norm(b)
        return jnp.where(solved, x, jnp.nan)

    solves = functools.partial(solve, 0), functools.partial(solve, 1)
    return lambda b: lax.custom_linear_solve(system, b, *solves)


def _undefined_unless(sound: Any, change: Array, like: Array) -> Array:
    """A tangent that is zero if `sound`, and otherwise NaN wherever it is used."""
    return lax.custom_linear_solve(
        lambda x: x,
        jnp.broadcast_to(change.astype(like.dtype), like.shape),
        solve=lambda _, b: jnp.where(sound, jnp.zeros_like(b), jnp.nan),
        transpose_solve=lambda _, b: jnp.where(sound | (b == 0), jnp.zeros_like(b), jnp.nan),
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attach(
    is_certified: bool, problem: Problem, solution: Solution, model_state: PyTree, sound: Array
) -> Solution:
    return solution


@jax.default_matmul_precision("highest")
def _attach_jvp(is_certified: bool, primals: Any, tangents: Any) -> tuple[Solution, Solution]:
    problem, _, model_state, sound = primals
    solution = _attach(is_certified, *primals)
    if any(x.dtype not in (jnp.float32, jnp.float64) for x in jax.tree.leaves(solution.params)):
        raise TypeError("To differentiate a solve, every parameter must be float32 or float64.")
    leaves, structure = flatten(problem, None)
    changes = {
        i: change
        for i, change in enumerate(jax.tree.leaves(tangents[0]))
        if not isinstance(change, SymbolicZero) and is_inexact(change)
    }
    at = _Conditions(solution, model_state)
    w = at.point

    field, jacobian = jax.linearize(lambda w: at.field(w, problem), w)
    rows = probes(w.size, 8, w.dtype) / 8**0.5
    if w.size <= _DENSE:
        rows = jnp.eye(w.size, dtype=w.dtype)
        jacobian = functools.partial(jnp.matmul, jax.vmap(jacobian, out_axes=1)(rows))
    flat = largest(field) / largest(w)
    flat = jnp.where((flat > 0) & (flat < jnp.inf), flat, 1)
    metric = lax.stop_gradient(_balancing_metric(jacobian, rows, flat))
    root, u = jnp.sqrt(metric), w - field / metric
    z, along_set = jax.linearize(lambda u: at.prox(u, metric, problem), u)

    def system(v: Array) -> Array:
        return v - root * along_set(v / root) + root * along_set(jacobian(v / root) / metric)

    def moved(varied: dict[int, Array]) -> tuple[Array, Array]:
        now = structure.unflatten(varied.get(i, leaf) for i, leaf in enumerate(leaves))
        value = at.lagrangian(w, now) + at.envelope(u, metric, now)
        return at.prox(w - at.field(w, now) / metric, metric, now), value

    solve = _solver(system, w.size, w.dtype)
    if not is_certified:  # with no `tol`, Newton's step says how far off the point still is
        error = lax.stop_gradient(solve(root * (z - w)) / root)
        sound &= largest(error[: at.size]) <= 1e-3 * largest(solution.params)
    shift, gain = jax.jvp(moved, ({i: leaves[i] for i in changes},), (changes,))[1]
    dw = solve(root * shift) / root
    found = Solution(
        unravel(dw[: at.size], solution.params),
        solution.multipliers and unravel(dw[at.size :], solution.multipliers),
        gain.astype(solution.loss.dtype),
        None,
    )
    change = sum(
        (jnp.sum(c).real.astype(w.dtype) for c in changes.values()), jnp.zeros((), w.dtype)
    )
    found = jax.tree.map(lambda d: d + _undefined_unless(sound, change, d), found)
    others = jax.tree.map(lambda x: _undefined_unless(False, change, x), solution.others)
    return solution, found._replace(others=others)


_attach.defjvp(_attach_jvp, symbolic_zeros=True)


@Compiled
def differentiable(
    problem: Problem, solution: Solution, model_state: PyTree, sound: Array, *, is_certified: bool
) -> Solution:
    """`solution`, with derivatives in the leaves of `problem`: NaN unless it is `sound`."""
    return _attach(is_certified, problem, solution, model_state, sound)
