"""Results that must equal another library's, and gradients needed on an ill-conditioned problem."""

import cvxpy as cp
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
import torch
from sklearn.linear_model import LogisticRegression

import adagrad_jax as aj
from adagrad_jax import lab
from adagrad_jax._precision import enable_x64
from adagrad_jax.lab.files import find
from benchmarks.sparse import logistic

PYTORCH = [
    (aj.sgd(0.01), torch.optim.SGD, {}),
    (aj.sgd(0.01, 0.9), torch.optim.SGD, {"momentum": 0.9}),
    (aj.sgd(0.01, 0.9, True), torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    (aj.adagrad(0.01), torch.optim.Adagrad, {}),
    (aj.rmsprop(0.01, 0.99), torch.optim.RMSprop, {}),
    (aj.adadelta(0.01), torch.optim.Adadelta, {}),
    (aj.adam(0.01), torch.optim.Adam, {}),
    (aj.amsgrad(0.01), torch.optim.Adam, {"amsgrad": True}),
    (aj.adam(0.01, weight_decay=0.01), torch.optim.AdamW, {}),
    (
        optax.chain(optax.add_decayed_weights(0.1), aj.adam(0.01)),
        torch.optim.Adam,
        {"weight_decay": 0.1},
    ),
]


def against_pytorch(report):
    rng, errors = np.random.default_rng(0), []
    gradients, start = rng.normal(size=(200, 30)) * np.logspace(-3, 1, 30), rng.normal(size=30)
    for tx, method, options in PYTORCH:
        x, state, tensor = start, tx.init(start), torch.tensor(start, requires_grad=True)
        optimizer = method([tensor], lr=0.01, **options)
        for g in gradients:
            updates, state = tx.update(g, state, x)
            x, tensor.grad = optax.apply_updates(x, updates), torch.tensor(g)
            optimizer.step()
            errors.append(np.abs(x - tensor.detach().numpy()).max())
    report.check(
        "Largest difference from `torch.optim` in 200 float64 steps",
        f"{max(errors):.0e}",
        "1e-10",
        max(errors) < 1e-10,
    )


def on_a9a(report, path):
    ((a, y),) = lab.datasets.load_libsvm(path)
    x0, w = jnp.zeros(a.shape[1]), cp.Variable(a.shape[1])
    goal = cp.Minimize(cp.sum(cp.logistic(-cp.multiply(y, a @ w))) / len(y))
    least = cp.Problem(goal, [cp.norm1(w) <= 3]).solve(cp.CLARABEL)
    result = aj.minimize(
        logistic, x0, aj.adagrad(1.0, constraint=aj.sets.L1Ball(3.0)), steps=500, data=(a, y)
    )
    error = abs(result.history.loss[-1] / least - 1)
    report.check(
        "AdaGrad on a9a in an L1 ball: relative distance from CVXPY",
        f"{error:.0e}",
        "1e-4",
        error < 1e-4,
    )

    a.indices, a.indptr = a.indices.astype(np.int32), a.indptr.astype(np.int32)
    for l1 in (1e-3, 1e-4):
        model = LogisticRegression(
            l1_ratio=1,
            C=1 / (l1 * len(y)),
            solver="liblinear",
            fit_intercept=False,
            tol=1e-6,
            max_iter=1000,
        )
        w = model.fit(a, y).coef_[0]
        least = logistic(w, (a, y)) + l1 * np.abs(w).sum()
        tx = aj.sparse.lazy(aj.ftrl(0.3, penalty=aj.penalties.L1(l1)))
        result = aj.minimize(
            logistic,
            x0,
            tx,
            steps=50 * len(y) // 64,
            data=(a, y),
            batch_size=64,
            sampling="shuffle",
        )
        excess = result.history.loss[-1] / least - 1
        ours, theirs = np.count_nonzero(result.params), np.count_nonzero(w)
        report.check(
            f"FTRL on a9a against liblinear, L1 of {l1:g}",
            f"{excess:.2%} above, {ours} nonzeros to {theirs}",
            "1%, 1.5 times",
            excess < 0.01 and ours <= 1.5 * theirs,
        )


# Dense BFGS keeps an n x n matrix, as full-matrix AdaGrad does.
SCIPY = {
    "BFGS (SciPy)": {"method": "BFGS", "options": {"gtol": 0, "maxiter": 5000}},
    "L-BFGS (SciPy)": {"method": "L-BFGS-B", "options": {"ftol": 0, "gtol": 0, "maxiter": 5000}},
}


def scipy_gradients(problem, settings):
    """How many gradients a method of SciPy's needs for a relative gap of 1e-6."""
    (a, b), least, gaps = problem.data, problem.optimum().lower, []

    def objective(x):
        residual = a @ x - b
        gaps.append(residual @ residual / 2 - least)
        return gaps[-1], a.T @ residual

    scipy.optimize.minimize(objective, np.zeros(a.shape[1]), jac=True, **settings)
    return min(np.flatnonzero(np.array(gaps) < 1e-6 * gaps[0]) + 1, default=np.inf)


def gradient_budgets(report):
    overrides = {"first_seed": 1000, "seeds": 10, "spacing": "linear", "points": 501}
    budgets = {"Full-matrix AdaGrad": 300, "Accelerated AdaGrad": 2500, "No optimizer given": 5000}
    experiment, counts = lab.run("untuned", overrides, only=budgets, progress=False), {}
    panels = ("Least squares, 1e2", "Least squares, 1e6")
    for panel in panels:
        for label in budgets:
            outcome = experiment[panel, label]
            solved = outcome.by_seed("relative_gap") < 1e-6
            counts[label, panel] = [min(outcome.steps[row], default=np.inf) for row in solved]
        problems = list(map(experiment.config.panels[panel].prepare(), range(1000, 1010)))
        for label, settings in SCIPY.items():
            counts[label, panel] = [scipy_gradients(problem, settings) for problem in problems]
    for label in [*budgets, *SCIPY]:
        cells = {}
        for panel in panels:
            least, median, most = np.percentile(counts[label, panel], [0, 50, 100], method="higher")
            cells[panel] = f"{median:,} ({least:,} to {most:,})"
        report.add("Gradients to a relative gap of 1e-6", {"Method": label} | cells)
        if label in budgets:
            work = f"Gradients at condition number 1e6, worst seed: {label}"
            report.check(work, f"{most:,}", f"{budgets[label]:,}", most <= budgets[label])


def run(report, data_dir):
    with enable_x64():
        against_pytorch(report)
    gradient_budgets(report)
    if data_dir:
        on_a9a(report, find(data_dir, ["a9a"]))
