"""What every optimizer promises to the rest of the JAX ecosystem."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from catalogue import METHODS, OPTIMIZERS, loss, start, step, train
from flax import nnx
from flax.training.train_state import TrainState

assert_close = functools.partial(chex.assert_trees_all_close, rtol=1e-4, atol=1e-5)


@pytest.fixture(params=OPTIMIZERS)
def tx(request):
    return OPTIMIZERS[request.param]


@functools.cache
def after(tx, steps):
    return train(tx, start(), steps)[0]


def test_it_descends(tx):
    assert loss(after(tx, 3)) < loss(start())


def test_eager_and_jit_match_scan_with_one_compilation_and_donation(tx, compilations):
    eager = start(), tx.init(start())
    for _ in range(3):
        eager = step(tx, *eager)
    jitted = jax.jit(functools.partial(step, tx), donate_argnums=(0, 1))
    params = start()
    carry = params, tx.init(params)
    compilations.clear()
    for _ in range(3):
        carry = jitted(*carry)
    assert len(compilations) == 1
    assert_close(eager[0], carry[0], after(tx, 3))


def test_vmap_runs_each_member_alone(tx):
    other = jax.tree.map(lambda x: -x, start())
    both = jax.vmap(lambda x: train(tx, x, 3)[0])(
        jax.tree.map(lambda *x: jnp.stack(x), start(), other)
    )
    assert_close(jax.tree.map(lambda x: x[0], both), after(tx, 3))


@pytest.mark.parametrize(
    ("params", "grads"),
    [
        ("float32",) * 2,
        ("bfloat16",) * 2,
        ("bfloat16", "float32"),
        ("float16",) * 2,
        ("float32", "float64"),
        ("float64",) * 2,
    ],
)
def test_dtypes_are_stable(tx, params, grads, x64):
    state = jax.eval_shape(tx.init, start(params))
    updates, new_state = jax.eval_shape(tx.update, start(grads), state, start(params))
    assert jax.tree.map(jax.typeof, new_state) == jax.tree.map(jax.typeof, state)
    chex.assert_trees_all_equal_shapes_and_dtypes(updates, start(grads))
    widths = {x.dtype.itemsize for x in jax.tree.leaves(state)}
    assert widths <= ({4, 8} if params == "float64" else {4})


def test_extra_arguments_are_accepted_in_a_chain(tx):
    chain = optax.chain(optax.clip_by_global_norm(100.0), tx)
    grads = jax.grad(loss)(start())
    updates, _ = jax.jit(chain.update)(grads, chain.init(start()), start(), value=1.0, unheard_of=2)
    assert_close(optax.apply_updates(start(), updates), after(tx, 1))


def test_partition_and_masked_update_their_own_leaves(tx):
    params = {"own": start(), "other": jnp.ones(2)}
    labels = {"own": "ours", "other": "frozen"}
    partition = optax.partition({"ours": tx, "frozen": optax.set_to_zero()}, labels)
    assert_close(train(partition, params, 3)[0], {"own": after(tx, 3), "other": jnp.ones(2)})
    masked = optax.masked(tx, {"own": True, "other": False})
    assert_close(train(masked, params, 3)[0]["own"], after(tx, 3))


def test_multi_steps_takes_one_step_for_several_gradients(tx):
    assert_close(train(optax.MultiSteps(tx, 2), start(), 6)[0], after(tx, 3))
    half = jax.eval_shape(lambda x: train(optax.MultiSteps(tx, 2), x, 6)[0], start(jnp.bfloat16))
    assert half["w"].dtype == jnp.bfloat16


def test_apply_if_finite_skips_a_bad_gradient(tx):
    guarded = optax.apply_if_finite(tx, 1)
    bad = jax.tree.map(lambda x: x * jnp.nan, start())
    _, state = jax.jit(guarded.update)(bad, guarded.init(start()), start())
    assert_close(train(guarded, start(), 3, state=state)[0], after(tx, 3))


@pytest.mark.parametrize("name", METHODS)
def test_inject_hyperparams_changes_nothing_and_compiles_once(name, compilations):
    injected = optax.inject_hyperparams(METHODS[name])(learning_rate=0.1)
    carry = step(injected, *step(injected, start(), injected.init(start())))
    compilations.clear()
    params, state = step(injected, *carry)
    assert not compilations
    assert_close(params, after(OPTIMIZERS[name], 3))
    state.hyperparams["learning_rate"] = jnp.array(0.05)
    assert loss(step(injected, params, state)[0]) != loss(step(injected, params, carry[1])[0])


def test_linen_train_state(tx):
    model, x = nn.Dense(2), jnp.ones((1, 3))
    params = model.init(jax.random.key(0), x)

    def objective(params):
        return jnp.sum((model.apply(params, x) - 1) ** 2)

    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    advance = jax.jit(lambda s: s.apply_gradients(grads=jax.grad(objective)(s.params)))
    assert_close(advance(advance(state)).params, train(tx, params, 2, objective)[0])


def test_nnx_optimizer(tx):
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    expected = train(tx, nnx.to_pure_dict(nnx.state(model)), 2)[0]
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def advance(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: loss(nnx.state(m)))(model))

    advance(model, optimizer)
    advance(model, optimizer)
    assert_close(nnx.to_pure_dict(nnx.state(model)), expected)


def test_empty_trees_and_leaves(tx):
    assert tx.update({}, tx.init({}), {})[0] == {}
    params = start() | {"empty": jnp.zeros((0, 2)), "absent": None}
    assert_close(train(tx, params, 3)[0], params | after(tx, 3))


def test_leaves_without_gradients_are_left_alone(tx):
    params = start() | {"count": jnp.array([7], jnp.uint32)}
    grads = jax.grad(lambda p: loss({k: p[k] for k in "wb"}), allow_int=True)(params)
    updates, _ = tx.update(grads, tx.init(params), params)
    moved = optax.apply_updates(params, updates)
    assert_close(moved, params | after(tx, 1))
    assert moved["count"].dtype == jnp.uint32


@pytest.mark.parametrize("name", METHODS)
def test_a_none_gradient_freezes_the_leaf_and_its_state(name):
    tx = OPTIMIZERS[name]
    params, state = train(tx, start(), 1)
    updates, new_state = tx.update({"w": None, "b": jnp.array(1.0)}, state, params)
    chex.assert_trees_all_equal(optax.apply_updates(params, updates)["w"], params["w"])
    for (path, old), new in zip(
        jax.tree.leaves_with_path(state), jax.tree.leaves(new_state), strict=True
    ):
        if "'w'" in jax.tree_util.keystr(path):
            chex.assert_trees_all_equal(old, new)


def test_a_gradient_of_the_wrong_shape_is_refused(tx):
    params = {"layer": {"w": jnp.ones((2, 1))}}
    with pytest.raises(ValueError, match=r"\['layer'\]\['w'\] has shape \(2, 1\)"):
        tx.update({"layer": {"w": jnp.ones(2)}}, tx.init(params), params)


def test_a_nan_gradient_shows_in_the_update(tx):
    grads = start() | {"b": jnp.array(jnp.nan)}
    assert jnp.isnan(tx.update(grads, tx.init(start()), start())[0]["b"])


@pytest.mark.parametrize("name", METHODS)
def test_a_negative_step_is_refused_when_built(name):
    with pytest.raises(ValueError, match=r"`learning_rate` is -0\.1"):
        METHODS[name](-0.1)
