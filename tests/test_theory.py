"""The bounds, against hand-worked values and against runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from catalogue import follow

import adagrad_jax as aj
from adagrad_jax import theory
from adagrad_jax.schedules import inverse_sqrt, inverse_time

CUBE, M = aj.sets.Box(-1.0, 1.0), np.array([3.0, 0.0, 4.0, 0.0])  # D = 4, D_inf = 2


def test_values_worked_by_hand():
    np.testing.assert_allclose(theory.sgd_bound(CUBE, M, [1, 100]), [30, 3])
    assert theory.adagrad_bound(CUBE, M, 100) == pytest.approx(2.1)
    assert theory.adagrad_advantage(CUBE, M) == pytest.approx(10 / 7)
    assert float(theory.sgd_step_size(CUBE, M)(3)) == pytest.approx(0.4)
    assert theory.adagrad_step_size(CUBE, {"a": M[:1], "b": M[1:]}) == 2


def test_the_amsgrad_constant_is_732_times_adagrads():
    best = theory.amsgrad_step_size(CUBE, M)
    bound = theory.amsgrad_simplified_bound(CUBE, M, 100)
    assert best / 2 == pytest.approx(0.027324, rel=1e-4)
    assert bound / theory.adagrad_bound(CUBE, M, 100) == pytest.approx(1097.9 / 1.5, rel=1e-4)
    assert all(theory.amsgrad_simplified_bound(CUBE, M, 100, best * k) > bound for k in (0.9, 1.1))
    assert theory.amsgrad_bound(CUBE, M, 100, inverse_sqrt(best), inverse_time(0.9)).total < bound


def test_the_three_terms_follow_a_runs_gradients():
    g, a, b1, b2 = np.random.default_rng(0).normal(size=(3, 4)), 0.5, 0.25, 0.25
    roots = [
        np.sqrt(sum((1 - b2) * b2 ** (t - k) * g[k] ** 2 for k in range(t + 1))) for t in range(3)
    ]
    peaks = np.maximum.accumulate(roots).sum(axis=1)
    scale = 4 / (2 * (1 - b1) * 3 * a)
    expected = scale * peaks[-1], scale * b1 * peaks.sum(), a * np.sum(roots) / (0.75 * 0.5 * 3)
    np.testing.assert_allclose(theory.amsgrad_bound(CUBE, M, 3, a, b1, b2, g), expected)


def test_moments_of_sparse_and_dense_matrices_agree():
    matrix = scipy.sparse.random_array((30, 5), density=0.3, rng=0)
    np.testing.assert_allclose(
        theory.column_moments(matrix), np.sqrt(np.mean(matrix.toarray() ** 2, axis=0))
    )


def absolute(x, batch):
    return jnp.mean(jnp.abs(batch[0] @ x - batch[1]))


@pytest.mark.parametrize(
    ("method", "the_set"),
    [
        ("sgd", aj.sets.L2Ball(2.0)),
        ("adagrad", CUBE),
        ("adagrad", aj.sets.Simplex()),
        ("amsgrad", aj.sets.L1Ball(2.0)),
    ],
)
def test_mean_gaps_stay_under_the_bounds(the_set, method):
    rng = np.random.default_rng(2024)
    a = rng.normal(size=(100, 12)) / np.arange(1, 13)
    data = a, a @ np.asarray(the_set.project(3 * rng.normal(size=12)))  # so the least loss is 0
    moments, steps = theory.column_moments(a), aj.log_steps(3000, 8)[1:]
    if method == "amsgrad":
        moments = np.abs(a).max(axis=0)
        rate = inverse_sqrt(theory.amsgrad_step_size(the_set, moments, 0.5, 0.9))
        tx = aj.amsgrad(
            rate, inverse_time(0.5), 0.9, 0.0, bias_correction=False, constraint=the_set
        )
        bound = [
            theory.amsgrad_bound(the_set, moments, t, rate, inverse_time(0.5), 0.9).total
            for t in steps
        ]
    else:
        rate = getattr(theory, f"{method}_step_size")(the_set, moments)
        tx = getattr(aj, method)(rate, constraint=the_set)
        bound = getattr(theory, f"{method}_bound")(the_set, moments, steps)
    runs = [
        aj.minimize(
            absolute, np.zeros(12), tx, steps=3000, data=data, batch_size=1, key=k, history=steps
        )
        for k in range(5)
    ]
    gaps = np.mean([run.history.average_loss for run in runs], axis=0)
    assert (gaps < bound).all()
    assert gaps[-1] < gaps[0] / 3


def test_a_rising_step_breaks_the_amsgrad_statement_and_is_refused():
    def rate(count):
        return jnp.where(count == 999, 1.0, 1e-6)

    tx = aj.amsgrad(rate, 1e-9, 0.5, 0.0, bias_correction=False, constraint=CUBE)
    iterates, _ = jax.jit(lambda: follow(tx, jnp.ones(1), jnp.ones((1000, 1))))()
    assert iterates[:-1].mean() + 1 > 1.99  # the formula would promise 0.006
    with pytest.raises(theory.HypothesisError, match="step size that never rises"):
        theory.amsgrad_bound(CUBE, np.ones(1), 1000, rate, 1e-9, 0.5)


@pytest.mark.parametrize(
    ("attempt", "hypothesis"),
    [
        (lambda: theory.sgd_bound(aj.sets.NonNegative(), M, 10), "bounded set"),
        (lambda: theory.adagrad_bound(None, M, 10), "bounded set"),
        (lambda: theory.adagrad_bound(CUBE, -M, 10), "nonnegative moments"),
        (lambda: theory.adagrad_bound(CUBE, M, 0), "at least one step"),
        (lambda: theory.amsgrad_step_size(CUBE, M, 0.9, 0.5), r"b1 / sqrt\(b2\) < 1"),
        (lambda: theory.amsgrad_bound(CUBE, M, 10, 0.1, b2=inverse_time(0.9)), "constant b2"),
        (
            lambda: theory.amsgrad_bound(CUBE, M, 10, 0.1, b1=lambda t: t / 20),
            "b1 that never rises",
        ),
    ],
)
def test_a_failed_hypothesis_is_named(attempt, hypothesis):
    with pytest.raises(theory.HypothesisError, match=hypothesis):
        attempt()
