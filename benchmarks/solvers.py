"""`minimize` with no optimizer against SciPy, jaxopt, scikit-learn and CVXPY.

Every solver stops by one rule, judged in float64 against CVXPY: the point is feasible and its
objective is within a share `ACCURACY` of the optimum. Counts run up to the first evaluation at such
a point, line searches included. For timings, each solver gets the loosest of its own tolerances
that ends at one. A solver that never gets there is charged what it spent.
"""

import contextlib
import functools
import statistics
import sys
import time
import warnings

import jax
import numpy as np
import scipy.optimize
from sklearn.linear_model import Lasso

import adagrad_jax as aj
from adagrad_jax._precision import enable_x64
from benchmarks import solver_batches
from benchmarks import solver_problems as catalogue
from benchmarks.harness import duration, race, ratio
from benchmarks.solver_audit import Audit

with warnings.catch_warnings(action="ignore"):
    import jaxopt

ACCURACY = {"float32": 1e-4, "float64": 1e-6}
EVALUATIONS, STEPS = 3000, 5000
TOLERANCES = np.logspace(3, -9, 25)
QUIET = {"average": False, "progress": False}


def precision(dtype):
    return enable_x64() if dtype == "float64" else contextlib.nullcontext()


def scipy_evaluations(problem, method, accuracy):
    start, _, data = problem.arrays()
    box, points = problem.family.options(problem.k, data).get("constraint"), []

    def evaluate(x):
        points.append(x := np.asarray(x, start.dtype))
        if problem.is_solved(x, accuracy) or len(points) == EVALUATIONS:
            raise StopIteration
        value, gradient = _value_and_grad(problem.family, x, data)
        return min(float(value), 1e300), np.nan_to_num(np.asarray(gradient, float))

    options = {"gtol": 0, "maxiter": EVALUATIONS} | ({} if method == "BFGS" else {"ftol": 0})
    bounds = box and [(box.lower, box.upper)] * len(start)
    with contextlib.suppress(StopIteration), warnings.catch_warnings(action="ignore"):
        x0 = np.zeros(len(start))
        scipy.optimize.minimize(
            evaluate, x0, jac=True, method=method, bounds=bounds, options=options
        )
    return len(points), problem.is_solved(points[-1], accuracy)


@functools.partial(jax.jit, static_argnums=0)
def _value_and_grad(family, x, data):
    return jax.value_and_grad(family)(x, data)


POINTS = []


def _record(x):
    POINTS.append(np.asarray(x))


def _recorded(family, x, data):
    jax.debug.callback(_record, x)
    return family(x, data)


@functools.partial(jax.jit, static_argnums=(0, 1))
def solve(family, counted, start, k, data, tol):
    loss = functools.partial(_recorded, family) if counted else family
    options, steps = family.options(k, data) | QUIET, EVALUATIONS if counted else STEPS
    return aj.minimize(lambda x: loss(x, data), start, steps=steps, tol=tol, **options)


def our_evaluations(problem, accuracy, audit):
    for tol in TOLERANCES[8::4]:
        POINTS.clear()
        result = jax.block_until_ready(solve(problem.family, True, *problem.arrays(), tol))
        jax.effects_barrier()
        audit(problem, result, tol)
        for count, x in enumerate(POINTS, 1):
            if problem.is_solved(x, accuracy):
                return count, True
        if not result.converged:
            break
    return len(POINTS), False


def count_gradients(report, title, problems, peers, audit):
    """Returns how many times fewer we need than each peer, where both solve the problem."""
    fewer = {peer: [] for peer in peers}
    for dtype, accuracy in ACCURACY.items():
        with precision(dtype):
            rows = [
                {"ours": our_evaluations(p, accuracy, audit)}
                | {peer: scipy_evaluations(p, peer, accuracy) for peer in peers}
                for p in problems
            ]
        for label, group in by_columns(problems, rows):
            row = {"Problems": f"{title}, {label} ({len(group)})", "Precision": dtype}
            for name in ("ours", "L-BFGS-B", "BFGS"):
                counts = [r[name][0] for r in group if name in r and r[name][1]]
                mean = f"{statistics.geometric_mean(counts):,.0f}" if counts else "none"
                row[name.replace("ours", "Ours")] = (
                    f"{mean} ({len(counts)})" if name in group[0] else ""
                )
            report.add("Gradients, as a geometric mean over (problems solved)", row)
        for peer in peers:  # a peer that gives up early is not compared; our failures count
            kept = [r for r in rows if r[peer][1] or r[peer][0] == EVALUATIONS]
            fewer[peer] += [
                r[peer][0] / (r["ours"][0] if r["ours"][1] else EVALUATIONS) for r in kept
            ]
    return {peer: statistics.geometric_mean(ratios) for peer, ratios in fewer.items()}


def by_columns(problems, rows):
    for raw, label in ((False, "even columns"), (True, "raw columns")):
        yield label, [row for p, row in zip(problems, rows, strict=True) if p.table.raw == raw]


@functools.partial(jax.jit, static_argnums=(0, 1))
def accelerated(family, search, step, start, k, data, tol):
    """Jaxopt's FISTA, with its line search or with the exact 1 / L, which it is given for free."""
    solver = jaxopt.ProximalGradient(
        family,
        family.peer,
        stepsize=0 if search else lambda _: step,
        maxiter=STEPS,
        maxls=60,
        tol=tol,
        implicit_diff=False,
    )
    result = solver.run(start, k, data)
    return result.params, result.state.iter_num < STEPS


def loosest(attempt, problem, accuracy):
    """The seconds that `attempt(tol) -> (x, met)` takes at the first good `tol`, and if any is."""
    for tol in TOLERANCES:
        began = time.perf_counter()
        x, met = jax.block_until_ready(attempt(tol))
        seconds = time.perf_counter() - began
        if (solved := problem.is_solved(x, accuracy)) or not met:
            break
    if solved or tol == TOLERANCES[0]:
        seconds = race({"it": functools.partial(attempt, tol)}, rounds=3, seconds=0.005)["it"]
    return seconds, solved, tol


def time_solvers(problem, accuracy, audit):
    family, arrays, (a, y) = problem.family, problem.arrays(), problem.data
    step = 1 / (family.loss.curvature * np.linalg.norm(a, 2) ** 2 / len(y) + family.ridge)

    def ours(tol):
        result = solve(family, False, *arrays, tol)
        return result.params, result.converged

    def coordinate_descent(tol, a=np.asfortranarray(a[:, :-1], arrays[0].dtype)):  # noqa: B008
        with warnings.catch_warnings(action="ignore"):
            model = Lasso(problem.k, tol=tol, max_iter=STEPS, precompute=True).fit(
                a, y.astype(a.dtype)
            )
        return np.r_[model.coef_, model.intercept_], model.n_iter_ < STEPS

    both = [functools.partial(accelerated, family, s, step, *arrays) for s in (False, True)]
    theirs = [loosest(attempt, problem, accuracy) for attempt in both]
    row = {
        "ours": loosest(ours, problem, accuracy),
        "jaxopt": min(theirs, key=lambda run: (not run[1], run[0])),
        "CVXPY": (problem.seconds, True),
    }
    if family is catalogue.LASSO:
        row["scikit-learn's lasso"] = loosest(coordinate_descent, problem, accuracy)
    for tol in (100 * row["ours"][2], row["ours"][2], row["ours"][2] / 100):
        audit(problem, solve(family, False, *arrays, tol), tol)
    return row


def speedup(rows, peer):
    return statistics.geometric_mean(r[peer][0] / r["ours"][0] for r in rows if peer in r)


def time_proximal(report, problems, audit):
    speedups = []
    for dtype, accuracy in ACCURACY.items():
        with precision(dtype):
            rows = [time_solvers(problem, accuracy, audit) for problem in problems]
        for label, group in by_columns(problems, rows):
            solved = (sum(r[name][1] for r in group) for name in ("ours", "jaxopt"))
            row = {"Problems": f"{label} ({len(group)})", "Precision": dtype}
            row["Solved, ours and jaxopt"] = "{}, {}".format(*solved)
            row["Time"] = duration(statistics.geometric_mean(r["ours"][0] for r in group))
            row |= {
                p: ratio(speedup(group, p)) for p in ("jaxopt", "scikit-learn's lasso", "CVXPY")
            }
            report.add("Sets and penalties: our time, and our speed against each peer", row)
            speedups.append(speedup(group, "jaxopt"))
    report.speedup("Sets and penalties: jitted time against jaxopt", speedups, 2, 5)


def solve_functional(report, problems, audit):
    outcomes = []
    for dtype in ACCURACY:
        rows = []
        for problem in problems:
            with precision(dtype):
                for tol in (1e-4, 1e-5, 1e-6):
                    result = solve(problem.family, False, *problem.arrays(), tol)
                    audit(problem, result, tol)
                    excess, violation = problem.measure(result.params)
                    solved = abs(excess) <= 1e-4 * problem.least and violation <= 1e-4
                    if solved or not result.converged:
                        break
            rows.append((solved, solved and bool(result.converged), int(result.steps)))
            if not solved:
                print(f"  Unsolved: {problem.name}, {dtype}", file=sys.stderr)
        outcomes += [row[0] for row in rows]
        for label, group in by_columns(problems, rows):
            solved, converged, steps = zip(*group, strict=True)
            row = {"Problems": f"{label} ({len(group)})", "Precision": dtype, "Solved": sum(solved)}
            row |= {
                "And converged": sum(converged),
                "Median steps": f"{statistics.median(steps):,.0f}",
            }
            report.add("Functional constraints", row)
    measured, met = f"{sum(outcomes)} of {len(outcomes)}", np.mean(outcomes) >= 0.9
    report.check("Functional constraints solved to 1e-4", measured, "9 in 10, aim all", met)


def time_first_calls(report, problems):
    times = []
    for problem in problems:
        start, _, data = problem.arrays()
        options = problem.family.options(problem.k, data) | QUIET
        jax.clear_caches()
        began = time.perf_counter()
        aj.minimize(problem.family, start, data=data, steps=100, tol=1e-2, **options)
        times.append(time.perf_counter() - began)
        report.add("First calls", {"Problem": problem.family.name, "Time": duration(times[-1])})
    measured = f"{duration(min(times))} to {duration(max(times))}"
    report.check("The first call of `minimize`", measured, "3 s", max(times) <= 3)


def run(report, data_dir):
    tables, audit = list(catalogue.tables(data_dir)), Audit()
    kinds = (catalogue.FREE, catalogue.BOXED, catalogue.PROXIMAL, catalogue.FUNCTIONAL)
    free, boxed, proximal, functional = (catalogue.problems(kind, tables) for kind in kinds)
    fewer = count_gradients(report, "No set", free, ("L-BFGS-B", "BFGS"), audit)
    report.speedup("Smooth, no set: fewer gradients than L-BFGS-B", [fewer["L-BFGS-B"]], 2)
    report.speedup("Smooth, no set: fewer gradients than dense BFGS", [fewer["BFGS"]], aim=1)
    fewer = count_gradients(report, "A box", boxed, ("L-BFGS-B",), audit)
    report.speedup("Smooth, a box: fewer gradients than L-BFGS-B", [fewer["L-BFGS-B"]], 1, 2)
    time_proximal(report, proximal, audit)
    solve_functional(report, functional, audit)
    solver_batches.run(report)
    for work, bad, seen in (
        ('"Converged" at a wrong or infeasible point', audit.false_claims, audit.claims),
        ("A gap below the true one", audit.low_gaps, audit.gaps),
    ):
        report.check(work, f"{bad} of {seen}", "none", not bad)
    time_first_calls(report, [free[0], proximal[0], proximal[-1], functional[0]])
