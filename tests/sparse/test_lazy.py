"""Lazy updates, against the dense run."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adagrad_jax as aj
from adagrad_jax.penalties import L1, ElasticNet, GroupLasso
from adagrad_jax.sparse import RowSparse, catch_up, lazy, to_dense

ROWS, STEPS = 30, 25
_rng = np.random.default_rng(0)
PARAMS = {
    "table": _rng.uniform(0.1, 0.4, (ROWS, 3)),
    "weights": _rng.uniform(0.1, 0.4, ROWS),
    "bias": np.array(0.2),
}


def run(tx, densify=False, size=6, params=PARAMS, ids=None, scale=1.0):
    """Trains on fixed gradients, with duplicate and padding ids; the last row is never touched."""
    rng = np.random.default_rng(1)
    ids = rng.choice([*range(ROWS - 1), ROWS + 5], (STEPS, size)) if ids is None else ids
    values = jnp.asarray(scale * rng.normal(size=(*ids.shape, 3)), params["table"].dtype)

    def body(carry, batch):
        ids, rows = batch
        grads = {
            "table": RowSparse(ids, rows, ROWS),
            "weights": RowSparse(ids[::-1], rows[:, 0], ROWS),
            "bias": rows[0, 0],
        }
        updates, state = tx.update(to_dense(grads) if densify else grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(body, (params, tx.init(params)), (ids, values))[0]


EXACT = {
    "sgd": aj.sgd(aj.schedules.inverse_sqrt(0.1)),
    "adagrad": aj.adagrad(0.1, 0.1),
    "rowwise": aj.rowwise_adagrad(0.1),
    "norm": aj.adagrad_norm(0.1),
    "rmsprop": aj.rmsprop(0.1),
    "adadelta": aj.adadelta(),
    "stock": optax.adagrad(0.1),
    "clipped": optax.chain(optax.clip_by_global_norm(1.0), aj.adagrad(0.1)),
    "injected": optax.inject_hyperparams(aj.adagrad)(0.1),
    "guarded": optax.apply_if_finite(aj.rmsprop(0.1), 1),
    "partition": optax.partition(
        {"a": aj.rowwise_adagrad(0.1), "b": optax.sgd(0.1)},
        {"table": "a", "weights": "b", "bias": "b"},
    ),
    "box": aj.adagrad(
        0.3, constraint=aj.sets.Box({"table": np.linspace(0, 0.1, ROWS)[:, None]}, 0.5)
    ),
    "max norm": aj.adagrad(0.3, constraint={"table": aj.sets.L2Ball(0.7, axis=-1)}),
}


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("size", [6, 2 * ROWS])
def test_lazy_equals_the_dense_run(name, size, x64):
    dense, sparse = run(EXACT[name], True, size)[0], run(lazy(EXACT[name]), False, size)[0]
    chex.assert_trees_all_close(sparse, dense, atol=1e-12)


@pytest.mark.parametrize(
    "tx",
    [
        aj.ftrl(0.1, penalty=L1(0.5), penalize="sum", constraint=aj.sets.NonNegative()),
        aj.dual_averaging(
            0.1, penalty={"table": GroupLasso(0.1), "weights": ElasticNet(0.05, 0.1)}
        ),
    ],
)
def test_leaders_equal_the_dense_run_after_catching_up(tx, x64):
    params = optax.tree.zeros_like(PARAMS)
    sparse, state = run(lazy(tx), params=params)
    chex.assert_trees_all_close(
        catch_up(lazy(tx), state, sparse)[0], run(tx, True, params=params)[0], atol=1e-9
    )


@pytest.mark.parametrize(
    "tx",
    [
        aj.adagrad(0.1, 1.0, weight_decay=0.3),
        aj.adagrad(0.1, 1.0, penalty=ElasticNet(0.05, 0.2)),
        aj.rowwise_adagrad(0.1, 1.0, penalty={"table": GroupLasso(0.15)}),
        aj.ftrl(0.1, 1.0, penalty=L1(0.1)),
        aj.adam(0.1, weight_decay=0.3),
    ],
)
def test_missed_decay_and_penalties_are_paid_in_closed_form(tx, x64):
    # With zero gradients only the shrinkage acts, whenever a row happens to be touched.
    (params, state), dense = run(lazy(tx), scale=0.0), run(tx, True, scale=0.0)[0]
    chex.assert_trees_all_equal(params["table"][-1], PARAMS["table"][-1])
    assert not np.allclose(dense["table"], PARAMS["table"])
    params, state = catch_up(lazy(tx), state, params)
    chex.assert_trees_all_close(params, dense, atol=1e-12)
    chex.assert_trees_all_close(catch_up(lazy(tx), state, params), (params, state), atol=1e-15)


def test_catching_up_decays_an_idle_metric(x64):
    tx = aj.adadelta()
    params, state = run(lazy(tx))
    chex.assert_trees_all_close(
        catch_up(lazy(tx), state, params)[1].inner, run(tx, True)[1], atol=1e-12
    )


@pytest.mark.parametrize(
    "tx", [aj.adam(0.1), aj.sgd(0.1, 0.9), optax.adamw(0.1), optax.rmsprop(0.1)]
)
def test_momentum_and_stock_averages_pause_on_untouched_rows(tx, x64):
    ids = np.array([[0], [1], [1]])
    (early, before), (late, state) = run(lazy(tx), ids=ids[:1]), run(lazy(tx), ids=ids)
    settled, after = catch_up(lazy(tx), state, late)
    chex.assert_trees_all_equal(early["table"][0], late["table"][0])
    chex.assert_trees_all_equal((settled, after.inner), (late, state.inner))
    for old, new in zip(jax.tree.leaves(before.inner), jax.tree.leaves(state.inner), strict=True):
        if old.ndim:
            chex.assert_trees_all_equal(old[0], new[0])


@pytest.mark.parametrize("method", [aj.adagrad, aj.ftrl])
def test_rare_rows_get_the_whole_penalty(method):
    def loss(w, ids):
        return jnp.mean((w[ids] - 1) ** 2) / 2

    # Each row is seen a tenth of the time, so the optimum is 1 - 10 * 0.02.
    tx = lazy(method(0.3, penalty=L1(0.02)))
    result = aj.minimize(
        loss, jnp.zeros(10), tx, steps=40_000, data=np.arange(10), batch_size=1, sampling="shuffle"
    )
    np.testing.assert_allclose(result.params, 0.8, atol=0.03)


def test_half_precision_tables_follow_the_dense_run():
    params, tx = optax.tree.cast(jax.tree.map(jnp.asarray, PARAMS), jnp.bfloat16), aj.adagrad(1e-3)
    ids = np.random.default_rng(0).permuted(np.tile(np.arange(ROWS), (STEPS, 1)), axis=1)[:, :6]
    chex.assert_trees_all_equal(
        run(lazy(tx), params=params, ids=ids)[0], run(tx, True, params=params, ids=ids)[0]
    )


def test_wrappers_outside_lazy(x64):
    tx = aj.adagrad(0.1)
    _, state = run(aj.averaged(optax.apply_if_finite(lazy(tx), 1)))
    chex.assert_trees_all_close(aj.average(state), aj.average(run(aj.averaged(tx), True)[1]))


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (aj.adagrad(0.1, constraint=aj.sets.L2Ball()), "ties the rows"),
        (aj.adagrad(0.1, constraint={"table": aj.sets.Simplex(axis=0)}), "ties the rows"),
        (aj.adagrad(0.1, constraint={"weights": aj.sets.Simplex(axis=-1)}), "ties the rows"),
        (
            optax.chain(
                optax.masked(
                    aj.sgd(0.1, constraint=aj.sets.L1Ball()),
                    {"table": True, "weights": False, "bias": False},
                )
            ),
            "ties the rows",
        ),
        (aj.adagrad(0.1, penalty={"table": GroupLasso(1.0, axis=0)}), "ties the rows"),
        (optax.chain(optax.MultiSteps(aj.sgd(0.1), 2).gradient_transformation()), "MultiSteps"),
        (aj.averaged(aj.sgd(0.1)), "averaged"),
        (aj.accelerated_adagrad(0.1), "lazily"),
        (aj.full_matrix_adagrad(0.1), "lazily"),
    ],
)
def test_what_cannot_be_right_is_refused(tx, message, x64):
    with pytest.raises(ValueError, match=message):
        run(lazy(tx))


@pytest.mark.parametrize(
    "inner",
    [
        aj.adagrad(0.1),
        aj.rowwise_adagrad(0.1, weight_decay=0.1),
        aj.ftrl(0.1, penalty=L1(0.1)),
        aj.rmsprop(0.1, constraint=aj.sets.L2Ball(axis=-1)),
        optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1, eps=1e-4)),
    ],
)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])  # XLA's CPU scatter has no bfloat16
def test_a_donated_step_copies_no_table(inner, dtype):
    tx = lazy(inner)

    def advance(table, state, ids):
        grads = aj.sparse.grad(lambda t: jnp.sum(t[ids] ** 2))(table)
        updates, state = tx.update(grads, state, table)
        return optax.apply_updates(table, updates), state

    def compiled(rows):
        table, ids = jax.ShapeDtypeStruct((rows, 16), dtype), jax.ShapeDtypeStruct((64,), "int32")
        return (
            jax.jit(advance, donate_argnums=(0, 1))
            .lower(table, jax.eval_shape(tx.init, table), ids)
            .compile()
        )

    small, large = compiled(10**4), compiled(10**7)
    assert large.memory_analysis().temp_size_in_bytes == small.memory_analysis().temp_size_in_bytes
    assert not re.search(r"\[10000000[^=]* copy\(", large.as_text())
