"""One of two processes that share their parameters; `test_sharding.py` starts them."""

import functools
import sys

import chex
import jax
import jax.numpy as jnp
import mesh_jobs
import numpy as np
import optax
from catalogue import OPTIMIZERS, SETS, step
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import adagrad_jax as aj


def main(address, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    by_rows = NamedSharding(jax.make_mesh((4,), ("x",), (AxisType.Auto,)), PartitionSpec("x"))
    table = np.random.default_rng(0).normal(size=(16, 4)).astype("float32")
    shared = jax.make_array_from_callback(table.shape, by_rows, table.__getitem__)

    def agree(run):
        chex.assert_trees_all_close(
            process_allgather(run(shared), tiled=True), run(table), atol=1e-4
        )

    def lookup_step(tx, x, state):
        grads = aj.sparse.grad(lambda t: jnp.sum(t[jnp.array([1, 14, 1])] ** 2))(x)
        updates, state = tx.update(grads, state, x)
        return optax.apply_updates(x, updates), state

    cases = [(step, OPTIMIZERS[name]) for name in ("adagrad_norm", "constrained")]
    for advance, tx in [*cases, (lookup_step, OPTIMIZERS["lazy"])]:
        agree(jax.jit(lambda x, f=advance, tx=tx: f(tx, x, tx.init(x))[0]))

    expected = mesh_jobs.on_one_device()
    for name in ("mean loss", "own rows, through"):
        job = jax.jit(functools.partial(mesh_jobs.train, mesh_jobs.JOBS[name](by_rows.mesh)))
        found = process_allgather(job(*mesh_jobs.placed(name, by_rows.mesh)), tiled=True)
        chex.assert_trees_all_close(found, expected, atol=1e-5)

    def loss(x, rows):
        return jnp.mean((rows @ x - 1) ** 2)

    options = {"constraint": SETS["l2"], "steps": 50, "batch_size": 4}
    agree(lambda rows: aj.minimize(loss, np.zeros(4), data=rows, **options).params)
    print(jax.process_count(), "processes agree")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
