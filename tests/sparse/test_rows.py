"""A `RowSparse` behaves as its dense array does, or raises with the remedy."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adagrad_jax as aj
from adagrad_jax.sparse import RowSparse, to_dense

_rng = np.random.default_rng(0)
TABLE = jnp.asarray(_rng.normal(size=(20, 3)), "float32")
IDS = jnp.array([[3, 3, -1], [19, 25, -30], [0, 7, 3]])
ROWS = jnp.asarray(_rng.normal(size=(3, 3, 3)), "float32")


def test_a_gradient_built_by_hand_supports_arithmetic():
    rows = jnp.ones((3, 3, 3))
    grads, dense = RowSparse(IDS, rows, 20), jnp.zeros((20, 3)).at[IDS].add(rows)
    chex.assert_trees_all_equal((2 * grads + -grads / 2).to_dense(), 1.5 * dense)
    chex.assert_trees_all_equal(np.ones((20, 3), "float32") + grads, 1 + dense)
    with pytest.raises(ValueError, match="must start with"):
        RowSparse(IDS, jnp.ones((9, 3)), 20)
    with pytest.raises(ValueError, match="Cannot add"):
        jnp.zeros((21, 3)) + grads


STOCK = {
    "scale": optax.scale(-1),
    "clip": optax.clip(1),
    "global norm": optax.clip_by_global_norm(1.0),
    "block rms": optax.clip_by_block_rms(1.0),
    "sgd": optax.sgd(0.1, 0.9),
    "adam": optax.adam(0.1),
    "schedule": optax.scale_by_schedule(lambda count: 2),
    "decay": optax.add_decayed_weights(0.1),
    "noise": optax.add_noise(0.1, 0.5, 0),
    "sign": optax.scale_by_sign(),
    "centralize": optax.centralize(),
    "zero nans": optax.zero_nans(),
    "zero": optax.set_to_zero(),
    "identity": optax.identity(),
    "nonnegative": optax.keep_params_nonnegative(),
    "multi steps": optax.MultiSteps(optax.sgd(0.1), 1),
    "if finite": optax.apply_if_finite(optax.identity(), 1),
}


@pytest.mark.parametrize("name", STOCK)
def test_a_stock_transformation_outside_lazy_is_right_or_raises(name):
    tx, grads = STOCK[name], RowSparse(IDS, jnp.ones((3, 3, 3)), 20)

    def apply(grads):
        return optax.apply_updates(TABLE, tx.update(grads, tx.init(TABLE), TABLE)[0])

    try:
        result = apply(grads)
    except (TypeError, ValueError, NotImplementedError, AttributeError):
        assert name not in ("zero", "identity", "if finite")
    else:
        chex.assert_trees_all_close(result, apply(grads.to_dense()))


@pytest.mark.parametrize(
    "tx", [optax.scale(0.1), aj.adagrad(0.1), aj.sgd(0.1), aj.primitives.running_max()]
)
def test_the_error_outside_lazy_gives_the_remedy(tx):
    with pytest.raises(TypeError, match=r"aj\.sparse\.lazy"):
        tx.update(RowSparse(IDS, jnp.ones((3, 3, 3)), 20), tx.init(TABLE), TABLE)


def test_stacks_of_different_depths_add_up():
    slabs = RowSparse(jnp.array([1, 2]), jnp.ones((2, 4, 3)), 2)
    rows = RowSparse(jnp.array([5, 0, 8]), ROWS[0], (2, 4))
    expected = np.zeros((2, 4, 3), "float32")
    expected[1] += 1
    expected[[1, 0], [1, 0]] -= ROWS[0, :2]
    chex.assert_trees_all_close(jax.jit(lambda: sum([slabs, -rows]).to_dense())(), expected)


def test_norms_and_checks_see_the_sum_of_duplicates_and_no_padding():
    @jax.jit
    def measure(rows):
        grads = {"table": RowSparse(IDS, rows, 20), "bias": ROWS[0], "frozen": None}
        dense = jax.tree.leaves(to_dense(grads))
        return (
            (aj.sparse.global_norm(grads), aj.sparse.all_finite(grads)),
            (optax.tree.norm(dense), jnp.isfinite(dense[1]).all()),
        )

    cases = [ROWS, ROWS.at[1, 1].set(jnp.nan), ROWS.at[0, :2].set(3e38), ROWS.at[2].set(jnp.inf)]
    for rows, finite in zip(cases, (True, True, False, False), strict=True):
        ours, theirs = measure(rows)
        chex.assert_trees_all_close(ours, theirs, rtol=1e-6)
        assert ours[1] == finite


def test_a_scaled_loss_is_unscaled_and_cast():
    def loss(table):
        return jnp.sin(table[IDS]).sum()

    @jax.jit
    def unscaled(table):
        grads = aj.sparse.grad(lambda t: 1024 * loss(t))(table)
        return aj.sparse.tree_map(lambda g: g.astype(jnp.float32) / 1024, grads).to_dense()

    half = TABLE.astype(jnp.float16)
    chex.assert_trees_all_close(unscaled(half), jax.grad(loss)(half.astype("float32")), atol=2e-3)


HABITS = {
    "unscale": lambda g: jax.tree.map(lambda x: x / 1024, g),
    "cast": lambda g: jax.tree.map(lambda x: x.astype(jnp.bfloat16), g),
    "optax cast": lambda g: optax.tree.cast(g, jnp.bfloat16),
    "norm": optax.tree.norm,
    "add": lambda g: jax.tree.map(jnp.add, g, g),
    "pmean": lambda g: jax.vmap(lambda _: jax.lax.pmean(g, "x"), axis_name="x")(jnp.ones(2)),
    "square": lambda g: aj.sparse.tree_map(lambda x: x * x, g),
}


@pytest.mark.parametrize("name", HABITS)
def test_habits_from_dense_gradients_give_their_remedy(name):
    with pytest.raises((TypeError, ValueError), match=r"aj\.sparse\..*global_norm"):
        jax.eval_shape(HABITS[name], RowSparse(IDS, ROWS, 20))


def test_accumulating_gives_the_whole_batchs_gradient_at_the_cost_of_its_rows():
    def loss(p, ids):
        return jnp.mean(jnp.sin(p["table"][ids] @ p["w"]))

    def in_parts(p, ids):
        return aj.sparse.accumulate(lambda ids: aj.sparse.value_and_grad(loss)(p, ids), ids)

    params = {"table": jnp.tile(TABLE, (1000, 1)), "w": ROWS[0], "count": jnp.int32(3)}
    compiled = jax.jit(in_parts).lower(params, IDS).compile()
    value, grads = compiled(params, IDS)
    expected = jax.jit(jax.value_and_grad(loss, allow_int=True))(params, IDS)
    assert grads.pop("count").dtype == expected[1].pop("count").dtype
    chex.assert_trees_all_close((value, to_dense(grads)), expected, atol=1e-6)
    assert compiled.memory_analysis().temp_size_in_bytes < 20_000
    with pytest.raises(ValueError, match="counts the microbatches"):
        aj.sparse.accumulate(sum, (IDS, IDS[:2]))
