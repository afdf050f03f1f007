"""Ordinary ways to write a lookup or a step, each against the plain lookup's step."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import adagrad_jax as aj
from benchmarks.harness import Loop, duration, normal, optax_step, race, ratio
from benchmarks.sparse import RATE, draw_ids

PARTS = 8  # turns of a loop, microbatches, and tables in a stack


def in_parts(x):
    return x.reshape(PARTS, -1, *x.shape[1:])


def error(rows, targets):
    return jnp.sum((rows.reshape(len(targets), -1) - targets) ** 2)


def plain(table, ids, targets):
    return error(table[ids], targets)


def scanned(table, ids, targets):
    def add(total, part):
        return total + plain(table, *part), None

    return lax.scan(add, 0.0, (in_parts(ids), in_parts(targets)))[0]


def conditional(table, ids, targets):
    return error(lax.cond(ids[0] % 2, lambda: table[ids], lambda: -table[ids]), targets)


def by_field(tables, ids, targets):
    return error(tables[jnp.arange(len(ids)) % PARTS, ids // PARTS], targets)


def vmapped(tables, ids, targets):
    return error(jax.vmap(lambda table, ids: table[ids])(tables, in_parts(ids // PARTS)), targets)


def with_frozen_read(table, ids, targets):
    return error(table[ids] - lax.stop_gradient(table)[:64].mean(axis=0), targets)


PATTERNS = {
    "In `lax.scan`": scanned,
    "In `lax.map`": lambda t, ids, y: error(lax.map(lambda i: t[i], in_parts(ids)), y),
    "In `lax.cond`": conditional,
    "`T[ids, :16]`": lambda t, ids, y: error(t[ids, :16], y[:, :16]),
    "`(8 * T)[ids]`": lambda t, ids, y: plain(8 * t, ids, y),
    "`T.at[0].set(0)[ids]`": lambda t, ids, y: plain(t.at[0].set(0), ids, y),
    "`T[field, ids]`": by_field,
    "A vmapped stack": vmapped,
    "Some rows read under `stop_gradient`": with_frozen_read,
}


def run(report, data_dir, rows=10**6, width=64, count=4096):
    targets, tx = normal(0, (count, width)), aj.sparse.lazy(aj.adagrad(RATE))
    ids = draw_ids(np.random.default_rng(0), rows, (32, count))
    batches = [(jnp.asarray(batch), targets) for batch in ids]

    def loop(loss=plain, tx=tx, dtype=jnp.float32, gradient=None):
        def step(table, state, batch):
            grads = (gradient or aj.sparse.grad(loss, tables=True))(table, *batch)
            return optax_step(tx)(table, state, grads)

        table = jnp.zeros((rows, width), dtype)
        return Loop(step, tx, in_parts(table) if loss in (by_field, vmapped) else table, batches)

    def compare(title, name, contender, baseline):
        t = race({"ours": contender, "plain": baseline}, seconds=0.1)
        row = {"Step": name, "Time": duration(t["ours"])}
        row["Over the plain lookup's"] = ratio(t["ours"] / t["plain"])
        report.add(
            title, row | {"Temporary memory": f"{contender.temporary_bytes() / 2**20:.1f} MiB"}
        )
        return t["ours"] / t["plain"]

    def hold(work, slowdowns):
        report.check(work, f"at most {max(slowdowns):.2f} times", "1.5", max(slowdowns) <= 1.5)

    baseline, title = loop(), f"Ways to write a sparse step, {rows:,} x {width}"
    slowdowns = [compare(title, name, loop(loss), baseline) for name, loss in PATTERNS.items()]
    hold("Each way to write a lookup, over the plain one's step", slowdowns)

    def accumulated(table, *batch):
        parts = jax.tree.map(in_parts, batch)
        return aj.sparse.accumulate(lambda part: aj.sparse.grad(plain)(table, *part), parts)

    compare(title, f"{PARTS} microbatches", loop(gradient=accumulated), baseline)
    compare(title, "`averaged(lazy(...))`", loop(tx=aj.averaged(tx)), baseline)
    for dtype in (jnp.float16, jnp.bfloat16):
        compare(title, f"A {dtype.dtype} table", loop(dtype=dtype), baseline)

    def measured(table, state, batch):
        def loss(table):
            return plain(table, *batch), jnp.linalg.norm(table)

        grads, norm = aj.sparse.grad(loss, has_aux=True, tables=True)(table)
        table, state = optax_step(tx)(table, state[0], grads)
        return table, (state, norm)

    # The norm itself reads the whole table, so it is also timed as a call of its own.
    with_norm = tx._replace(init=lambda table: (tx.init(table), jnp.zeros(())))
    in_aux, norm = (
        Loop(measured, with_norm, jnp.zeros((rows, width)), batches),
        jax.jit(jnp.linalg.norm),
    )
    name = "The table's norm in `aux`"
    hold(f"{name}, over the plain step", [compare(title, name, in_aux, baseline)])
    t = race({"ours": in_aux, "apart": lambda: norm(baseline()[0]).block_until_ready()})
    hold(f"{name}, over the plain step and the norm apart", [t["ours"] / t["apart"]])
