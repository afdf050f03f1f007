"""Compiled code is reused for equal programs, and never for a user's code that has changed."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adagrad_jax as aj

X = jnp.ones(3)


def first_update(tx):
    return tx.update(X, tx.init(X), X)[0]


@pytest.mark.parametrize("wrap", [lambda tx: tx, aj.sparse.lazy])
def test_rebuilding_with_other_numbers_compiles_nothing(wrap, compilations):
    def build(rate, b2, radius):
        ball = aj.sets.L2Ball(radius)
        return wrap(aj.adam(aj.schedules.inverse_sqrt(rate), b2=b2, constraint=ball))

    state = build(0.1, 0.9, 1.0).init(X)
    build(0.1, 0.9, 1.0).update(X, state, X)
    compilations.clear()
    updates, _ = build(0.25, 0.99, 9.0).update(X, state, X)
    assert not compilations
    np.testing.assert_allclose(updates, -0.25, rtol=1e-6)


@pytest.mark.parametrize("wrap", [lambda tx: tx, aj.sparse.lazy, aj.averaged])
def test_a_users_callable_is_read_again_at_every_call(wrap):
    now = {}

    def schedule(count):
        return now["number"]

    def mask(params):
        return now["flag"]

    class Shifted(aj.sets.ConvexSet):
        def project_vector(self, y, metric):
            return jnp.maximum(y, now["number"])

    expected = {
        wrap(aj.sgd(schedule)): (-0.25, -0.5),
        wrap(aj.sgd(1.0, weight_decay=1.0, weight_decay_mask=mask)): (-2, -1),
        wrap(aj.adamnc(1.0, b1=schedule)): (-0.75, -0.5),
        wrap(aj.sgd(1.0, constraint=Shifted())): (-0.75, -0.5),
    }
    for turn, values in enumerate([(0.25, True), (0.5, False)]):
        now.update(zip(("number", "flag"), values, strict=True))
        for tx, updates in expected.items():
            np.testing.assert_allclose(first_update(tx), updates[turn], rtol=1e-6)


@pytest.mark.parametrize("wrap", [aj.averaged, aj.sparse.lazy])
def test_no_tracer_is_kept(wrap):
    tx = optax.inject_hyperparams(lambda rate: wrap(aj.adam(rate, weight_decay=0.5)))(0.5)
    with jax.check_tracer_leaks():
        updates = jax.jit(lambda: first_update(tx))()
    np.testing.assert_allclose(updates, -0.75, rtol=1e-6)
