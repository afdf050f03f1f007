"""Proximal steps, against CVXPY."""

import chex
import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from catalogue import train

import adagrad_jax as aj
from adagrad_jax.penalties import L1, ElasticNet, GroupLasso

CASES = {
    "l1": (L1(0.7), lambda x: 0.7 * cp.sum(cp.abs(x))),
    "net": (ElasticNet(0.7, 0.4), lambda x: 0.7 * cp.sum(cp.abs(x)) + 0.2 * cp.sum_squares(x)),
    "rows": (GroupLasso(2.0), lambda x: 2 * cp.sum(cp.norm(x, axis=1))),
    "columns": (GroupLasso(2.0, axis=0), lambda x: 2 * cp.sum(cp.norm(x, axis=0))),
    "leaf": (GroupLasso(2.0, axis=None), lambda x: 2 * cp.norm(x, "fro")),
}


@pytest.mark.parametrize(("name", "boxed"), [(name, False) for name in CASES] + [("net", True)])
def test_a_step_solves_its_subproblem(name, boxed, x64):
    penalty, expression = CASES[name]
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=(2, 6, 3)) * np.logspace(-2, 0.5, 6)[:, None]
    b = 10 ** rng.uniform(-1, 1, x.shape)
    box = aj.sets.Box(-1.0, [0.5, 0.5, -0.1]) if boxed else None
    tx = aj.preconditioned(0.5, metric=b, penalty=penalty, constraint=box)
    ours = optax.apply_updates(x, tx.update(g, tx.init(x), x)[0])

    v = cp.Variable(x.shape)
    model = cp.sum(cp.multiply(g, v) + cp.multiply(b, (v - x) ** 2)) + expression(v)
    rules = [v >= -1, v <= np.tile([0.5, 0.5, -0.1], (6, 1))] if boxed else []
    cp.Problem(cp.Minimize(model), rules).solve(cp.SCS, eps=1e-10)
    np.testing.assert_allclose(ours, v.value, atol=5e-5)
    np.testing.assert_array_equal(ours == 0, np.abs(v.value) < 1e-6)
    assert float(penalty.value(v.value)) == pytest.approx(expression(v).value)


@pytest.mark.parametrize("method", [aj.sgd, aj.adagrad, aj.amsgrad, aj.ftrl, aj.dual_averaging])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    ("penalty", "expected"), [(L1(1.0), [[0, 0], [2, 3]]), (GroupLasso(1.0), [[0, 0], [2.4, 3.2]])]
)
def test_methods_reach_the_penalised_optimum_with_exact_zeros(method, dtype, penalty, expected):
    target = jnp.array([[0.3, -0.4], [3.0, 4.0]], dtype)
    x, _ = train(
        method(0.5, penalty=penalty),
        jnp.ones((2, 2), dtype),
        3000,
        lambda x: jnp.sum((x - target) ** 2) / 2,
    )
    assert not x[0].any()
    np.testing.assert_allclose(
        x.astype("float32"), expected, atol=0.2 if method in (aj.ftrl, aj.dual_averaging) else 0.03
    )


def test_ftrl_finds_zeros_that_noise_hides_from_mirror_descent():
    rng = np.random.default_rng(0)
    a = rng.normal(size=(2000, 50))
    data = a, a[:, :5].sum(axis=1) + rng.normal(size=2000)

    def nonzeros(method):
        tx = method(0.3, penalty=L1(0.15))
        result = aj.minimize(squares, jnp.zeros(50), tx, steps=20_000, data=data, batch_size=1)
        return np.count_nonzero(result.params)

    def squares(x, batch):
        return jnp.mean((batch[0] @ x - batch[1]) ** 2) / 2

    assert nonzeros(aj.ftrl) == nonzeros(aj.dual_averaging) == 5
    assert nonzeros(aj.adagrad) > 25


def test_a_prefix_spares_the_bias():
    params, penalty = {"w": jnp.ones(2), "b": jnp.array(1.0)}, {"w": L1(10.0)}
    x, _ = train(aj.sgd(1.0, penalty=penalty), params, 1, lambda p: 0.0)
    chex.assert_trees_all_equal(x, {"w": jnp.zeros(2), "b": jnp.array(1.0)})
    assert aj.penalties.value(penalty, params) == 20


@pytest.mark.parametrize("penalty", [L1(1.0), GroupLasso(1.0)])
def test_a_zero_metric_or_step_is_harmless(penalty):
    x, zero = jnp.ones((1, 2)), jnp.zeros((1, 2))
    for rate, expected in ((1.0, -x), (0.0, zero)):
        tx = aj.adagrad(rate, eps=0.0, penalty=penalty)
        chex.assert_trees_all_equal(jax.jit(tx.update)(zero, tx.init(x), x)[0], expected)
