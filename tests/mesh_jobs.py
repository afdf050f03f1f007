"""Sparse training steps under `shard_map`, for the tests on 8 devices and on 2 processes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import PartitionSpec as P

import adagrad_jax as aj

ROWS, WIDTH, BATCH = 4096, 4, 16
_rng = np.random.default_rng(0)
PARAMS = {
    "table": _rng.normal(size=(ROWS, WIDTH)).astype("float32"),
    "w": _rng.normal(size=WIDTH).astype("float32"),
}
BATCHES = _rng.choice([0, 5, 511, 512, 2047, 3000, ROWS - 1], size=(3, BATCH)).astype("int32")
TX = aj.sparse.lazy(
    aj.adagrad(
        optax.cosine_decay_schedule(0.3, 4),
        0.1,
        weight_decay=0.1,
        constraint={"table": aj.sets.L2Ball(2.0, axis=-1)},
    )
)


def score(rows, w):
    return jnp.mean(jnp.sin(rows @ w))


def loss(params, ids):
    return score(params["table"][ids], params["w"])


def loss_on_own_rows(params, ids):
    """Each device looks up the rows that it holds, for the whole batch."""
    table = params["table"]
    own = lax.all_gather(ids, "x", tiled=True) - len(table) * lax.axis_index("x")
    rows = table.at[own].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return lax.pmean(score(lax.psum_scatter(rows, "x", tiled=True), params["w"]), "x")


def stepper(gradient):
    def step(params, state, ids):
        updates, state = TX.update(gradient(params, ids), state, params)
        return optax.apply_updates(params, updates), state

    return step


def specs(tree, split):
    return jax.tree.map(lambda x: P("x") if split and x.shape[:1] == (ROWS,) else P(), tree)


def inside(gradient, mesh, split=False, **options):
    carry = specs((PARAMS, jax.eval_shape(TX.init, PARAMS)), split)
    return jax.shard_map(
        stepper(gradient), mesh=mesh, in_specs=(*carry, P("x")), out_specs=carry, **options
    )


def around(function, mesh, split=False, result=None):
    given = specs(PARAMS, split), P("x")
    return jax.shard_map(function, mesh=mesh, in_specs=given, out_specs=result or P())


def mean_loss(params, ids):
    return lax.pmean(loss(params, ids), "x")


def mean_gradient(params, ids):
    return aj.sparse.pmean(aj.sparse.grad(loss)(params, ids), "x")


def mean_of_own_gradients(params, ids):
    """Parameters that are typed as each device's own get gradients that JAX has not yet summed."""
    if hasattr(lax, "pcast"):
        return mean_gradient(lax.pcast(params, "x", to="varying"), ids)
    return mean_gradient(lax.pvary(params, "x"), ids)


grad = aj.sparse.grad
# Each gives the step for a mesh. Those on "own rows" split the table.
JOBS = {
    "mean loss": lambda mesh: inside(grad(mean_loss), mesh),
    "mean gradient": lambda mesh: inside(mean_of_own_gradients, mesh),
    "mean gradient, unchecked": lambda mesh: inside(mean_gradient, mesh, check_vma=False),
    "own rows": lambda mesh: inside(grad(loss_on_own_rows), mesh, split=True),
    "through": lambda mesh: stepper(grad(around(mean_loss, mesh))),
    "own rows, through": lambda mesh: stepper(grad(around(loss_on_own_rows, mesh, split=True))),
    "own rows, updated outside": lambda mesh: stepper(
        around(grad(loss_on_own_rows), mesh, split=True, result=specs(PARAMS, True))
    ),
}


def train(step, params, batches):
    """The parameters after a step on each batch, caught up."""
    start = params, TX.init(params)
    params, state = lax.scan(lambda carry, ids: (step(*carry, ids), None), start, batches)[0]
    return aj.sparse.catch_up(TX, state, params)[0]


def on_one_device():
    return jax.jit(functools.partial(train, stepper(grad(loss))))(PARAMS, BATCHES)


def placed(name, mesh):
    """The parameters and batches, laid out for a job."""

    def place(x, spec):
        return jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, spec), x.__getitem__)

    layout = specs(PARAMS, "own rows" in name), P(None, "x")
    return jax.tree.map(place, (PARAMS, BATCHES), layout)
