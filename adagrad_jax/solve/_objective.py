"""The user's loss, on one batch and on all the data.

A traced loss takes `(params, model_state, batch)` and returns `(value, model_state)`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from adagrad_jax import sparse
from adagrad_jax._numerics import is_inexact, two_sum, widen
from adagrad_jax._reuse import Traced
from adagrad_jax._trees import PyTree, flatten
from adagrad_jax.solve._data import Capacities, count_rows, take_batch


def value_and_grad(
    loss: Callable[..., Any], params: PyTree, *args: Any, lazy: bool = False
) -> tuple[Array, PyTree, PyTree]:
    """A loss, its direction of steepest ascent with zeros for integer leaves, and its aux."""
    if lazy:
        (value, aux), grads = sparse.value_and_grad(loss, has_aux=True)(params, *args)
    else:
        (value, aux), grads = jax.value_and_grad(loss, has_aux=True, allow_int=True)(params, *args)

    def tidy(param: Array, grad: Any) -> Any:
        if not is_inexact(param):
            return jnp.zeros_like(param)
        return grad.conj() if jnp.iscomplexobj(param) else grad

    return value, jax.tree.map(tidy, params, grads), aux


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batches:
    """Batches of one size class: their loss, their rows, and in a whole pass their weights."""

    loss: Traced
    rows: Array
    weights: Array | None
    capacities: Capacities = dataclasses.field(metadata={"static": True})

    def at(self, data: PyTree, step: Array) -> PyTree:
        """The batch of a step, from a block of them."""
        index = lax.rem(step, jnp.int32(len(self.rows)))
        rows = lax.dynamic_index_in_dim(
            self.rows, index, keepdims=False, allow_negative_indices=False
        )
        return take_batch(data, rows, self.capacities)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Objective:
    """The loss on all the data at once or, in a sampled run, its mean over batches.

    Attributes:
        data: The data, if any.
        whole: The loss of all of it; None in a sampled run.
        passes: In a sampled run that measures its loss, batches that cover the data.
    """

    data: PyTree
    whole: Traced | None
    passes: list[Batches]

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype that the user's loss returns. Results here are in at least float32."""
        return (self.whole or self.passes[0].loss).shapes[0].dtype

    def value(self, params: PyTree, model_state: PyTree) -> Array:
        """The loss."""
        if self.whole is not None:
            return widen(self.whole(params, model_state, self.data)[0])
        return self._mean(lambda loss: loss(params)[0], model_state)

    def value_and_grad(self, params: PyTree, model_state: PyTree) -> tuple[Array, PyTree, PyTree]:
        """The loss, its dense gradient, and the model's next state."""
        if self.whole is not None:
            value, grads, model_state = value_and_grad(self.whole, params, model_state, self.data)
            return widen(value), grads, model_state
        value, grads = self._mean(lambda loss: value_and_grad(loss, params)[:2], model_state)
        return value, jax.tree.map(lambda g, x: g.astype(x.dtype), grads, params), model_state

    def _mean(self, measure: Callable[[Callable[..., Any]], PyTree], model_state: PyTree) -> PyTree:
        """The mean over a pass of what `measure` finds, summed in compensated, full precision."""
        totals = [self._sum(batches, measure, model_state) for batches in self.passes]
        count = count_rows(self.data) / self.passes[0].rows.shape[-1]
        return jax.tree.map(lambda *parts: sum(parts[1:], parts[0]) / count, *totals)

    def _sum(self, batches: Batches, measure: Callable[..., PyTree], model_state: PyTree) -> PyTree:
        # An exact factor that keeps a chunk's half-precision gradient from overflowing.
        unit = 2 ** (batches.rows.shape[1] - 1).bit_length()

        def of_chunk(rows: Array, weights: Array) -> PyTree:
            def loss(params: PyTree) -> tuple[Array, None]:
                def of_batch(rows: Array) -> Array:
                    batch = take_batch(self.data, rows, batches.capacities)
                    return widen(batches.loss(params, model_state, batch)[0])

                values = of_batch(rows[0])[None] if len(rows) == 1 else jax.vmap(of_batch)(rows)
                return jnp.sum(values * weights.astype(values.dtype)) / unit, None

            return jax.tree.map(lambda x: widen(x) * unit, measure(loss))

        def add(sums: PyTree, chunk: tuple[Array, Array]) -> tuple[PyTree, None]:
            leaves = zip(sums, jax.tree.leaves(of_chunk(*chunk)), strict=True)
            return [two_sum(total, x + error) for (total, error), x in leaves], None

        weights: Any = batches.weights
        if len(batches.rows) == 1:
            return of_chunk(batches.rows[0], weights[0])
        shapes, structure = flatten(jax.eval_shape(of_chunk, batches.rows[0], weights[0]))
        zeros = [(jnp.zeros_like(x), jnp.zeros_like(x)) for x in shapes]
        sums = lax.scan(add, zeros, (batches.rows, weights))[0]
        return structure.unflatten(total for total, _ in sums)
