"""Checks what `minimize` says of its own results."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np

import adagrad_jax as aj
from adagrad_jax._precision import enable_x64

REFERENCE_ERROR = 1e-7  # Clarabel's tolerances, with a margin


def stationarity(problem, result, tol):
    """The norm of the Lagrangian's gradient that the set and the penalty leave, in float64."""
    with enable_x64():
        x = jnp.asarray(result.params, float)
        step = 1e-4 * max(float(jnp.abs(x).max()), 1e-6) / tol
        return float(_residual(problem.family, x, *problem.arrays()[1:], result.multipliers, step))


@functools.partial(jax.jit, static_argnums=0)
def _residual(family, x, k, data, multipliers, step):
    options = family.options(k, data)

    def lagrangian(x):
        values = [options[name](x) for name in ("inequalities", "equalities") if name in options]
        pairs = zip(jax.tree.leaves(multipliers), jax.tree.leaves(values), strict=True)
        return family(x, data) + sum(jnp.sum(m * v) for m, v in pairs)

    regulariser = aj.geometry.Regulariser(options.get("constraint"), options.get("penalty"))
    return (
        jnp.linalg.norm(x - regulariser.prox(x - step * jax.grad(lagrangian)(x), None, step)) / step
    )


class Audit:
    """Holds every gap and every "converged" against CVXPY and against a float64 gradient."""

    def __init__(self):
        self.claims, self.gaps, self.false_claims, self.low_gaps = 0, 0, 0, 0

    def __call__(self, problem, result, tol):
        excess, violation = problem.measure(result.params)
        excess -= REFERENCE_ERROR * max(problem.least, 1)
        low = result.gap is not None and result.gap < excess
        wrong = False
        if result.converged:
            rounding = 64 * np.finfo(result.params.dtype).eps * max(problem.k, 1)
            wrong = violation > rounding + (0 if result.multipliers is None else tol)
            if result.gap is not None:
                wrong |= excess > tol
            elif excess > 0:  # `tol` bounds each entry of a gradient that has been rounded
                wrong |= stationarity(problem, result, tol) > 2 * len(result.params) ** 0.5 * tol
        self.claims += bool(result.converged)
        self.gaps += result.gap is not None
        self.false_claims += bool(wrong)
        self.low_gaps += low
        if wrong or low:
            print(f"  Wrong: {problem.name}, {result.params.dtype}, {tol=:g}", file=sys.stderr)
