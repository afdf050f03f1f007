"""The headline benchmarks. Each gives our step and Optax's, to be timed side by side."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from optax import projections

import adagrad_jax as aj
from benchmarks.harness import Loop, normal, optax_step, small_leaves

RATE = 1e-3
LIBRARIES = {"ours": aj, "Optax": optax}


def dense(name, draw):
    params, grads = draw(0), draw(1)
    txs = {who: getattr(library, name)(RATE) for who, library in LIBRARIES.items()}
    return {who: Loop(optax_step(tx), tx, params, [grads]) for who, tx in txs.items()}


def constrained(the_set, project):
    """Optax's projection is Euclidean, which is cheaper than ours and wrong after AdaGrad."""
    params = jnp.zeros(10**6)
    grads = [normal(0, params.shape) + normal(seed, params.shape) for seed in range(1, 5)]
    ours, peer = aj.adagrad(0.01, 0.1, constraint=the_set), optax.adagrad(0.01)
    return {
        "ours": Loop(optax_step(ours), ours, params, grads),
        "Optax": Loop(optax_step(peer, project), peer, params, grads),
    }


def training(tx, differentiate, loss, params, batches):
    def step(params, state, batch):
        return optax_step(tx)(params, state, differentiate(loss)(params, batch))

    return Loop(step, tx, params, batches)


def embedding(rows=10**6, width=64, count=4096):
    model, targets = nn.Embed(rows, width), normal(0, (count, width))
    ranks = (rows ** np.random.default_rng(0).uniform(size=(16, count))).astype(np.int64) - 1
    batches = [(jnp.asarray(ids, jnp.int32), targets) for ids in ranks * 2654435761 % rows]
    params = {"params": {"embedding": jnp.zeros((rows, width))}}

    def loss(params, batch):
        return jnp.sum((model.apply(params, batch[0]) - batch[1]) ** 2)

    return {
        "ours": training(aj.sparse.lazy(aj.adagrad(RATE)), aj.sparse.grad, loss, params, batches),
        "Optax": training(optax.adagrad(RATE), jax.grad, loss, params, batches),
    }


def network(method):
    """A whole training step. One call takes 40, so that it holds its share of refreshes."""
    model = nn.Sequential([nn.Dense(512), nn.gelu, nn.Dense(512), nn.gelu, nn.Dense(1)])
    x = normal(0, (512, 128))
    params = model.init(jax.random.key(0), x)

    def loss(params, x):
        return jnp.mean((model.apply(params, x) - jnp.sin(x[:, :1])) ** 2)

    txs = {"ours": getattr(aj, method)(RATE), "Optax": optax.adamw(RATE)}
    loops = {who: training(tx, jax.grad, loss, params, [x]) for who, tx in txs.items()}
    return {who: functools.partial(_repeat, loop, 40) for who, loop in loops.items()}


def _repeat(loop, times):
    for _ in range(times - 1):
        loop()
    return loop()


def everything():
    """By name, a function that builds the contenders."""
    partial = functools.partial
    large, half = (partial(normal, shape=(10**5, 100), dtype=d) for d in ("float32", "bfloat16"))
    found = {
        f"`{name}`, 1e7 parameters": partial(dense, name, large)
        for name in ("adagrad", "adam", "amsgrad")
    }
    return found | {
        "`adam`, 1e7 parameters in bfloat16": partial(dense, "adam", half),
        "`adam`, 300 small leaves": partial(dense, "adam", small_leaves),
        "Lazy `adagrad`, 4,096 ids in a table of 1e6 x 64": embedding,
        "`adagrad` on a simplex, 1e6": partial(
            constrained, aj.sets.Simplex(), projections.projection_simplex
        ),
        "`adagrad` on an L1 ball, 1e6": partial(
            constrained, aj.sets.L1Ball(), projections.projection_l1_ball
        ),
        "`adagrad` on an L2 ball, 1e6": partial(
            constrained, aj.sets.L2Ball(), projections.projection_l2_ball
        ),
        "40 training steps of a perceptron, `soap` against `adamw`": partial(network, "soap"),
    }
