"""States survive Orbax and `flax.serialization`, and those of earlier releases still open.

`checkpoints/VERSION/` holds the state of each optimizer after three steps, and the parameters three
steps later. Never change those files. Run this file as a script to add any that are missing.
"""

from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
from catalogue import OPTIMIZERS, start, train
from flax import serialization

import adagrad_jax as aj

STORED = Path(__file__).with_name("checkpoints")


def through_flax(tree, like, folder):
    return serialization.from_bytes(like, serialization.to_bytes(tree))


def through_orbax(tree, like, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "saved", like)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_restored_run_continues_bit_for_bit(name, tmp_path):
    tx, x0 = OPTIMIZERS[name], start() | {"half": jnp.ones(2, jnp.bfloat16)}
    advance = jax.jit(lambda params, state: train(tx, params, 3, state=state))
    saved = advance(x0, tx.init(x0))
    for store in (through_flax, through_orbax):
        restored = store(saved, (x0, tx.init(x0)), tmp_path)
        chex.assert_trees_all_equal(advance(*restored), advance(*saved), strict=True)


def stored_run(name):
    """What a stored run starts from, and a function that takes three steps and gives the point."""
    tx, x0 = OPTIMIZERS[name], start() | {"half": jnp.ones(2, jnp.bfloat16)}

    def advance(carry):
        carry = train(tx, carry[0], 3, state=carry[1])
        return carry, carry[0]

    return (x0, tx.init(x0)), advance


PATHS = sorted(p for p in STORED.glob("*/*.msgpack") if not p.stem.startswith("minimize-"))


@pytest.mark.parametrize("path", PATHS, ids=lambda p: f"{p.parent.name}-{p.stem}")
def test_a_released_checkpoint_opens_and_continues(path):
    like, advance = stored_run(path.stem)
    stored = serialization.msgpack_restore(path.read_bytes())
    saved = serialization.from_state_dict(like, stored["saved"])
    chex.assert_trees_all_equal_shapes_and_dtypes(saved, like)
    chex.assert_trees_all_equal(aj.migrate(stored["saved"], like), saved)
    chex.assert_trees_all_close(jax.device_get(advance(saved)[1]), stored["later"], atol=1e-5)


def test_every_optimizer_has_a_stored_checkpoint():
    assert {path.stem for path in PATHS} == set(OPTIMIZERS)


if __name__ == "__main__":
    for name in set(OPTIMIZERS) - {path.stem for path in PATHS}:
        fresh, advance = stored_run(name)
        saved = advance(fresh)[0]
        (STORED / aj.__version__).mkdir(parents=True, exist_ok=True)
        data = serialization.to_bytes({"saved": saved, "later": advance(saved)[1]})
        (STORED / aj.__version__ / f"{name}.msgpack").write_bytes(data)
