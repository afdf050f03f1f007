"""Finds the row lookups in a traced function, and runs it with a probe added to each.

The gradient with respect to a probe is the gradient of the rows that were looked up.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.extend.core import primitives

from adagrad_jax._sharding import replicated, whole_on
from adagrad_jax.sparse.rows import in_range

# Operations whose result is the same table. Flax casts a table before it looks rows up.
_ALIASES = {"convert_element_type", "copy", "name", "reshard", "sharding_constraint"}
_CALLS = {"jit", "remat2", "checkpoint"}


@dataclasses.dataclass(frozen=True)
class Lookup:
    """An equation that reads whole rows of one of the function's arguments."""

    index: int
    table: int
    equation: core.JaxprEqn

    def probe(self) -> Array:
        """Zeros to add to the result."""
        result: Any = self.equation.outvars[0].aval
        return jnp.zeros(result.shape, result.dtype)

    def ids(self, operands: Sequence[Array]) -> Array:
        """The rows that the dense gradient would add to, given the equation's operands."""
        count, starts = len(operands[0]), jnp.asarray(operands[1])
        is_gather = self.equation.primitive is primitives.gather_p
        ids = starts[..., 0] if is_gather else starts
        # Only a slice and a clipping gather clamp in the backward pass. Others drop the row.
        if not is_gather or self.equation.params["mode"] == lax.GatherScatterMode.CLIP:
            return in_range(jnp.clip(ids, 0, min(count - 1, jnp.iinfo(ids.dtype).max)), count)
        if starts.shape[-1] > 1:  # a batched slice also says where in the row it starts
            return jnp.where(starts[..., 1:].any(axis=-1).ravel(), count, in_range(ids, count))
        return in_range(ids, count)

    def rows(self, cotangent: Array, table: Array) -> Array:
        """The probe's gradient as one row for each id."""
        cotangent = replicated(cotangent)
        if self.equation.primitive is primitives.gather_p:
            within = self.equation.params["dimension_numbers"].offset_dims
            cotangent = jnp.moveaxis(cotangent, within, range(-len(within), 0))
        return cotangent.reshape(-1, *table.shape[1:]).astype(table.dtype)


Plan = dict[int, "Lookup | Plan"]
"""By position, the equations of a jaxpr that are lookups or that call a function with some."""


def _is_lookup(equation: core.JaxprEqn) -> bool:
    if equation.primitive not in (primitives.gather_p, primitives.dynamic_slice_p):
        return False
    table: Any = equation.invars[0].aval
    if not table.size or tuple(equation.params["slice_sizes"]) != (1, *table.shape[1:]):
        return False
    numbers = equation.params.get("dimension_numbers")
    return numbers is None or (
        numbers.start_index_map[:1] == (0,) and not numbers.operand_batching_dims
    )


def _callee(equation: core.JaxprEqn) -> tuple[core.Jaxpr, list[Any]]:
    inner = equation.params["jaxpr"]
    return (inner.jaxpr, inner.consts) if isinstance(inner, core.ClosedJaxpr) else (inner, [])


class Survey:
    """How a jaxpr uses each of its arguments.

    Attributes:
        lookups: Every row lookup.
        other_uses: For each argument that is used in any other way, the first such operation.
        plan: Where the lookups are.
    """

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        self.lookups: list[Lookup] = []
        self.other_uses: dict[int, str] = {}
        self.plan, _ = self._walk(jaxpr, list(range(len(jaxpr.invars))))

    def _walk(self, jaxpr: core.Jaxpr, tables: Sequence[int | None]) -> tuple[Plan, list[Any]]:
        """Given which argument each input is, returns the plan and which each output is."""
        known = dict(zip(jaxpr.invars, tables, strict=True))

        def identify(atoms: Sequence[Any]) -> list[int | None]:
            return [known.get(atom) if isinstance(atom, core.Var) else None for atom in atoms]

        plan: Plan = {}
        for position, equation in enumerate(jaxpr.eqns):
            used, name = identify(equation.invars), equation.primitive.name
            if all(table is None for table in used) or name == "stop_gradient":
                continue
            if name in _CALLS:
                plan[position], results = self._walk(_callee(equation)[0], used)
                known.update(zip(equation.outvars, results, strict=True))
            elif name in _ALIASES and _keeps_kind(equation):
                known[equation.outvars[0]] = used[0]
            elif used[0] is not None and _is_lookup(equation):
                self.lookups.append(Lookup(len(self.lookups), used[0], equation))
                plan[position] = self.lookups[-1]
            else:
                for table in used:
                    if table is not None:
                        self.other_uses.setdefault(table, name)
        return plan, identify(jaxpr.outvars)


def _keeps_kind(equation: Any) -> bool:
    before, after = equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype
    return before == after or all(jnp.issubdtype(d, jnp.floating) for d in (before, after))


def run(
    jaxpr: core.Jaxpr,
    consts: Sequence[Any],
    args: Sequence[Any],
    plan: Plan,
    probes: dict[int, Array],
) -> tuple[list[Any], dict[int, Array]]:
    """Evaluates a jaxpr with probes added to lookups; returns its results and the lookups' ids.

    Probes and ids are keyed by the lookup's index.
    """
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *args), strict=True))
    ids: dict[int, Array] = {}

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [values[atom] if isinstance(atom, core.Var) else atom.val for atom in atoms]

    for position, equation in enumerate(jaxpr.eqns):
        operands, step = read(equation.invars), plan.get(position)
        if isinstance(step, dict) and step:
            results, found = _call(equation, step, probes)(*operands)
            ids.update(found)
        else:
            inputs = list(dict.fromkeys(v for v in equation.invars if isinstance(v, core.Var)))
            alone = jaxpr.replace(
                constvars=[],
                invars=inputs,
                outvars=equation.outvars,
                eqns=[equation],
                effects=equation.effects,
            )
            results = core.jaxpr_as_fun(core.ClosedJaxpr(alone, []))(*read(inputs))
            if isinstance(step, Lookup) and step.index in probes:
                # A lookup that names its result's sharding runs on an automatic copy of the mesh.
                with equation.ctx.manager:
                    probe = whole_on(probes[step.index], jax.sharding.get_abstract_mesh())
                    rows, results = step.ids(operands), [results[0] + probe]
                ids[step.index] = whole_on(rows, jax.sharding.get_abstract_mesh())
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars), ids


def _call(equation: core.JaxprEqn, plan: Plan, probes: dict[int, Array]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        return run(*_callee(equation), args, plan, probes)

    if "policy" in equation.params:
        return jax.checkpoint(call, policy=equation.params["policy"])
    return call
