"""Eight devices share SOAP's state and its refreshes, and give one device's results."""

import contextlib
import math
import re

import chex
import jax
import numpy as np
import pytest
from catalogue import follow
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import adagrad_jax as aj

# Eleven blocks, which eight devices do not divide, and a vector.
SHAPES = {"w": (64, 8), "v": (8, 24), "b": (8,)}
_rng = np.random.default_rng(0)
PARAMS = {k: _rng.normal(size=s).astype("f4") for k, s in SHAPES.items()}
GRADIENTS = {k: _rng.normal(size=(7, *s)).astype("f4") for k, s in SHAPES.items()}
TX = aj.soap(0.01, refresh_every=3, block_size=8, constraint=aj.sets.L2Ball(20.0))


@pytest.fixture(scope="module")
def expected():
    return jax.device_get(follow(TX, PARAMS, GRADIENTS)[0])


def share_on_a_device(state):
    leaves = jax.tree.leaves(state)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) for x in leaves) / sum(
        map(np.size, leaves)
    )


@pytest.mark.parametrize(
    ("kind", "sizes", "spec"),
    [(AxisType.Auto, (8,), ()), (AxisType.Auto, (4, 2), ("x",)), (AxisType.Explicit, (8,), ("x",))],
    ids=["replicated parameters", "two axes", "explicit"],
)
def test_state_and_refreshes_are_spread(kind, sizes, spec, expected):
    mesh = jax.make_mesh(
        sizes, ("x", "y")[: len(sizes)], (kind,) * len(sizes), devices=jax.devices("cpu")
    )
    with jax.set_mesh(mesh) if mesh.explicit_axes else contextlib.nullcontext():
        params = jax.device_put(PARAMS, NamedSharding(mesh, PartitionSpec(*spec)))
        gradients = jax.device_put(GRADIENTS, NamedSharding(mesh, PartitionSpec(None, *spec)))
        compiled = jax.jit(lambda *args: follow(TX, *args)).lower(params, gradients).compile()
        (iterates, state), fresh = compiled(params, gradients), TX.init(params)
    chex.assert_trees_all_close(jax.device_get(iterates), expected, rtol=0, atol=2e-5)
    assert share_on_a_device(fresh) == share_on_a_device(state) < 1.01 / 8
    # The loops around LAPACK each go over two of the eleven blocks.
    loops = [
        line
        for line in compiled.as_text().splitlines()
        if re.search(r"shard_map.*/while\"", line) and " while(" in line
    ]
    assert loops
    assert all(set(re.findall(r"f32\[(\d+),8,8\]", loop)) == {"2"} for loop in loops)


def test_inside_shard_map_each_device_runs_alone(expected):
    mesh = jax.make_mesh((8,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))

    def run(params, gradients):
        return follow(TX, params, jax.lax.pmean(gradients, "x"))[0]

    whole = PartitionSpec()
    found = jax.jit(jax.shard_map(run, mesh=mesh, in_specs=whole, out_specs=whole))(
        PARAMS, GRADIENTS
    )
    chex.assert_trees_all_close(jax.device_get(found), expected, rtol=0, atol=2e-5)
