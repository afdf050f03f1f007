"""Every optimizer, for the suites that run over all of them."""

import functools
import inspect

import jax
import jax.numpy as jnp
import optax

import adagrad_jax as aj

# Found by inspection, so that a new method is tested without being listed.
METHODS = {
    name: function
    for name in aj.__all__
    if inspect.isfunction(function := getattr(aj, name))
    and function.__module__.startswith("adagrad_jax.optimizers.")
}

OPTIMIZERS = {name: method(0.1) for name, method in METHODS.items()} | {
    "nesterov": aj.sgd(0.1, momentum=0.9, nesterov=True),
    "scheduled": aj.amsgrad(aj.schedules.inverse_sqrt(0.1), aj.schedules.inverse_time(0.9)),
    "constrained": aj.adam(0.1, weight_decay=0.01, constraint=aj.sets.L1Ball(2.0)),
    "penalised": aj.ftrl(0.1, constraint=aj.sets.Box(-1.0, 1.0), penalty=aj.penalties.L1(0.01)),
    "averaged": aj.averaged(aj.adagrad(0.1)),
    "lazy": aj.sparse.lazy(aj.rmsprop(0.1, weight_decay=0.01)),
}

SETS = {
    "box": aj.sets.Box(-0.25, 0.25),
    "nonnegative": aj.sets.NonNegative(),
    "l2": aj.sets.L2Ball(),
    "l1": aj.sets.L1Ball(),
    "simplex": aj.sets.Simplex(),
    "capped": aj.sets.CappedSimplex(1.0, 0.25),
    "halfspace": aj.sets.Halfspace(1.0, -1.0),
    "hyperplane": aj.sets.Hyperplane(1.0, 1.0),
    "rows": aj.sets.Simplex(axis=-1),
    "columns": aj.sets.L2Ball(axis=0),
}


def start(dtype=jnp.float32):
    w = jnp.array([[0.5, -0.25, 0.125], [0.25, 0.0, -0.5]], dtype)
    return {"w": w, "b": jnp.array(0.25, dtype)}


def loss(params):
    return sum(jnp.sum((x - 0.375) ** 2) for x in jax.tree.leaves(params))


def step(optimizer, params, state, objective=loss):
    updates, state = optimizer.update(jax.grad(objective)(params), state, params)
    return optax.apply_updates(params, updates), state


def train(optimizer, params, steps, objective=loss, state=None):
    def body(carry, _):
        return step(optimizer, *carry, objective), None

    state = optimizer.init(params) if state is None else state
    return jax.lax.scan(body, (params, state), length=steps)[0]


@functools.cache
def after(optimizer, steps):
    """The parameters some steps from the start."""
    return train(optimizer, start(), steps)[0]


def follow(optimizer, params, gradients):
    """The iterates under a fixed sequence of gradients, and the last state."""

    def body(carry, grads):
        updates, state = optimizer.update(grads, carry[1], carry[0])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), params

    (_, state), iterates = jax.lax.scan(body, (params, optimizer.init(params)), gradients)
    return iterates, state
