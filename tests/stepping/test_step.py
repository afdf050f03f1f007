"""Inputs that optimizers commonly get wrong: constraints, low precision and extreme values."""

import chex
import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from catalogue import METHODS, follow, train

import adagrad_jax as aj

ANY_SET = [name for name in METHODS if name not in ("full_matrix_adagrad", "soap", "shampoo")]


def first_update(tx, grad, param=None):
    grad = jnp.asarray(grad)
    param = jnp.zeros_like(grad) if param is None else param
    return tx.update(grad, tx.init(param), param)[0]


@pytest.mark.parametrize("name", ANY_SET)
def test_linear_cost_leaves_the_worst_vertex_of_the_simplex(name):
    tx = METHODS[name](1.0, constraint=aj.sets.Simplex())
    x, _ = train(tx, jnp.array([0.0, 1.0]), 1000, lambda x: x[0] + 2 * x[1])
    chex.assert_trees_all_close(x, jnp.array([1.0, 0.0]), atol=1e-4)


@pytest.mark.parametrize("name", METHODS)
def test_the_optimum_on_a_ball_is_a_fixed_point(name):
    tx, optimum = METHODS[name](0.01, constraint=aj.sets.L2Ball()), jnp.array([0.6, 0.8])
    x, _ = train(tx, optimum, 100, lambda x: jnp.sum((x - jnp.array([3.0, 4.0])) ** 2))
    chex.assert_trees_all_close(x, optimum, atol=1e-4)


@pytest.mark.parametrize("method", [aj.adagrad, aj.amsgrad, aj.accelerated_adagrad])
@pytest.mark.parametrize(
    ("the_set", "rules"),
    [
        (aj.sets.L1Ball(), lambda x: [cp.norm1(x) <= 1]),
        (aj.sets.L2Ball(), lambda x: [cp.norm(x) <= 1]),
        (aj.sets.Simplex(), lambda x: [x >= 0, cp.sum(x) == 1]),
    ],
)
def test_badly_scaled_least_squares_reaches_the_constrained_optimum(method, the_set, rules):
    rng = np.random.default_rng(0)
    a = rng.normal(size=(60, 10)) * np.logspace(-1, 1, 10)
    b = a @ rng.normal(size=10)
    v = cp.Variable(10)
    best = cp.Problem(cp.Minimize(cp.sum_squares(a @ v - b)), rules(v)).solve()

    def loss(x):
        return jnp.sum((a @ x - b) ** 2)

    x, _ = train(method(0.1, constraint=the_set), jnp.zeros(10), 3000, loss)
    assert the_set.contains(x)
    assert loss(x) == pytest.approx(best, rel=1e-4)


@pytest.mark.parametrize(
    ("dtype", "grad_dtype"),
    [
        ("float32",) * 2,
        ("bfloat16",) * 2,
        ("float16",) * 2,
        ("bfloat16", "float32"),
        ("float32", "bfloat16"),
    ],
)
@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(("lower", "upper"), [(0.1, 30.0), (-30.0, -0.7), (0.0, 30.0)])
def test_an_update_lands_inside_a_box_exactly(dtype, grad_dtype, jit, lower, upper):
    tx = aj.sgd(1.0, constraint=aj.sets.Box(lower, upper))
    params = (10 * jax.random.normal(jax.random.key(0), (5000,))).astype(dtype)
    grads = jnp.tile(jnp.array([100, -100], grad_dtype), 2500)

    def advance(params):
        return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])

    x = np.asarray((jax.jit(advance) if jit else advance)(params), np.float32)
    assert x.min() >= np.float32(lower)
    assert x.max() <= np.float32(upper)
    slack = 128 * max(float(jnp.finfo(d).eps) for d in (dtype, grad_dtype))
    np.testing.assert_allclose(x, np.tile([lower, upper], 2500), atol=slack)


def test_a_prefix_constrains_one_layer():
    params = {"a": {"kernel": jnp.ones((2, 3)), "bias": jnp.ones(3)}, "b": jnp.ones(2)}
    tx = aj.adam(0.1, constraint={"a": {"kernel": aj.sets.Simplex(axis=-1)}})
    x, _ = train(tx, params, 5)
    free, _ = train(aj.adam(0.1), params, 5)
    free["a"]["kernel"] = jnp.full((2, 3), 1 / 3)
    chex.assert_trees_all_close(x, free, rtol=1e-5)


def test_a_set_cannot_tie_a_frozen_leaf_to_a_trained_one():
    tx, params = aj.sgd(0.1, constraint=aj.sets.L2Ball()), {"a": jnp.ones(1), "b": jnp.ones(1)}
    with pytest.raises(ValueError, match=r"\['b'\] has no gradient"):
        tx.update({"a": jnp.ones(1), "b": None}, tx.init(params), params)


def test_adadelta_descends_by_default():
    assert 0 <= train(aj.adadelta(), jnp.array(1.0), 100, jnp.square)[0] < 0.9


def test_amsgrad_takes_the_maximum_before_debiasing():
    iterates, _ = follow(aj.amsgrad(1.0), jnp.array(0.0), jnp.full(1000, 0.01).at[0].set(1))
    assert iterates[-1] - iterates[-2] == pytest.approx(-0.251, abs=1e-3)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_steps_too_small_for_the_dtype_add_up(dtype):
    iterates, _ = follow(aj.adagrad(1e-3), jnp.ones((), dtype), jnp.ones(10_000, dtype))
    assert float(iterates[-1]) == pytest.approx(0.8015, abs=float(jnp.finfo(dtype).eps) / 2)


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_follows_float32_to_its_rounding(name, dtype):
    scales = jnp.where(jnp.arange(600) < 100, 1, 0.01)[:, None]
    grads = (scales * (1 + jax.random.normal(jax.random.key(0), (600, 4)))).astype(dtype)
    x0, tx = jnp.array([1.0, -3.0, 20.0, 1e-5], dtype), METHODS[name](1e-3)
    half = follow(tx, x0, grads)[0].astype(jnp.float32)
    full = follow(tx, x0.astype(jnp.float32), grads.astype(jnp.float32))[0]
    # Near zero the update's own rounding is the larger; it is made good at the next step.
    moves = jnp.abs(jnp.diff(full, axis=0, prepend=x0[None].astype(jnp.float32)))
    assert (
        jnp.abs(half - full)
        <= jnp.finfo(dtype).eps.astype("float32") * (jnp.abs(full) + moves) + 1e-7
    ).all()


def test_a_half_precision_parameter_that_was_set_by_hand_replaces_its_copy():
    tx, one = aj.sgd(0.5), jnp.ones((), jnp.bfloat16)
    assert tx.update(one, tx.init(one), 8 * one)[0] == -0.5


def test_float16_adam_does_not_underflow():
    update = first_update(aj.adam(1.0, eps=1e-4), jnp.float16(5e-3))
    assert float(update) == pytest.approx(-0.98, abs=2e-3)


def test_a_float64_step_size_does_not_promote(x64):
    assert first_update(aj.adam(jnp.float64(0.1)), jnp.float32(1)).dtype == jnp.float32
    assert first_update(aj.adam(np.float64(0.1)), jnp.bfloat16(1)).dtype == jnp.bfloat16


def test_injected_half_precision_decays_are_refused():
    params = jnp.ones(2, jnp.bfloat16)
    with pytest.raises(ValueError, match="hyperparam_dtype"):
        jax.jit(optax.inject_hyperparams(aj.adam)(0.5).init)(params)
    tx = optax.inject_hyperparams(aj.adam, hyperparam_dtype=jnp.float32)(0.5)
    chex.assert_trees_all_equal(first_update(tx, params, params), -params / 2)


def test_adams_first_step_is_exact_for_a_slow_decay():
    assert first_update(aj.adam(1.0, b2=0.99999, eps=0.0), 3.0) == pytest.approx(-1, abs=2e-7)


@pytest.mark.parametrize("name", [n for n in METHODS if n != "sgd"])
def test_zero_over_zero_is_zero(name):
    chex.assert_trees_all_equal(
        first_update(METHODS[name](1.0, eps=0.0), jnp.zeros(2)), jnp.zeros(2)
    )


@pytest.mark.parametrize("name", [n for n in METHODS if n != "sgd"])
def test_finite_gradients_give_finite_steps_and_infinite_ones_show(name):
    run = jax.jit(lambda grads: follow(METHODS[name](0.1), jnp.zeros((2, 1)), grads)[0])
    huge = jnp.broadcast_to(jnp.array([[3e38], [1.0]]), (2000, 2, 1))
    iterates = run(huge)
    assert jnp.isfinite(iterates).all()
    assert iterates[-1, 0] < iterates[-2, 0] < 0
    assert not jnp.isfinite(run(huge.at[0, 0].set(jnp.inf))[0]).all()


def test_a_huge_gradient_passes_a_guard_as_an_ordinary_step():
    update = first_update(optax.apply_if_finite(aj.adagrad(0.1), 5), [1e20, 1.0])
    np.testing.assert_allclose(update, -0.1, rtol=1e-6)


def test_full_matrix_adagrad_refuses_a_derivative_and_an_injected_size():
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.jacrev(lambda g: first_update(aj.full_matrix_adagrad(0.1), g))(jnp.ones(2))
    with pytest.raises(TypeError, match=r"static_args=\('block_size',\)"):
        optax.inject_hyperparams(aj.full_matrix_adagrad)(0.1, block_size=2).init(jnp.ones(2))


@pytest.mark.parametrize("name", ANY_SET)
def test_a_step_has_a_finite_derivative_at_zero_gradient(name):
    derivative = jax.jacrev(lambda g: first_update(METHODS[name](0.1), g))(jnp.array([0.0, 1.0]))
    assert jnp.isfinite(derivative).all()


def test_a_run_can_be_differentiated_in_its_step_size(x64):
    def final(rate):
        tx = aj.amsgrad(rate, constraint=aj.sets.Simplex())
        return train(tx, jnp.ones(3) / 3, 5, lambda x: jnp.sum(jnp.arange(1, 4) * x**2))[0][0]

    np.testing.assert_allclose(
        jax.grad(final)(0.01), (final(0.010001) - final(0.009999)) / 2e-6, 1e-5
    )


@pytest.mark.parametrize("name", ANY_SET)
def test_an_imaginary_gradient_gives_an_imaginary_step(name):
    tx = METHODS[name](1.0)
    chex.assert_trees_all_close(first_update(tx, 1j), 1j * first_update(tx, 1.0), rtol=1e-6)


def test_the_step_counter_saturates():
    tx = aj.sgd(aj.schedules.inverse_sqrt(1.0))
    top = jnp.array(np.iinfo(np.int32).max)
    update, state = tx.update(jnp.array(1.0), tx.init(jnp.array(0.0))._replace(count=top))
    assert state.count == top
    assert update == pytest.approx(-(2**-15.5))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: aj.adam(0.1, eps=-1e-8), "`eps`"),
        (lambda: aj.adam(0.1, b1=1.0), "`b1`"),
        (lambda: aj.amsgrad(0.1, b2=1.5), "`b2`"),
        (lambda: aj.rmsprop(0.1, decay=-0.1), "`decay`"),
        (lambda: aj.adadelta(rho=jnp.array(1.0)), "`rho`"),
        (lambda: aj.sgd(0.1, momentum=1.0), "`momentum`"),
        (lambda: aj.sgd(0.1, nesterov=True), "`nesterov` needs a momentum"),
        (lambda: aj.sgd(np.nan), "`learning_rate`"),
        (lambda: aj.sgd("0.1"), "real number"),
        (lambda: aj.adagrad(0.1, -1.0), "`initial_accumulator_value`"),
        (lambda: aj.adagrad(0.1, weight_decay=-1.0), "`weight_decay`"),
        (lambda: aj.adagrad(0.1, constraint=aj.sets.Simplex), "instance of a set"),
        (lambda: aj.adagrad(0.1, penalty=0.1), "instance of a penalty"),
        (lambda: aj.preconditioned(0.1, metric=np.array([1.0, 0.0])), "positive"),
        (lambda: aj.ftrl(0.1, penalize="once"), "`penalize`"),
    ],
)
def test_bad_arguments_are_refused_when_built(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.parametrize(
    ("tx", "dtype"),
    [
        (aj.sgd(0.1, constraint=aj.sets.Simplex()), "float32"),
        (aj.sgd(0.1, penalty=aj.penalties.L1(1.0)), "float32"),
        (aj.sgd(0.1, weight_decay=0.1), "float32"),
        (aj.averaged(aj.sgd(0.1)), "float32"),
        (aj.ftrl(0.1), "float32"),
        (aj.sgd(0.1), "bfloat16"),
    ],
)
def test_a_call_that_needs_params_says_so(tx, dtype):
    x = jnp.ones(2, dtype)
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        tx.update(x, tx.init(x))
