"""Keeps a table's update after the statistics that read the table, so that it is not copied.

XLA updates an array in place only if every read of it provably comes first.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from adagrad_jax._sharding import varying_axes
from adagrad_jax.sparse._entries import Entries


def _depending(ids: Array, *statistic: Array) -> list[Array]:
    for x in statistic:
        ids = jnp.where(jnp.any((x < 0) & (x > 0)), 0, ids)  # never, which XLA does not know
    return [ids, *statistic]


def _if_used(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """A statistic that the step drops is not computed for the sake of the order."""
    (equation,) = (x for x in rest if isinstance(x, core.JaxprEqn))  # JAX 0.12 passes more
    if used[-1] or not used[0]:
        return [used[-1]] * len(used), equation if used[-1] else None
    return [True, False], equation.replace(invars=equation.invars[:1], outvars=equation.outvars[:1])


# Returns its operands: ids, and a statistic for as long as something uses that.
_after = core.Primitive("after_statistic")
_after.multiple_results = True
_after.def_impl(lambda *operands: operands)
_after.def_abstract_eval(lambda *types: types)
mlir.register_lowering(_after, mlir.lower_fun(_depending, multiple_results=True))
ad.primitive_jvps[_after] = lambda operands, tangents: (_after.bind(*operands), tangents)
batching.fancy_primitive_batchers[_after] = lambda _, operands, axes: (_after.bind(*operands), axes)
partial_eval.dce_rules[_after] = _if_used


def after_reads(entries: Entries, statistics: list[Array]) -> tuple[Entries, list[Array]]:
    """The same values, with the ids depending on those statistics that are used later."""
    ids, results, axes = entries.ids, [], varying_axes(jax.typeof(entries.ids))
    for x in statistics:
        if jnp.issubdtype(x.dtype, jnp.floating) and varying_axes(jax.typeof(x)) <= axes:
            ids, x = _after.bind(ids, x)
        results.append(x)
    return Entries(ids, entries.rows), results
