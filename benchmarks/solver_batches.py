"""A thousand small solves under `vmap`, and their gradients, against jaxopt."""

import functools
import warnings

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np

import adagrad_jax as aj
from benchmarks.harness import duration, race, ratio

with warnings.catch_warnings(action="ignore"):
    import jaxopt

COUNT, ROWS, COLUMNS, STRENGTH, STEPS, ACCURACY = 1000, 30, 10, 0.1, 1000, 1e-4
KINDS = {
    "lasso": (
        {"penalty": aj.penalties.L1(STRENGTH)},
        lambda x, _, step=1.0: jaxopt.prox.prox_lasso(x, STRENGTH, step),
        lambda x: (STRENGTH * cp.norm1(x), []),
    ),
    "simplex": (
        {"constraint": aj.sets.Simplex()},
        lambda x, _, step=1.0: jaxopt.projection.projection_simplex(x),
        lambda x: (0, [x >= 0, cp.sum(x) == 1]),
    ),
}


def squares(x, a, y):
    return jnp.mean((a @ x - y) ** 2) / 2


def ours(kind, a, y, tol):
    loss, start = functools.partial(squares, a=a, y=y), jnp.zeros(COLUMNS)
    return aj.minimize(loss, start, steps=STEPS, tol=tol, average=False, **KINDS[kind][0]).params


def theirs(kind, a, y, tol):
    solver = jaxopt.ProximalGradient(squares, KINDS[kind][1], maxiter=STEPS, tol=tol)
    return solver.run(jnp.zeros(COLUMNS), None, a, y).params


def reference(kind, a, y):
    """CVXPY's solutions, and the objective of any others."""
    x, matrix, target = cp.Variable(COLUMNS), cp.Parameter(a.shape[1:]), cp.Parameter(ROWS)
    penalty, rules = KINDS[kind][2](x)
    goal = cp.Minimize(cp.sum_squares(matrix @ x - target) / (2 * ROWS) + penalty)
    problem, solutions = cp.Problem(goal, rules), []
    for matrix.value, target.value in zip(a, y, strict=True):
        problem.solve(cp.CLARABEL)
        solutions.append(x.value)
    return np.array(solutions)


def objective(kind, a, y, x):
    x = np.asarray(x, float)
    loss = np.mean((np.einsum("kij,kj->ki", a, x) - y) ** 2, axis=1) / 2
    return loss + (kind == "lasso") * STRENGTH * np.abs(x).sum(axis=1)


def compare(kind, a, y):
    least = objective(kind, a, y, reference(kind, a, y))
    arrays, solves, gradients, solved = (jnp.asarray(a), jnp.asarray(y)), {}, {}, {}
    for name, solver in (("ours", ours), ("jaxopt", theirs)):
        solve = jax.vmap(functools.partial(solver, kind), (0, 0, None))
        forward = jax.jit(solve)
        for tol in np.logspace(-1, -6, 11):  # the loosest that solves all of them
            excess = objective(kind, a, y, forward(*arrays, tol)) - least
            solved[name] = int(np.sum(np.abs(excess) <= ACCURACY * least))
            if solved[name] == COUNT:
                break
        backward = jax.grad(lambda *args, solve=solve: jnp.sum(solve(*args) ** 2), argnums=1)
        solves[name] = functools.partial(forward, *arrays, tol)
        gradients[name] = functools.partial(jax.jit(backward), *arrays, tol)
    mine, other = (np.asarray(gradient()) for gradient in gradients.values())
    close = np.linalg.norm(mine - other, axis=1) <= 0.05 * np.linalg.norm(other, axis=1) + 1e-6
    return race(solves, rounds=3), race(gradients, rounds=3), solved, int(close.sum())


def run(report):
    rng, speedups = np.random.default_rng(0), []
    a = rng.normal(size=(COUNT, ROWS, COLUMNS)) + rng.normal(size=(COUNT, ROWS, 1))
    y = a[..., :3].sum(axis=-1) / 3 + rng.normal(size=(COUNT, ROWS))
    for kind in KINDS:
        solves, gradients, solved, agreeing = compare(kind, a, y)
        row = {"Problem": kind, "Solved, ours and jaxopt": "{ours}, {jaxopt}".format(**solved)}
        for name, times in (("Solves", solves), ("With gradients", gradients)):
            speedups.append(times["jaxopt"] / times["ours"] if solved["ours"] == COUNT else 0)
            row[name] = f"{duration(times['ours'])} ({ratio(times['jaxopt'] / times['ours'])})"
        report.add("1,000 solves under vmap", row | {"Gradients within 5% of jaxopt's": agreeing})
    report.speedup("1,000 small solves and their gradients against jaxopt", speedups, 2, 5)
