"""What an optimizer solves reaches higher layers through any wrapper, or it is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adagrad_jax as aj
from adagrad_jax.stepping import problem_of

X = {"a": jnp.array([1.0, -2.0]), "b": jnp.array([4.0])}
PENALISED = aj.adagrad(0.1, penalty=aj.penalties.L1(0.5))


def penalty_of(tx):
    return jax.jit(lambda x: problem_of(tx, tx.init(x), x).value(x))(X)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.GradientTransformation(tx.init, lambda g, s, p: tx.update(g, s, p)),
        lambda tx: optax.chain(optax.clip(1.0), optax.MultiSteps(tx, 2)),
        lambda tx: optax.MultiSteps(tx, 2).gradient_transformation(),
        lambda tx: aj.averaged(optax.apply_if_finite(aj.sparse.lazy(tx), 1)),
        lambda tx: optax.inject_hyperparams(lambda unused: tx)(0.1),
        lambda tx: optax.chain(tx, optax.scale_by_backtracking_linesearch(3)),
    ],
)
def test_the_penalty_is_found_inside_a_wrapper(wrap):
    assert penalty_of(wrap(PENALISED)) == 3.5


def test_each_partition_reports_its_own_leaves():
    steps = {"a": PENALISED, "b": aj.sgd(0.1, penalty=aj.penalties.L1(2.0))}
    assert penalty_of(optax.partition(steps, {"a": "a", "b": "b"})) == 1.5 + 8


def test_a_wrapper_that_reshapes_is_refused_only_with_a_set_or_penalty():
    assert penalty_of(optax.flatten(aj.adam(0.1))) == 0
    with pytest.raises(ValueError, match="flatten"):
        penalty_of(optax.flatten(PENALISED))


def test_a_step_that_is_never_run_is_noticed():
    with pytest.raises(ValueError, match="does not run that step"):
        penalty_of(optax.GradientTransformation(PENALISED.init, lambda g, s, p: (g, s)))


def test_a_users_rule_gets_everything_that_the_step_offers(x64):
    def propose(grads, squares, now):
        squares = jax.tree.map(lambda s, g: s + g**2, squares, grads)
        metric = aj.Metric(jax.tree.map(jnp.sqrt, squares))
        return aj.Proposal(metric.scale(grads, -now.learning_rate), metric), squares

    rule = aj.Rule(optax.tree.ones_like, propose, idle_rows="stay")
    options = {"penalty": aj.penalties.L1(0.05), "weight_decay": 0.2}
    rate, x0 = optax.linear_schedule(0.3, 0.0, 4), jnp.linspace(-1, 1, 4)
    results = []
    for tx in (aj.sparse.lazy(aj.step(rule, rate, **options)), aj.adagrad(rate, 1, 0, **options)):
        x, state = x0, tx.init(x0)
        for row in (0, 1, 0):
            grads = aj.sparse.RowSparse(jnp.array([row]), jnp.ones(1), 4)
            updates, state = jax.jit(tx.update)(grads.to_dense() if results else grads, state, x)
            x = optax.apply_updates(x, updates)
        results.append(x if results else aj.sparse.catch_up(tx, state, x)[0])
    np.testing.assert_allclose(*results, atol=1e-14)
