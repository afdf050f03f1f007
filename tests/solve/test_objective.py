"""The loss that a run reports is the one that it minimises."""

import jax.numpy as jnp
import numpy as np
import pytest

import adagrad_jax as aj
from adagrad_jax.solve._data import covering_batches


def test_the_batches_of_a_pass_count_each_row_once():
    for rows in range(1, 40):
        for batch_size in (1, 2, 7, 12, 31, 64):
            batches, weights = covering_batches(rows, batch_size)
            assert batches.shape[1] == batch_size
            assert weights.min() > 0
            counts = np.bincount(batches.ravel(), np.repeat(weights, batch_size))
            np.testing.assert_allclose(counts, np.ones(rows))


def measured(loss, data, batch_size, tx=aj.sgd(0.1)):  # noqa: B008
    return aj.minimize(loss, 1.0, tx, steps=0, data=data, batch_size=batch_size, average=False)


def test_a_half_precision_loss_is_summed_in_full_precision():
    ones = np.ones(5_000_000, jnp.bfloat16)
    assert measured(lambda x, v: jnp.mean(v) * x.astype(v.dtype), ones, 64).loss == 1


def test_a_summed_loss_is_averaged_over_batches():
    values, tx = np.linspace(0, 1, 20_011), aj.sgd(0.1, constraint=aj.sets.Box(0.0, 1.0))
    result = measured(lambda x, v: jnp.sum(x * v**2), values, 100, tx)
    assert result.loss == pytest.approx(100 * np.mean(values**2), rel=1e-6)
    assert result.loss <= result.gap <= 1.00001 * result.loss


def test_a_loss_that_couples_its_rows_sees_batches_of_the_given_size():
    values = np.random.default_rng(0).normal(size=16_400)
    result = measured(lambda x, v: x * jnp.max(v), values, 4)
    assert result.loss == pytest.approx(values.reshape(-1, 4).max(axis=1).mean(), rel=1e-5)


def test_integers_that_would_wrap_are_refused():
    with pytest.raises(ValueError, match="3000000000, which does not fit"):
        measured(lambda x, v: x * v.mean(), np.array([1, 3 * 10**9]), 1)


def test_a_sampled_run_that_converges_early_records_its_loss():
    options = {"steps": 10_000, "tol": 1e-3, "data": np.ones(8), "batch_size": 2}
    result = aj.minimize(lambda x, v: jnp.mean((x - v) ** 2), 0.0, aj.sgd(0.1), **options)
    assert result.converged
    assert result.history.step.tolist() == [result.steps] != [10_000]
    assert result.history.loss[0] == result.loss < 1e-6


def test_an_nnx_model_trains_its_parameters_and_carries_its_other_state():
    nnx = pytest.importorskip("flax.nnx")

    class Counter(nnx.Variable):
        pass

    class Model(nnx.Module):
        def __init__(self):
            self.norm = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
            self.drop = nnx.Dropout(0.5, rngs=nnx.Rngs(1))
            self.kept = Counter(jnp.zeros(16))

    def loss(model, batch):
        model.kept[...] += model.drop(jnp.ones(16)) / 2
        return jnp.mean((model.norm(batch) - 2) ** 2)

    model, options = Model(), {"steps": 20, "data": np.full((8, 1), 5.0), "batch_size": 4}
    result = aj.minimize(loss, model, aj.sgd(0.25), **options)
    trained = aj.minimize(loss, result, aj.sgd(0.25), **options).params
    np.testing.assert_allclose([trained.norm.mean[0], trained.norm.bias[0]], [5, 2], rtol=1e-5)
    assert 5 < trained.kept[...].min() < trained.kept[...].max() < 35
    assert model.norm.mean[0] == model.kept[0] == 0
