"""`migrate` opens the states of release 0.1.0 whose structure has changed.

`checkpoints/0.1.0/changed/` was written by that release, by running this file as a script. Each
holds the parameters and state after the first half of the steps, and what that release read from
them.
"""

from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import adagrad_jax as aj
from adagrad_jax.sparse import RowSparse, catch_up, lazy

STORED = Path(__file__).with_name("checkpoints") / "0.1.0" / "changed"
X0 = {"table": np.linspace(0.5, 1.5, 20, dtype="float32").reshape(10, 2)}
_rng = np.random.default_rng(0)
IDS, ROWS = _rng.integers(8, size=(40, 1)), _rng.normal(size=(40, 1, 2)).astype("float32")
FIRST, SECOND = slice(0, 20), slice(20, 40)
COSINE = optax.cosine_decay_schedule(0.2, 40)

CHANGED = {
    "scheduled-decay": lambda: lazy(aj.adagrad(COSINE, weight_decay=0.2)),
    "injected": lambda: lazy(optax.inject_hyperparams(aj.rmsprop)(0.1, weight_decay=0.2)),
    "averaged-lazy": lambda: aj.averaged(lazy(aj.adagrad(0.1)), lambda count: count + 1),
    "dual-averaging": lambda: lazy(aj.dual_averaging(COSINE, penalty=aj.penalties.L1(0.01))),
}


def run(tx, steps, params=X0, state=None, dense=False):
    def body(carry, batch):
        grads = {"table": RowSparse(*batch, 10)}
        updates, state = tx.update(
            aj.sparse.to_dense(grads) if dense else grads, carry[1], carry[0]
        )
        return (optax.apply_updates(carry[0], updates), state), None

    carry = params, tx.init(params) if state is None else state
    return jax.lax.scan(body, carry, (IDS[steps], ROWS[steps]))[0]


def opened(name):
    tx, stored = (
        CHANGED[name](),
        serialization.msgpack_restore((STORED / f"{name}.msgpack").read_bytes()),
    )
    like = jax.tree.map(jnp.asarray, X0), tx.init(X0)
    params, state = aj.migrate(stored["saved"], like)
    chex.assert_trees_all_equal_shapes_and_dtypes((params, state), like)
    return tx, params, state, stored["read"]


@pytest.mark.parametrize("name", ["scheduled-decay", "injected"])
def test_rows_that_were_behind_get_what_that_release_owed_them(name):
    tx, params, state, settled = opened(name)
    assert not np.allclose(params["table"], settled["table"], rtol=1e-2)
    chex.assert_trees_all_close(catch_up(tx, state, params)[0], settled, rtol=1e-5)


def test_a_migrated_run_goes_on_as_the_dense_run_from_that_point():
    tx, params, state, settled = opened("scheduled-decay")
    dense = aj.adagrad(COSINE, weight_decay=0.2)
    expected = run(dense, SECOND, settled, state.inner.state, dense=True)[0]
    params, state = run(tx, SECOND, params, state)
    chex.assert_trees_all_close(catch_up(tx, state, params)[0], expected, atol=1e-6)


def test_a_migrated_lazy_average_covers_the_whole_run():
    tx, params, state, mean = opened("averaged-lazy")
    chex.assert_trees_all_close(aj.average(state), mean, atol=1e-6)
    params, state = run(tx, SECOND, params, state)
    whole = run(aj.averaged(aj.adagrad(0.1), lambda count: count + 1), slice(None), dense=True)[1]
    chex.assert_trees_all_close(aj.average(state, params), aj.average(whole), atol=1e-6)
    with pytest.raises(ValueError, match="needs the parameters"):
        aj.average(state)


def test_migrated_dual_averaging_goes_on_from_where_it_was():
    tx, params, state, settled = opened("dual-averaging")
    chex.assert_trees_all_close(catch_up(tx, state, params)[0], settled, atol=1e-6)
    stand_still = {"table": RowSparse(jnp.array([0]), jnp.zeros((1, 2)), 10)}
    updates, state = tx.update(stand_still, state, params)
    moved = catch_up(tx, state, optax.apply_updates(params, updates))[0]
    # One more step of the schedule shortens the way from the start by under a tenth.
    np.testing.assert_allclose(moved["table"][:8], settled["table"][:8], atol=0.03)


def through_flax(tree, folder):
    return serialization.msgpack_restore(serialization.to_bytes(tree))


def through_orbax(tree, folder):
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", tree)
        return checkpointer.restore(folder / "saved")


@pytest.mark.filterwarnings("ignore:.*[Ss]harding info:UserWarning")
@pytest.mark.parametrize("store", [through_flax, through_orbax])
def test_todays_state_passes_through_and_a_constant_rate_can_become_a_schedule(store, tmp_path):
    def wrapped(rate):
        inner = {"a": lazy(aj.adam(rate, weight_decay=0.1)), "b": optax.set_to_zero()}
        return optax.chain(optax.identity(), optax.partition(inner, {"table": "a"}))

    saved = {
        "new": run(wrapped(COSINE), FIRST),
        "old": run(lazy(aj.sgd(0.1, weight_decay=1)), FIRST),
    }
    tx = lazy(aj.sgd(jnp.array(0.1), weight_decay=1))
    like = {"new": (X0, wrapped(COSINE).init(X0)), "old": (X0, tx.init(X0))}
    found = aj.migrate(store(saved, tmp_path), like)
    chex.assert_trees_all_equal(found["new"], saved["new"])
    np.testing.assert_allclose(
        catch_up(tx, *found["old"][::-1])[0]["table"][-1], 0.9**20 * X0["table"][-1], rtol=1e-5
    )


def test_the_state_of_an_nnx_optimizer_passes_through():
    optimizer = nnx.Optimizer(nnx.Linear(2, 1, rngs=nnx.Rngs(0)), aj.adagrad(0.1, 3), wrt=nnx.Param)
    saved = nnx.state(optimizer)
    stored = through_flax(nnx.to_pure_dict(saved), None)
    found = aj.migrate(stored, jax.tree.map(jnp.zeros_like, saved))
    chex.assert_trees_all_equal(found, saved)


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (aj.adam(0.1).init(X0), "at inner/direction"),
        (aj.sgd(0.1).init(X0), "at inner/metric"),
        (aj.adagrad(0.1).init({"table": jnp.ones(3)}), r"shape is \(10, 2\)"),
        (aj.adagrad(0.1).init({"other": jnp.ones(3)}), "table: `like` has no place"),
    ],
)
def test_nothing_stored_is_dropped_and_nothing_missing_is_made_up(like, message):
    with pytest.raises(ValueError, match=message):
        aj.migrate(through_flax(aj.adagrad(0.1).init(X0), None), like)


def test_stored_numbers_are_not_rounded():
    with pytest.raises(ValueError, match="float64, which does not fit float32"):
        aj.migrate({"x": np.ones(1)}, {"x": jnp.ones(1)})


if __name__ == "__main__":
    assert not hasattr(aj, "migrate"), "Run this with release 0.1.0."
    STORED.mkdir(exist_ok=True)
    for name, build in CHANGED.items():
        params, state = run(build(), FIRST)
        read = aj.average(state) if "averaged" in name else catch_up(build(), state, params)[0]
        data = serialization.to_bytes({"saved": (params, state), "read": read})
        (STORED / f"{name}.msgpack").write_bytes(data)
