"""What every optimizer promises to the rest of the JAX ecosystem."""

import functools
import inspect

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from catalogue import METHODS, OPTIMIZERS, after, loss, start, step, train

assert_close = functools.partial(chex.assert_trees_all_close, rtol=1e-5, atol=1e-6)


@pytest.fixture(params=OPTIMIZERS)
def tx(request):
    return OPTIMIZERS[request.param]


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
    members = start(), jax.tree.map(lambda x: 1 - 3 * x, start())
    alone = jax.jit(lambda x: train(tx, x, 3)[0])
    both = jax.vmap(alone)(jax.tree.map(lambda *x: jnp.stack(x), *members))
    for i, member in enumerate(members):
        assert_close(jax.tree.map(lambda x, i=i: x[i], both), alone(member))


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


@pytest.mark.parametrize("name", METHODS)
def test_an_injected_step_size_is_the_one_used(name):
    static = [
        k for k, p in inspect.signature(METHODS[name]).parameters.items() if type(p.default) is int
    ]
    injected = optax.inject_hyperparams(METHODS[name], static)(learning_rate=7.0)
    state = injected.init(start())
    state.hyperparams["learning_rate"] = jnp.array(0.1, "float32")
    # A decay such as 0.999 is injected in float32, which holds one minus it to five digits.
    found = train(injected, start(), 3, state=state)[0]
    assert_close(found, after(OPTIMIZERS[name], 3), rtol=1e-4, atol=1e-5)


def test_strict_promotion_rules_hold(tx):
    params = start() | {"half": jnp.ones((2, 2), jnp.bfloat16)}
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        updates, _ = jax.eval_shape(lambda x: tx.update(x, tx.init(x), x), params)
    chex.assert_trees_all_equal_shapes_and_dtypes(updates, params)


def test_empty_trees_and_leaves_with_no_gradient_are_left_alone(tx):
    assert tx.update({}, tx.init({}), {})[0] == {}
    params = start() | {"empty": jnp.zeros((0, 2)), "absent": None}
    params["count"] = jnp.array([7], jnp.uint32)
    grads = jax.grad(lambda p: loss({k: p[k] for k in "wb"}), allow_int=True)(params)
    moved = optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])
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
