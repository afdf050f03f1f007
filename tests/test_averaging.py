"""The average of the iterates, dense and lazy, against the iterates themselves."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from catalogue import follow

import adagrad_jax as aj
from adagrad_jax.sparse import RowSparse, lazy

_rng = np.random.default_rng(0)
X0, IDS = _rng.normal(size=(12, 3)), _rng.integers(11, size=(50, 2))
SPARSE = jax.vmap(lambda ids, rows: RowSparse(ids, rows, 12))
ROWS = _rng.normal(size=(50, 2, 3))
WEIGHTS = [None, lambda count: count + 1, lambda count: count >= 30]


@pytest.mark.parametrize("weight", WEIGHTS)
@pytest.mark.parametrize("sparse", [False, True])
def test_average_covers_the_points_where_gradients_were_taken(weight, sparse, x64):
    tx, grads = optax.adagrad(0.1), SPARSE(IDS, ROWS)
    if sparse:
        tx = optax.apply_if_finite(lazy(tx), 1)
    else:
        grads = jax.vmap(RowSparse.to_dense)(grads)
    iterates, state = follow(aj.averaged(tx, weight), X0, grads)
    weights = None if weight is None else weight(np.arange(len(IDS)))
    expected = np.average([X0, *iterates[:-1]], axis=0, weights=weights)
    np.testing.assert_allclose(aj.average(state), expected, rtol=1e-12)
    np.testing.assert_allclose(aj.average(state, iterates[-1]), expected, rtol=1e-12)


@pytest.mark.parametrize("wrap", [lambda tx: tx, lazy])
def test_before_any_weight_the_average_is_the_parameters_or_nan(wrap):
    params = {"x": jnp.ones(2, jnp.bfloat16), "count": jnp.arange(2)}
    state = aj.averaged(wrap(aj.sgd(0.1))).init(params)
    chex.assert_trees_all_equal(aj.average(state, params), params, strict=True)
    assert jnp.isnan(aj.average(state)["x"]).all()


@pytest.mark.parametrize(
    "tx",
    [
        aj.adagrad(0.1, weight_decay=0.1),
        aj.ftrl(0.1, penalty=aj.penalties.L1(0.1)),
        aj.adagrad(0.1, constraint=aj.sets.NonNegative()),
        aj.dual_averaging(optax.linear_schedule(0.0, 0.1, 10)),
    ],
)
def test_there_is_no_lazy_average_if_untouched_rows_move(tx):
    state = follow(aj.averaged(lazy(tx)), X0.astype("float32"), SPARSE(IDS, ROWS))[1]
    with pytest.raises(ValueError, match="no average"):
        aj.average(state)
    assert jnp.isnan(jax.jit(aj.average)(state)).all()


def test_a_set_that_holds_the_start_keeps_the_lazy_average(x64):
    tx, grads = aj.adagrad(0.3, constraint=aj.sets.NonNegative()), SPARSE(IDS, ROWS)
    dense = follow(aj.averaged(tx), abs(X0), jax.vmap(RowSparse.to_dense)(grads))[1]
    found = aj.average(follow(aj.averaged(lazy(tx)), abs(X0), grads)[1])
    np.testing.assert_allclose(found, aj.average(dense), atol=1e-12)


@pytest.mark.parametrize("weight", WEIGHTS[:2])
def test_average_is_accurate_after_ten_million_float32_steps(weight):
    steps, tx = 10**7, aj.averaged(optax.identity(), weight)

    def body(t, state):
        return tx.update(jnp.float32(0), state, jnp.where(t < steps // 2, 0.1, 0.7))[1]

    state = jax.lax.fori_loop(0, steps, body, tx.init(jnp.float32(0)))
    assert aj.average(state).dtype == jnp.float32
    assert float(aj.average(state)) == pytest.approx(0.4 if weight is None else 0.55, rel=3e-7)
