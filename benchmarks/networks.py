"""SOAP against AdamW and Muon: the time to the same held-out score, and the cost of a step.

The step sizes and lengths are those that `networks_search` found. They are run again here, on three
seeds, with the contenders taking turns.
"""

import math
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import adagrad_jax as aj
from adagrad_jax.lab.models import Transformer
from benchmarks.harness import Loop, duration, finished, optax_step, race, ratio, torch_device
from benchmarks.networks_search import Search
from benchmarks.networks_tasks import CONTENDERS, SEEDS, TASKS, load

# The least speedup over each peer, and the aim.
TARGETS = {
    "Transformer, 2 x 64": {"AdamW": (2, 3), "Muon": (1.25, 2)},
    "Physics-informed, 3 x 64": {"AdamW": (5, 10), "Muon": (1.25, 2)},
    "Transformer, 3 x 96": {"AdamW": (2, 3), "Muon": (1.25, 2)},
}
# Another processor rounds differently, so a run may just miss the score. It is then made longer.
LONGER, ATTEMPTS = 1.1, 4


def timed(search, runs):
    """The median score and seconds of each contender's `(rate, steps)`."""
    results = {contender: [] for contender in runs}
    for seed in SEEDS:
        for contender, settings in runs.items():
            trainer = search.trainer(contender)
            start = trainer.start(seed)
            trainer.train(start, settings[0], 2)  # compiles
            began = time.perf_counter()
            params = trainer.train(start, *settings)
            seconds = time.perf_counter() - began
            results[contender].append((trainer.score(params), seconds))
    return {
        contender: tuple(map(statistics.median, zip(*own, strict=True)))
        for contender, own in results.items()
    }


def time_to_score(report, name, task):
    search = Search(name, task)
    choices = {contender: search.choose(contender) for contender in CONTENDERS}
    longest = round(task.steps * task.span[1])
    runs = {contender: (rate, steps or longest) for contender, (rate, steps) in choices.items()}
    results = timed(search, runs)
    target = results["AdamW"][0] if choices["AdamW"].steps == task.steps else search.target
    for _ in range(ATTEMPTS - 1):
        missed = [c for c in CONTENDERS if results[c][0] > target and choices[c].steps]
        again = {c: (runs[c][0], math.ceil(runs[c][1] * LONGER)) for c in missed}
        runs, results = runs | again, results | timed(search, again)

    for contender, (score, seconds) in results.items():
        reached = score <= target
        row = {"Network": name, "Optimizer": contender, "Step size": f"{runs[contender][0]:g}"}
        row |= {"Steps": runs[contender][1], "Score": f"{score:.4g}", "Time": duration(seconds)}
        row["Against AdamW"] = ratio(results["AdamW"][1] / seconds) if reached else "not reached"
        report.add("Networks: time to AdamW's held-out score", row)
    for peer, (must, aim) in TARGETS.get(name, {}).items():
        speedup = results[peer][1] / results["SOAP"][1] if results["SOAP"][0] <= target else 0
        report.speedup(f"`soap` against {peer}: {name}", [speedup], must, aim)


def against_pytorch(report, count, side, period=10):
    """Both precondition whole square matrices, with plain momentum and one refresh a period."""
    import pytorch_optimizer
    import torch

    start, *gradients = np.random.default_rng(0).normal(size=(4, count, side, side)).astype("f4")
    tx = aj.soap(
        1e-3, 0.95, 0.95, nesterov=False, refresh_every=period, block_size=side, weight_decay=0.01
    )
    params, *inputs = ([jnp.asarray(x) for x in tree] for tree in (start, *gradients))
    loop = Loop(optax_step(tx), tx, params, inputs)

    tensors, *grads = (
        [torch.tensor(x, device=torch_device()) for x in tree] for tree in (start, *gradients)
    )
    peer = pytorch_optimizer.SOAP(
        tensors, 1e-3, (0.95, 0.95), weight_decay=0.01, precondition_frequency=period
    )

    def ours():
        for _ in range(period):
            carry = loop()
        return carry

    def theirs():
        for i in range(period):
            for tensor, grad in zip(tensors, grads[i % len(grads)], strict=True):
                tensor.grad = grad
            peer.step()

    times = race({"ours": ours, "theirs": finished(theirs)}, rounds=5)
    row = {"Parameters": f"{count} matrices of {side} x {side}"}
    row |= {"`soap`": duration(times["ours"] / period)}
    row |= {"pytorch-optimizer": duration(times["theirs"] / period)}
    report.add("Networks: one SOAP update, refreshes included", row)
    return times["theirs"] / times["ours"]


def compile_times(report):
    model, windows = Transformer(65, layers=12, width=128), jnp.zeros((8, 65), int)
    params = jax.eval_shape(model.init, jax.random.key(0), windows[:, 1:])["params"]

    def seconds(tx, whole):
        def train(params, state, windows):
            return optax_step(tx)(params, state, jax.grad(model.loss)(params, windows))

        step, last = (train, windows) if whole else (optax_step(tx), params)
        state = jax.eval_shape(tx.init, params)
        jax.clear_caches()
        began = time.perf_counter()
        jax.jit(step, donate_argnums=(0, 1)).lower(params, state, last).compile()
        return time.perf_counter() - began

    contenders = optax.adamw(1e-3), aj.soap(1e-3, weight_decay=1e-4)
    for work, whole in (("The update alone", False), ("The training step", True)):
        rounds = [[seconds(tx, whole) for tx in contenders] for _ in range(2)]
        adamw, soap = map(min, zip(*rounds, strict=True))
        row = {"Work": work, "AdamW": duration(adamw), "`soap`": duration(soap)}
        report.add(
            "Networks: compiling a 12-layer transformer", row | {"Speed": ratio(adamw / soap)}
        )
    report.speedup(
        "Compiling a 12-layer training step, `soap` against AdamW", [adamw / soap], 0.5, 1
    )


def run(report, data_dir):
    for name in TASKS:
        if task := load(name, data_dir):
            time_to_score(report, name, task)
    speedups = [against_pytorch(report, *size) for size in ((48, 64), (24, 128), (4, 512))]
    report.speedup("One `soap` update, against pytorch-optimizer's", speedups, 1, 2)
    compile_times(report)
