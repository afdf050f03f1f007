"""Convex problems on data that the solver was not tuned on, each with its CVXPY form.

A problem is a family on a table. Most tables have one shape, so that a family compiles once.
"""

import dataclasses
import functools
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np

import adagrad_jax as aj
from adagrad_jax.lab.datasets import load_libsvm, load_mnist
from adagrad_jax.lab.files import find

with warnings.catch_warnings(action="ignore"):
    from jaxopt import projection, prox

ROWS, COLUMNS, RIDGE = 1000, 50, 1e-3


class Table(NamedTuple):
    """Features whose last column is ones, and labels of -1 and 1."""

    name: str
    raw: bool
    a: np.ndarray
    y: np.ndarray


def _table(name, raw, a, y, rng, rows=ROWS, columns=COLUMNS):
    """The columns that vary most, and one label in twenty flipped so that none is separable."""
    chosen = rng.permutation(len(y))[:rows]
    a, y = a[chosen], np.where(y[chosen] > 0, 1.0, -1.0) * np.where(rng.random(rows) < 0.05, -1, 1)
    a = a.toarray() if hasattr(a, "toarray") else a
    a = a[:, np.sort(np.argsort(-a.std(axis=0), kind="stable")[: columns - 1])]
    # Both precisions then solve the same problem.
    return Table(name, raw, np.c_[a, np.ones(rows)].astype(np.float32).astype(float), y)


def tables(data_dir):
    """Two drawn tables, and those of a9a, the mushrooms and MNIST that `data_dir` has."""
    rng = np.random.default_rng(2027)
    z = rng.normal(size=(ROWS, 8)) @ rng.normal(size=(8, 49)) / 3 + rng.normal(size=(ROWS, 49)) / 2
    y = z[:, ::5].sum(axis=1) + rng.logistic(size=ROWS)
    yield _table("correlated", False, z, y, rng)
    units = (np.exp(z / 2) + rng.uniform(0, 3, 49)) * 10 ** rng.uniform(-2, 4, 49)
    yield _table("mixed units", True, units, y, rng)
    for name, file in (("a9a", "a9a"), ("mushrooms", "agaricus.txt.train")):
        if data_dir and (path := find(data_dir, [file])):
            ((a, y),) = load_libsvm(path)
            yield _table(name, False, a, y, rng)
            if name == "a9a":
                yield _table("a9a, 8,000 x 120", False, a, y, rng, 8000, 120)
    if data_dir and find(data_dir, ["train-images-idx3-ubyte.gz"]):
        images, digits = load_mnist(data_dir).test
        blocks = images.astype(float).reshape(-1, 7, 4, 7, 4).sum(axis=(2, 4))
        yield _table("MNIST, summed pixels", True, blocks.reshape(-1, 49), digits % 2, rng)


class Loss(NamedTuple):
    """A mean over rows in JAX and in CVXPY, and the most that a row's second derivative can be."""

    term: Callable
    conic: Callable
    curvature: float | None


SQUARED = Loss(lambda z, y: (z - y) ** 2 / 2, lambda z, y: cp.sum_squares(z - y) / 2, 1.0)
LOGISTIC = Loss(
    lambda z, y: jax.nn.softplus(-y * z), lambda z, y: cp.sum(cp.logistic(cp.multiply(-y, z))), 0.25
)
POISSON = Loss(
    lambda z, y: jnp.exp(z) - (y + 1) * z + 1,
    lambda z, y: cp.sum(cp.exp(z) + 1) - (y + 1) @ z,
    None,
)


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    """A loss on a table, and what `minimize`, CVXPY and jaxopt need to regularise it.

    `options(k, data)` gives the keywords of `minimize`, `conic(x, k, data)` the penalty and the
    constraints, and `peer(x, k, step)` jaxopt's proximal step. `size(a, y)` chooses k.
    """

    name: str
    loss: Loss
    options: Callable = lambda k, data: {}
    conic: Callable = lambda x, k, data: (0, [])
    peer: Callable | None = None
    size: Callable = lambda a, y: 0.0
    ridge: float = RIDGE

    def __call__(self, x, data):
        return jnp.mean(self.loss.term(data[0] @ x, data[1])) + self.ridge / 2 * (x @ x)


def _slopes(n):
    """Weights that spare the intercept."""
    return np.r_[np.ones(n - 1), 0]


def _strength(a, y):
    """A twentieth of the least L1 strength at which least squares has no nonzero slope."""
    return np.abs(a.T @ (y - y.mean())).max() / len(y) / 20


def _ridge_solution(a, y):
    return np.abs(np.linalg.solve(a.T @ a / len(y) + RIDGE * np.eye(a.shape[1]), a.T @ y / len(y)))


def _lasso(name, loss, ridge):
    return Family(
        name,
        loss,
        lambda k, data: {"penalty": aj.penalties.L1(k * _slopes(data[0].shape[1]))},
        lambda x, k, data: (k * cp.norm1(x[:-1]), []),
        lambda x, k, step: prox.prox_lasso(x, k * _slopes(len(x)), step),
        _strength,
        ridge,
    )


def _group_step(x, k, step):
    return jax.vmap(prox.prox_group_lasso, (0, None, None))(x.reshape(-1, 5), k, step).ravel()


def _sensitive(data):
    """The covariance of each column with the fourth from last, standardised."""
    column = data[0][:, -4]
    return (column - column.mean()) / (column.std() + 1e-9) @ data[0] / len(column)


def _returns(data):
    """Each column's mean product with the label, on a scale of 1."""
    means = data[1] @ data[0]
    return means / abs(means).max()


def _portfolio(k, data):
    returns = _returns(data)
    return {
        "constraint": aj.sets.CappedSimplex(1.0, 0.1),
        "inequalities": lambda x: (x.reshape(5, -1).sum(1) - 0.25, returns.mean() - returns @ x),
    }


def _transport(x):
    plan = x.reshape((5, 10), order="C")
    return plan.sum(axis=1) - np.arange(1, 6) / 15, plan.sum(axis=0) - 0.1


FREE = [
    Family("ridge", SQUARED),
    LARGE_FREE := Family("logistic", LOGISTIC),
    Family("Poisson", POISSON),
]
BOXED = [
    Family(
        "nonnegative least squares",
        SQUARED,
        lambda k, data: {"constraint": aj.sets.NonNegative()},
        lambda x, k, data: (0, [x >= 0]),
    ),
    Family(
        "logistic in a box",
        LOGISTIC,
        lambda k, data: {"constraint": aj.sets.Box(-k, k)},
        lambda x, k, data: (0, [x <= k, x >= -k]),
        size=lambda a, y: 2 * np.quantile(_ridge_solution(a, y), 0.7),
    ),
]
PROXIMAL = [
    LASSO := _lasso("lasso", SQUARED, 0.0),
    LARGE_PROXIMAL := _lasso("logistic with L1", LOGISTIC, RIDGE),
    Family(
        "group lasso",
        SQUARED,
        lambda k, data: {"penalty": aj.penalties.GroupLasso(k, groups=np.arange(COLUMNS) // 5)},
        lambda x, k, data: (k * cp.sum(cp.norm(x.reshape((-1, 5), order="C"), axis=1)), []),
        _group_step,
        _strength,
    ),
    Family(
        "logistic in an L1 ball",
        LOGISTIC,
        lambda k, data: {"constraint": aj.sets.L1Ball(k)},
        lambda x, k, data: (0, [cp.norm1(x) <= k]),
        lambda x, k, step: projection.projection_l1_ball(x, k),
        lambda a, y: _ridge_solution(a, y).sum() / 2,
    ),
    Family(
        "least squares on a simplex",
        SQUARED,
        lambda k, data: {"constraint": aj.sets.Simplex(k)},
        lambda x, k, data: (0, [x >= 0, cp.sum(x) == k]),
        lambda x, k, step: projection.projection_simplex(x, k),
        lambda a, y: _ridge_solution(a, y).sum() / 4,
    ),
]
FUNCTIONAL = [
    Family(
        "fair classifier",
        LOGISTIC,
        lambda k, data: {
            "inequalities": lambda x: jnp.array([1, -1]) * (_sensitive(data) @ x) - 0.01
        },
        lambda x, k, data: (0, [cp.abs(_sensitive(data) @ x) <= 0.01]),
    ),
    Family(
        "ordered coefficients",
        SQUARED,
        lambda k, data: {
            "inequalities": lambda x: x[:19] - x[1:20],
            "equalities": lambda x: jnp.mean(data[0] @ x),
        },
        lambda x, k, data: (0, [x[:19] <= x[1:20], data[0].mean(axis=0) @ x == 0]),
    ),
    Family(
        "sparse, with bounded scores",
        LOGISTIC,
        lambda k, data: {
            "penalty": aj.penalties.L1(k),
            "inequalities": lambda x: jnp.mean((data[0] @ x) ** 2) - 0.1,
        },
        lambda x, k, data: (k * cp.norm1(x), [cp.sum_squares(data[0] @ x) / len(data[1]) <= 0.1]),
        size=lambda a, y: _strength(a, y) / 4,
    ),
    Family(
        "portfolio",
        SQUARED,
        _portfolio,
        lambda x, k, data: (
            0,
            [
                *(x >= 0, x <= 0.1, cp.sum(x) == 1),
                cp.sum(x.reshape((5, -1), order="C"), axis=1) <= 0.25,
                _returns(data) @ x >= _returns(data).mean(),
            ],
        ),
    ),
    Family(
        "transport",
        SQUARED,
        lambda k, data: {"constraint": aj.sets.NonNegative(), "equalities": _transport},
        lambda x, k, data: (0, [x >= 0, *(side == 0 for side in _transport(x))]),
    ),
]


class Problem:
    """A family on a table, solved by CVXPY in variables that give every column one scale."""

    def __init__(self, family, table):
        self.family, self.table, self.data = family, table, (table.a, table.y)
        self.name, self.k = f"{family.name} on {table.name}", float(family.size(*self.data))
        self._scales = np.maximum(np.sqrt(np.mean(table.a**2, axis=0)), 1)
        self._z = cp.Variable(len(self._scales))
        x = cp.multiply(1 / self._scales, self._z)
        penalty, self._rules = family.conic(x, self.k, self.data)
        mean = family.loss.conic((table.a / self._scales) @ self._z, table.y) / len(table.y)
        self._objective = mean + family.ridge / 2 * cp.sum_squares(x) + penalty
        began = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):
            cp.Problem(cp.Minimize(self._objective), self._rules).solve(cp.CLARABEL)
        self.seconds, self.least = time.perf_counter() - began, float(self._objective.value)

    def measure(self, x):
        """The objective less CVXPY's, and the largest violation, both in float64."""
        if not np.isfinite(x).all():
            return np.inf, np.inf
        self._z.value = np.asarray(x, float) * self._scales
        with np.errstate(over="ignore"):
            excess = float(self._objective.value) - self.least
        return excess, max((float(np.max(rule.violation())) for rule in self._rules), default=0.0)

    def is_solved(self, x, accuracy):
        """The one stopping rule: the objective within a share of the optimum, and feasible."""
        excess, violation = self.measure(x)
        return abs(excess) <= accuracy * self.least and violation <= accuracy * max(self.k, 1)

    def arrays(self):
        """The start, k and the data, in JAX's current precision."""
        as_float = functools.partial(jnp.asarray, dtype=float)
        return jnp.zeros(len(self._scales)), as_float(self.k), tuple(map(as_float, self.data))


def problems(families, all_tables):
    """Every family on every table, but the large table for the logistic losses only."""
    return [
        Problem(family, table)
        for family in families
        for table in all_tables
        if len(table.y) == ROWS or family in (LARGE_FREE, LARGE_PROXIMAL)
    ]
