"""Every optimizer with no set: against Optax, PyTorch and the memory's bandwidth."""

import functools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import linen as nn
from flax.training.train_state import TrainState

import adagrad_jax as aj
from adagrad_jax.lab.methods import METHODS
from benchmarks import harness
from benchmarks.harness import Loop, cell, duration, normal, optax_step, race, ratio

RATE = 1e-3
LARGE = 10**7
FUSED = {
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9, fused=True),
    "adagrad": functools.partial(torch.optim.Adagrad, fused=True),
    "rmsprop": functools.partial(torch.optim.RMSprop, foreach=True),  # it has no fused form
    "adadelta": functools.partial(torch.optim.Adadelta, foreach=True),
    "adam": functools.partial(torch.optim.Adam, fused=True),
    "amsgrad": functools.partial(torch.optim.Adam, amsgrad=True, fused=True),
}


def optimizers(name):
    """Ours, and Optax's if it has the method."""
    options = {"sgd": {"momentum": 0.9}, "full_matrix_adagrad": {"block_size": 16}}.get(name, {})
    libraries = {"ours": aj, "Optax": optax} if name in FUSED else {"ours": aj}
    return {who: getattr(library, name)(RATE, **options) for who, library in libraries.items()}


def loops(txs, params, grads, jit=True):
    return {who: Loop(optax_step(tx), tx, params, [grads], jit) for who, tx in txs.items()}


def least_traffic(params, state, grads):
    """Reads the gradient, and reads and writes the parameters and each state array, once."""
    return params + grads, jax.tree.map(lambda x: -x if x.ndim else x, state)


def torch_step(name, params, grads):
    tensor = torch.tensor(np.asarray(params), device=harness.torch_device(), requires_grad=True)
    tensor.grad = torch.tensor(np.asarray(grads), device=tensor.device)
    return harness.finished(FUSED[name]([tensor], lr=RATE).step)


def flax_loop(tx):
    """A whole training step of a small perceptron, through `TrainState`."""
    model = nn.Sequential([nn.Dense(256), nn.relu, nn.Dense(256), nn.relu, nn.Dense(1)])
    x = normal(0, (32, 64))
    states = [
        TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), x), tx=tx)
    ]

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, x):
        grads = jax.grad(lambda p: jnp.mean((state.apply_fn(p, x) - x[:, :1]) ** 2))(state.params)
        return state.apply_gradients(grads=grads)

    def call():
        states[0] = step(states[0], x)
        return states[0]

    return call


def one_leaf(name, report, speedups):
    txs, row = optimizers(name), {"Method": f"`{name}`"}
    for label, size, dtype in (
        ("1e2", 100, "float32"),
        ("1e5", 10**5, "float32"),
        ("1e7 bfloat16", LARGE, "bfloat16"),
        ("1e7", LARGE, "float32"),
    ):
        if name == "full_matrix_adagrad" and size == LARGE:
            return report.add("One leaf, jitted", row)
        shape = (size // 100, 100)
        params, grads = normal(0, shape, dtype), normal(1, shape, dtype)
        contenders = loops(txs, params, grads)
        if label == "1e7":
            contenders["floor"] = Loop(least_traffic, txs["ours"], params, [grads])
            contenders |= {"PyTorch": torch_step(name, params, grads)} if name in FUSED else {}
        times = race(contenders)
        row[label] = cell(times)
        if name in FUSED:
            speedups.setdefault(label, {})[name] = times["Optax"] / times["ours"]
    row["1e7, bare passes"] = duration(times["floor"])
    speedups.setdefault("floor", {})[name] = times["floor"] / times["ours"]
    temporary = contenders["ours"].temporary_bytes() / LARGE
    row["Temporary bytes an entry"] = f"{temporary:.1f}"
    speedups.setdefault("temporary", {})[name] = temporary
    if name in FUSED:
        speedups.setdefault("PyTorch", {})[name] = times["PyTorch"] / times["ours"]
        row["1e7, PyTorch"] = f"{duration(times['PyTorch'])} ({ratio(speedups['PyTorch'][name])})"
    return report.add("One leaf, jitted", row)


def many_leaves(name, report, speedups):
    txs, params, grads = optimizers(name), harness.small_leaves(0), harness.small_leaves(1)

    def eager(tx):
        state = tx.init(params)
        return lambda: tx.update(grads, state, params)

    compiles = [
        {who: harness.compile_seconds(optax_step(tx), tx, params) for who, tx in txs.items()}
        for _ in range(3 if name in FUSED else 1)
    ]
    results = {
        "300 leaves, jitted": race(loops(txs, params, grads)),
        "300 leaves, no jit": race({who: eager(tx) for who, tx in txs.items()}),
        "Trace and compile": {who: statistics.median(c[who] for c in compiles) for who in txs},
        "Flax loop": race({who: flax_loop(tx) for who, tx in txs.items()}),
    }
    report.add(
        "Trees", {"Method": f"`{name}`"} | {label: cell(times) for label, times in results.items()}
    )
    for label, times in results.items() if name in FUSED else ():
        speedups.setdefault(label, {})[name] = times["Optax"] / times["ours"]


def run(report, data_dir):
    speedups = {}
    for name in [
        *FUSED,
        *sorted(METHODS.keys() - FUSED.keys() - {"newton", "adamw", "soap", "shampoo"}),
    ]:
        one_leaf(name, report, speedups)
        many_leaves(name, report, speedups)
    for label in ("1e2", "1e5", "1e7", "1e7 bfloat16", "300 leaves, jitted", "Flax loop"):
        report.speedup(f"Dense step against Optax: {label}", speedups[label].values(), 1)
    report.speedup("AdaDelta at 1e7 against Optax", [speedups["1e7"]["adadelta"]], aim=2)
    report.speedup("Dense step at 1e7 against PyTorch", speedups["PyTorch"].values(), aim=1)
    floors = [speedups["floor"][name] for name in ("ftrl", "accelerated_adagrad")]
    report.speedup("`ftrl` and `accelerated_adagrad` at 1e7 against their bare passes", floors, 0.5)
    keeping = ", ".join(f"`{name}`" for name, size in speedups["temporary"].items() if size > 0.05)
    work = "Diagonal methods with a parameter-sized temporary"
    report.check(work, keeping or "none", "none", not keeping)
    report.speedup("Update without jit, 300 leaves", speedups["300 leaves, no jit"].values(), 3, 10)
    report.speedup("Trace and compile, 300 leaves", speedups["Trace and compile"].values(), 1, 2)
