"""All that a call is asked to minimise, as one pytree."""

import dataclasses
import hashlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from adagrad_jax._numerics import is_inexact, scalar_dtype
from adagrad_jax._trees import PyTree, flatten
from adagrad_jax.sets import CappedSimplex, Simplex
from adagrad_jax.solve._flat import largest, probes, scramble
from adagrad_jax.solve._lagrangian import Constraints, DualState
from adagrad_jax.solve._objective import Objective
from adagrad_jax.solve._regulariser import AnyRegulariser


class Evaluation(NamedTuple):
    """The differentiable part of a problem at a point.

    Attributes:
        point: The point.
        loss: The user's loss.
        value: That, plus the augmented Lagrangian's term if there are functional constraints.
        grads: The gradient of `value`.
        constraints: The values of the functional constraints, if any.
    """

    point: PyTree
    loss: Array
    value: Array
    grads: PyTree
    constraints: Array | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """A loss with its data, the sets and penalties, and the functional constraints."""

    objective: Objective
    regulariser: AnyRegulariser
    constraints: Constraints | None

    def evaluate(
        self, params: PyTree, model_state: PyTree, dual: DualState | None
    ) -> tuple[Evaluation, PyTree]:
        """One exact gradient, and the model's next state."""
        beside = self._off_zero(params)
        loss, grads, next_state = self.objective.value_and_grad(beside, model_state)
        constraints = self.constraints
        if constraints is None or dual is None:
            return Evaluation(params, loss, loss, grads, None), next_state
        values, pull_back = jax.vjp(lambda x: constraints(x, model_state), beside)
        forces = pull_back(constraints.estimate(dual, values))[0]
        grads = jax.tree.map(jnp.add, grads, forces)
        value = loss.astype(values.dtype) + constraints.term(dual, values)
        return Evaluation(params, loss, value, grads, values), next_state

    def _off_zero(self, params: PyTree) -> PyTree:
        """`params`, with each entry that is zero moved too little to matter.

        A linear function of such entries ties with zero. JAX's derivatives of `abs` and `maximum`
        at a tie do not add up to a subgradient, even in a smooth formula such as the logistic loss.
        A zero on the edge of a set stays, except at the origin: that an entropy has no gradient
        there is what keeps the search away from it.
        """
        at_origin = is_origin(params)

        def nudge(x: Any, bounds: tuple[Any, Any], terms: tuple[Any, Any]) -> Any:
            if not is_inexact(x) or jnp.iscomplexobj(x):
                return x
            offset = 1e-18 * jnp.abs(probes(x.size, 1, x.dtype)).reshape(x.shape)
            if bounds[1] is not None:
                offset = jnp.where(jnp.broadcast_to(bounds[1], x.shape) > 0, offset, -offset)
            free = (x == 0) & (not isinstance(terms[0], Simplex | CappedSimplex))
            for bound in bounds:
                free &= True if bound is None else jnp.broadcast_to(bound, x.shape) != 0
            return x + jnp.where(at_origin | free, offset, 0)

        leaves, structure = flatten(params)
        return structure.unflatten(
            map(nudge, leaves, self.regulariser.bounds(params), self.regulariser.terms(params))
        )

    def with_penalty(self, value: Array, params: PyTree) -> Array:
        """`value` plus the penalty at `params`."""
        if not self.regulariser.has_penalties:
            return value
        dtype = scalar_dtype((value, params))
        return value.astype(dtype) + self.regulariser.value(params).astype(dtype)


def is_origin(params: PyTree) -> Array:
    """Whether every floating-point entry is zero."""
    return largest([x for x in jax.tree.leaves(params) if is_inexact(x)]) == 0


def may_be_tied(params: PyTree, after: PyTree) -> Array:
    """Whether JAX's derivative at `params`, which led to `after`, may be false and go unnoticed."""
    pairs = [
        p for p in zip(*map(jax.tree.leaves, (params, after)), strict=True) if is_inexact(p[0])
    ]
    has_zero = jnp.array([jnp.any(x == 0) for x, _ in pairs]).any()
    return is_origin(params) | (has_zero & (largest([x - y for x, y in pairs]) == 0))


def fingerprint(tree: PyTree) -> Array:
    """A nonzero 32-bit hash of a tree's structure, its programs, and every bit of its leaves."""
    leaves, structure = jax.tree.flatten(tree)
    text = repr((structure, [jnp.shape(leaf) for leaf in leaves]))
    total = jnp.uint32(int.from_bytes(hashlib.sha256(text.encode()).digest()[:4], "little"))
    for leaf in leaves:
        bits = _words(jnp.asarray(leaf))
        for axis in range(bits.ndim):
            step = jnp.uint32((0x9E3779B1 * (2 * axis + 1) ** 7) % 2**32)
            bits += step * lax.broadcasted_iota(jnp.uint32, bits.shape, axis)
        total = scramble(total) + jnp.sum(scramble(bits), dtype=jnp.uint32)
    return jnp.maximum(total, 1)


def _words(x: Any) -> Array:
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(x)
    if jnp.iscomplexobj(x):
        x = jnp.stack([x.real, x.imag])
    return lax.bitcast_convert_type(x.astype(jnp.float32) if x.itemsize < 4 else x, jnp.uint32)
