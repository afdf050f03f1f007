"""Row-sparse gradients have the dense gradient's values."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import adagrad_jax as aj
from adagrad_jax.sparse import RowSparse, to_dense

TABLE = jax.random.normal(jax.random.key(0), (20, 3))
IDS = jnp.array([[3, 3, -1], [19, 25, -30], [0, 7, 3]])

LOOKUPS = {
    "index": lambda t: t[IDS],
    "scalar": lambda t: t[IDS[0, 0]] + t[IDS[1, 1]],
    "unsigned": lambda t: t[jnp.array([1, 1, 200], jnp.uint8)],
    "no ids": lambda t: t[IDS[:0]].sum() + t[IDS].sum(),
    "fill": lambda t: jnp.take(t, IDS, axis=0, fill_value=0),
    "clip": lambda t: jnp.take(t, IDS, axis=0, mode="clip"),
    "wrap": lambda t: jnp.take(t, IDS, axis=0, mode="wrap"),
    "padded": lambda t: jnp.where((IDS >= 0).reshape(3, 3, *[1] * (t.ndim - 1)), t[IDS], 0),
    "twice": lambda t: t[IDS] * t[IDS.T],
    "jit": lambda t: jax.jit(lambda t, i: jnp.tanh(t[i]))(t, IDS),
    "vmap": lambda t: jax.vmap(lambda i: t[i])(IDS),
    "vmap of scalars": lambda t: jax.vmap(jax.vmap(lambda i: t[i]), out_axes=1)(IDS),
    "remat": lambda t: jax.checkpoint(lambda t: jnp.tanh(jax.jit(lambda u: u[IDS])(t)))(t),
    "cast": lambda t: t.astype(jnp.bfloat16)[jnp.array([1, 4])].astype(jnp.float32),
    "returned by jit": lambda t: jax.jit(lambda t: (t, 1.0))(t)[0][IDS],
    "frozen elsewhere": lambda t: t[IDS] * jax.lax.stop_gradient(t).sum(),
}
OTHER_USES = {
    "tied": lambda t: t[IDS] @ t.T,
    "scaled first": lambda t: (2 * t)[IDS],
    "columns": lambda t: t[:, jnp.array([0, 1])],
    "entries": lambda t: t[IDS, 1],
    "scan": lambda t: jax.lax.scan(lambda c, i: (c, t[i]), 0, IDS)[1],
    "dense under jit": lambda t: t[IDS] + jax.jit(jnp.sum)(t),
    "batched tables": lambda t: jax.vmap(lambda row, i: row[i])(t, jnp.arange(20) % 3),
}


def objective(lookup):
    return lambda table: jnp.sum(jnp.sin(lookup(table)))


@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.parametrize(
    "table", [TABLE, TABLE[:, 0], TABLE[..., None] * jnp.ones(2)], ids=["2d", "1d", "3d"]
)
def test_lookups_give_the_dense_values(name, table):
    loss = objective(LOOKUPS[name])
    value, grads = jax.jit(aj.sparse.value_and_grad(loss))(table)
    assert isinstance(grads, RowSparse)
    chex.assert_trees_all_close(
        (value, grads.to_dense()), jax.jit(jax.value_and_grad(loss))(table), atol=1e-5
    )


@pytest.mark.parametrize("name", OTHER_USES)
def test_any_other_use_gives_the_dense_gradient_or_an_error(name):
    loss = objective(lambda p: OTHER_USES[name](p["table"]))
    params = {"table": TABLE}
    chex.assert_trees_all_close(aj.sparse.grad(loss)(params), jax.grad(loss)(params), atol=1e-5)
    with pytest.raises(ValueError, match=r"\['table'\] is named in `tables`, but `\w+` uses it"):
        aj.sparse.grad(loss, tables={"table": True})(params)


def test_tables_can_be_chosen_and_aux_is_returned():
    def loss(p, scale, name):
        return scale * (p["a"][IDS] * p[name][IDS]).sum(), {"rows": p["a"][0]}

    params = {"a": TABLE, "b": -TABLE, "unused": TABLE, "none": None}
    tables = {"b": True, "unused": True}
    grads, aux = aj.sparse.grad(loss, has_aux=True, tables=tables)(params, 2.0, name="b")
    assert [isinstance(grads[k], RowSparse) for k in ("a", "b", "unused")] == [False, True, True]
    chex.assert_trees_all_close(
        (to_dense(grads), aux), jax.grad(loss, has_aux=True)(params, 2.0, name="b")
    )


class Linen(nn.Module):
    @nn.compact
    def __call__(self, ids):
        return nn.Dense(1)(nn.remat(nn.Embed)(20, 3, name="embed")(ids)).sum() ** 2


def test_a_linen_model_trains_as_with_dense_gradients():
    params = Linen().init(jax.random.key(0), IDS[2])

    def run(grad, tx):
        state = TrainState.create(apply_fn=Linen().apply, params=params, tx=tx)
        advance = jax.jit(lambda s, ids: s.apply_gradients(grads=grad(s.apply_fn)(s.params, ids)))
        return advance(advance(state, IDS[0]), IDS[2]).params

    assert isinstance(
        aj.sparse.grad(Linen().apply)(params, IDS[0])["params"]["embed"]["embedding"], RowSparse
    )
    tx = aj.adagrad(0.1)
    chex.assert_trees_all_close(
        run(aj.sparse.grad, aj.sparse.lazy(tx)), run(jax.grad, tx), atol=1e-6
    )


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.norm = nnx.Embed(20, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)
        self.dropout, self.out = nnx.Dropout(0.2, rngs=rngs), nnx.Linear(3, 1, rngs=rngs)

    def __call__(self, ids):
        return jnp.sum(self.out(self.dropout(self.norm(self.embed(ids)))) ** 2)


def test_an_nnx_model_trains_and_keeps_its_other_state():
    def run(grad, tx):
        model = Nnx(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        advance = nnx.jit(lambda m, o, ids: o.update(m, grad(Nnx.__call__)(m, ids)))
        for ids in (IDS[0], IDS[2], IDS[0]):
            updates = advance(model, optimizer, ids)
        return nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngKey))), updates

    tx = aj.adagrad(0.1, 0.1, constraint={"embed": aj.sets.L2Ball(5.0, axis=-1)})
    (sparse, updates), (dense, _) = run(aj.sparse.grad, aj.sparse.lazy(tx)), run(nnx.grad, tx)
    assert isinstance(updates["embed"]["embedding"], RowSparse)
    chex.assert_trees_all_close(sparse, dense, atol=1e-5)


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
