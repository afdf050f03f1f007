"""An AdaGrad step under every set and penalty, against Optax's step and Euclidean projection."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import projections

import adagrad_jax as aj
from benchmarks import harness
from benchmarks.dense import flax_loop
from benchmarks.harness import Loop, cell, duration, normal, optax_step, race, ratio

RATE = 0.01
LEAF_SHAPES = [(32, 32), (32,), (32, 64), (64,), (64, 32), (16, 16)]


def ones(project):
    return lambda x: project(x, optax.tree.ones_like(x), -1.0)


def equations(axis, size):
    return aj.sets.Affine(np.random.default_rng(0).normal(size=(3, size)), 1.0, axis=axis)


# For each, our keyword given an axis and a size, and Optax's projection if it has one.
SETS = {
    "Simplex": (lambda axis, size: aj.sets.Simplex(axis=axis), projections.projection_simplex),
    "L1Ball": (lambda axis, size: aj.sets.L1Ball(axis=axis), projections.projection_l1_ball),
    "L2Ball": (lambda axis, size: aj.sets.L2Ball(axis=axis), projections.projection_l2_ball),
    "Box": (lambda axis, size: aj.sets.Box(-1.0, 1.0), projections.projection_linf_ball),
    "NonNegative": (lambda axis, size: aj.sets.NonNegative(), projections.projection_non_negative),
    "Hyperplane": (
        lambda axis, size: aj.sets.Hyperplane(1.0, -1.0, axis=axis),
        ones(projections.projection_hyperplane),
    ),
    "Halfspace": (
        lambda axis, size: aj.sets.Halfspace(1.0, -1.0, axis=axis),
        ones(projections.projection_halfspace),
    ),
    "CappedSimplex": (lambda axis, size: aj.sets.CappedSimplex(1.0, 0.05, axis=axis), None),
    "Affine": (equations, None),
    "L1": (lambda axis, size: aj.penalties.L1(0.1), None),
    "ElasticNet": (lambda axis, size: aj.penalties.ElasticNet(0.1, 0.1), None),
    "GroupLasso": (lambda axis, size: aj.penalties.GroupLasso(0.1, axis=axis), None),
}
SHAPES = {
    "100": ((100,), None, "float32"),
    "1e6": ((10**6,), None, "float32"),
    "Rows of 1e4 x 100": ((10**4, 100), -1, "float32"),
    "1e6 bfloat16": ((10**6,), None, "bfloat16"),
}


def ours(name, axis, size):
    keyword = "constraint" if name in aj.sets.__all__ else "penalty"
    return aj.adagrad(RATE, 0.1, **{keyword: SETS[name][0](axis, size)})


def contenders(name, params, grads, axis=None, jit=True):
    size = optax.tree.size(params) if axis is None else params.shape[axis]
    tx, project = ours(name, axis, size), SETS[name][1]
    found = {"ours": Loop(optax_step(tx), tx, params, grads, jit)}
    if project is not None:
        peer, project = optax.adagrad(RATE), project if axis is None else jax.vmap(project)

        def in_float32(x):  # Optax's projections are wrong in bfloat16, or raise
            return optax.tree.cast_like(project(optax.tree.cast(x, jnp.float32)), x)

        found["Optax"] = Loop(optax_step(peer, in_float32), peer, params, grads, jit)
    return found


def gradients(draw):
    """Noise around a steady pull, which keeps the iterate on the set's boundary."""
    return [jax.tree.map(jnp.add, draw(0), draw(seed)) for seed in range(1, 5)]


def steps(report):
    """Times a step on one array; returns our speed against Optax."""
    speedups = {}
    for name in SETS:
        row = {"Set or penalty": f"`{name}`"}
        for label, (shape, axis, dtype) in SHAPES.items():
            grads = gradients(functools.partial(normal, shape=shape, dtype=dtype))
            found = contenders(name, -grads[0], grads, axis)
            times = race(found, rounds=3, seconds=0.03)
            row[label] = cell(times)
            speedups[name, label] = times.get("Optax", np.nan) / times["ours"]
            if label == "1e6":
                temporary = found["ours"].temporary_bytes() / 10**6
        report.add("Sets and penalties", row | {"Temporary bytes an entry": f"{temporary:.0f}"})
    return speedups


def other_interfaces(report):
    large = gradients(functools.partial(normal, shape=(10**6,)))
    small = gradients(
        lambda seed: {f"leaf{i}": normal(30 * seed + i, LEAF_SHAPES[i % 6]) for i in range(30)}
    )
    for name in ("L1Ball", "L2Ball", "Box", "L1"):
        row = {
            "Set or penalty": f"`{name}`",
            "1e6, no jit": cell(race(contenders(name, -large[0], large, jit=False), rounds=3)),
            "30 leaves": cell(race(contenders(name, small[0], small), rounds=3)),
            "Flax loop": cell(race({"ours": flax_loop(ours(name, None, 82_689))}, rounds=3)),
        }
        report.add("Sets and penalties, through other interfaces", row)


def compilation(report):
    """One ball over a whole tree."""
    speedups, growth = [], []

    def seconds(tx, count, *project):
        tree = {
            f"leaf{i}": jax.ShapeDtypeStruct(LEAF_SHAPES[i % 6], "float32") for i in range(count)
        }
        return harness.compile_seconds(optax_step(tx, *project), tx, tree)

    for name in ("L2Ball", "L1Ball"):
        few, many = (seconds(ours(name, None, None), count) for count in (240, 1000))
        peer = seconds(optax.adagrad(RATE), 240, SETS[name][1])
        row = {"Set": f"`{name}`", "240 leaves": cell({"ours": few, "Optax": peer})}
        report.add(
            "Compiling a step with one ball over a tree", row | {"1,000 leaves": duration(many)}
        )
        speedups.append(peer / few)
        growth.append(many / 1000 / (few / 240))
    report.speedup("Compiling a ball over 240 leaves against Optax", speedups, 1 / 3)
    work = "Compiling a ball: the time a leaf, at 1,000 leaves against 240"
    report.check(work, ratio(max(growth)), "linear, within 1.25x", max(growth) <= 1.25)


def affine_rows(report):
    """Each row of an `Affine` set against a hyperplane that also has a normal to read."""
    grads, rng = gradients(functools.partial(normal, shape=(10**6,))), np.random.default_rng(0)
    sets = {
        k: aj.sets.Affine(rng.normal(size=(k, 10**6)).astype("float32"), 1.0) for k in (1, 3, 10)
    }
    sets["plane"] = aj.sets.Hyperplane(normal(9, (10**6,)), 1.0)
    txs = {k: aj.adagrad(RATE, 0.1, constraint=the_set) for k, the_set in sets.items()}
    times = race({k: Loop(optax_step(tx), tx, -grads[0], grads) for k, tx in txs.items()}, rounds=3)
    plane = times.pop("plane")
    for k, seconds in times.items():
        row = {"Rows": k, "Step": duration(seconds), "Hyperplane steps": ratio(seconds / plane)}
        report.add("`Affine` at 1e6", row)
    worst = max(seconds / plane / k for k, seconds in times.items())
    report.check(
        "`Affine` at 1e6: hyperplane steps a row",
        ratio(worst),
        "in proportion, within 2x",
        worst <= 2,
    )


def run(report, data_dir):
    speedups = steps(report)
    for label, must, aim in (("1e6", 20, 50), ("100", 1, 5), ("Rows of 1e4 x 100", 1, 5)):
        both = [speedups[name, label] for name in ("Simplex", "L1Ball")]
        report.speedup(f"Simplex and L1 ball against Optax: {label.lower()}", both, must, aim)
    for name in ("L2Ball", "Hyperplane", "Halfspace"):
        work = f"Weighted `{name}` at 1e6 against Optax's Euclidean one"
        report.speedup(work, [speedups[name, "1e6"]], 0.5, 1)
    affine_rows(report)
    other_interfaces(report)
    compilation(report)
