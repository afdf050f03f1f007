"""The bundled problems and configs give the results that the docs state."""

import cvxpy as cp
import numpy as np
import pytest
from samples import write_a9a, write_mnist

from adagrad_jax import lab
from adagrad_jax.lab import report
from adagrad_jax.lab.claims import SOURCES
from adagrad_jax.lab.claims.base import verdict
from adagrad_jax.lab.problems import LeastSquares, Logistic, RobustRegression

FRESH = {"first_seed": 500}


def run(name, overrides=(), **options):
    return lab.run(name, FRESH | dict(overrides), progress=False, **options)


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("robust-regression", 5, 10), ("robust-regression-control", 0.8, 1.25)],
)
def test_adagrads_advantage_and_both_bounds(name, low, high):
    experiment = run(name)
    sgd, adagrad = (experiment[label].final("average_gap") for label in ("SGD", "AdaGrad"))
    assert low < sgd / adagrad < high
    for outcome in experiment.outcomes:
        assert (outcome.typical("average_gap") < outcome.typical("bound")).all()


@pytest.mark.parametrize(
    ("name", "seeds"), [("adam-periodic", 1), ("adam-online", 1), ("adam-stochastic", 3)]
)
def test_adam_ends_at_the_worst_point_and_its_corrections_at_the_best(name, seeds):
    experiment = run(name, {"seeds": seeds, "points": 2})
    np.testing.assert_allclose([o.final("x") for o in experiment.outcomes], [1, -1, -1], atol=0.15)


@pytest.mark.parametrize(
    ("table", "objective", "rules"),
    [
        (
            RobustRegression(rows=60, features=8, noise=0.1),
            lambda x, a, b: cp.norm1(a @ x - b) / 60,
            lambda x: [cp.abs(x) <= 1],
        ),
        (
            LeastSquares(condition=1e4, noise=0.5),
            lambda x, a, b: cp.sum_squares(a @ x - b) / 2,
            lambda x: [],
        ),
        (
            LeastSquares.model_validate({"aligned": True, "constraint": {"kind": "L1Ball"}}),
            lambda x, a, b: cp.sum_squares(a @ x - b) / 2,
            lambda x: [cp.norm1(x) <= 1],
        ),
        (
            Logistic(features=3, noise=3.0),
            lambda x, a, b, y: cp.sum(cp.logistic(-cp.multiply(y, a @ x + b))),
            lambda x: [],
        ),
    ],
)
def test_reference_optima_agree_with_cvxpy(table, objective, rules, x64):
    problem, x = table.prepare()(1), cp.Variable(table.features)
    expected = cp.Problem(cp.Minimize(objective(x, *problem.data)), rules(x)).solve(cp.CLARABEL)
    assert problem.optimum() == pytest.approx(expected, rel=1e-6)


def test_a_regression_has_the_condition_number_asked_for():
    problem = LeastSquares(condition=1e6).prepare()(0)
    curvatures = np.linalg.eigvalsh(problem.data[0].T @ problem.data[0])
    np.testing.assert_allclose(
        [curvatures[-1] / curvatures[0], problem.smoothness], [1e6, curvatures[-1]]
    )


def test_sparse_configs_learn(tmp_path):
    write_a9a(tmp_path)
    penalised = run(
        "a9a-l1", {"seeds": 1, "epochs": 300, "problem.penalty.strength": 0.02}, data_dir=tmp_path
    )["FTRL"]
    assert 0 <= penalised.final("gap") < 1e-3
    assert 4 <= penalised.final("nonzeros") < 10
    ball = run("a9a-l1-ball", {"steps": 100}, data_dir=tmp_path, only=["automatic"]).outcomes[0]
    assert ball.final("certificate") < 1e-8
    sizes = {"problem.users": 2000, "problem.items": 1500, "problem.ratings": 20_000, "seeds": 1}
    losses = run("embedding", sizes, only=["rowwise_adagrad"]).outcomes[0].typical("test_loss")
    assert losses[-1] < losses[0] / 2


def test_every_claim_gets_a_computed_verdict(tmp_path):
    write_mnist(tmp_path)
    skip = ["mnist-six-runs", "robust-regression-sparse"]
    path, rows = lab.reproduce(
        tmp_path / "out",
        tmp_path,
        overrides={"steps": 60, "seeds": 1, "points": 8},
        skip=skip,
        progress=False,
    )
    verdicts = {row["claim"]: row["verdict"] for row in rows}
    assert len(verdicts) == sum(map(len, SOURCES.values()))
    assert verdicts["AMSGrad's bound, for any step sizes"] == "fails"
    assert verdicts["Least squares 1e6, step 0.1: GD diverges"] == "holds"
    assert verdicts["Adam goes to +1 and its corrections to -1: online"] != "holds"  # too short
    assert verdicts["AdaGrad, Adam and AMSGrad reach under 3% validation error on MNIST"] == "holds"
    assert verdicts["SGD's bound"] == "not run"
    for name in set(report.CONFIGS) - set(skip):
        assert f"({name}/figure.png)" in path.read_text(encoding="utf-8")
        assert (path.parent / name / "figure.png").exists()
    with pytest.raises(lab.InputError, match="exists already"):
        lab.reproduce(path.parent, skip=report.CONFIGS)


def test_the_six_mnist_runs_can_be_judged(tmp_path):
    write_mnist(tmp_path)
    experiment = run(
        "mnist-six-runs", {"steps": 4, "seeds": 1, "batch_size": 50}, data_dir=tmp_path
    )
    claims = [c for claims in SOURCES.values() for c in claims if c.configs == ("mnist-six-runs",)]
    assert len(experiment.outcomes) == 6
    for claim in claims:
        measured, parts = claim.test(experiment)
        assert "%" in measured
        assert verdict(parts) in ("holds", "in part", "fails")
