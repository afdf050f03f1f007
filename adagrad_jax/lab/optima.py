"""Reference optima, in float64."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.optimize
import scipy.sparse

import adagrad_jax as aj
from adagrad_jax._precision import enable_x64
from adagrad_jax._trees import PyTree


def least_absolute_deviations(a: np.ndarray, b: np.ndarray) -> float:
    """The least `mean |a x - b|` over the cube [-1, 1]^n, from a linear program."""
    rows, columns = a.shape
    slack = scipy.sparse.eye_array(rows)
    solution = scipy.optimize.linprog(
        np.concatenate([np.zeros(columns), np.ones(2 * rows)]),
        A_eq=scipy.sparse.hstack([scipy.sparse.csr_array(a), slack, -slack]),
        b_eq=b,
        bounds=[(-1, 1)] * columns + [(0, None)] * (2 * rows),
        method="highs-ipm",
    )
    return float(np.mean(np.abs(a @ solution.x[:columns] - b)))


def least_squares(a: np.ndarray, b: np.ndarray) -> float:
    """The least `sum (a x - b)^2 / 2`."""
    return float(np.sum((a @ np.linalg.lstsq(a, b)[0] - b) ** 2) / 2)


def is_separable(a: np.ndarray, labels: np.ndarray) -> bool:
    """Whether some x gives every example a positive margin, so that the logistic infimum is 0."""
    margins, costs = labels[:, None] * a, np.zeros(a.shape[1])
    return bool(
        scipy.optimize.linprog(costs, -margins, -np.ones(len(a)), bounds=(None, None)).success
    )


def smooth(function: Callable[[Any], Any], size: int, l1: float = 0.0, l2: float = 0.0) -> float:
    """The least `function(x) + l1 |x|_1 + l2 |x|^2 / 2`, by SciPy's L-BFGS-B.

    `function` returns a value and a gradient. x is the difference of two nonnegative vectors, in
    which the penalty is smooth.
    """

    def objective(parts: np.ndarray) -> tuple[float, np.ndarray]:
        x = parts[:size] - parts[size:]
        value, grad = map(np.asarray, function(x))
        grad = grad + l2 * x
        return value + l1 * parts.sum() + l2 / 2 * x @ x, np.concatenate([l1 + grad, l1 - grad])

    options = {"ftol": 1e-15, "gtol": 1e-10, "maxiter": 20_000, "maxfun": 40_000}
    bounds = scipy.optimize.Bounds(0, np.inf)
    start = np.zeros(2 * size)
    return float(
        scipy.optimize.minimize(objective, start, jac=True, bounds=bounds, options=options).fun
    )


def certified(loss: Callable[..., Any], x0: PyTree, data: PyTree, constraint: PyTree) -> float:
    """The least loss over a bounded set, if that is certified to 1e-12; else a lower bound."""
    with enable_x64():
        x0 = jax.tree.map(lambda x: np.asarray(x, float), x0)
        tol = 1e-12 * abs(float(loss(x0, data)))
        result = aj.minimize(
            loss, x0, constraint=constraint, steps=50_000, tol=tol, data=data, progress=False
        )
    return float(result.history.loss[-1] - (0 if result.converged else result.gap))
