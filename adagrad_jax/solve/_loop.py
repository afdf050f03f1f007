"""The compiled parts of a run: starting it, advancing it, and measuring it.

Step counts are arguments, not constants, so one compilation serves every length of run.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from adagrad_jax import penalties, sparse
from adagrad_jax._numerics import is_inexact, widen
from adagrad_jax._recipe import Recipe
from adagrad_jax._trees import PyTree, entry_of_each_leaf, flatten
from adagrad_jax.sets import Product
from adagrad_jax.solve import _mean
from adagrad_jax.solve._data import Capacities, mean_over_slices, take_batch
from adagrad_jax.solve._method import Method, Oracle, is_lazy
from adagrad_jax.solve._traced import Traced
from adagrad_jax.solve.certificate import Certificate
from adagrad_jax.solve.result import Checkpoint

RUNNING, CONVERGED, DIVERGED = 0, 1, 2
Carry = tuple[Checkpoint, Array]
"""A run, and which of those it is."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FullLoss:
    """The loss on all the data. With `sizes`, `losses` are for slices of those sizes."""

    losses: list[Traced]
    data: PyTree
    sizes: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def _mean(self, transform: Callable[..., Any], params: PyTree) -> Any:
        parts = [functools.partial(transform(loss), params) for loss in self.losses]
        if self.sizes:
            return mean_over_slices(parts, self.sizes, self.data)
        return parts[0]() if self.data is None else parts[0](self.data)

    def __call__(self, params: PyTree) -> Array:
        return self._mean(lambda loss: loss, params)

    def value_and_grad(self, params: PyTree) -> tuple[Array, PyTree]:
        """The loss and its dense gradient."""
        return self._mean(_value_and_grad, params)


class Batches(NamedTuple):
    """The loss of one batch, and the rows of a block of batches."""

    loss: Traced
    rows: Array


def _value_and_grad(loss: Callable[..., Array], lazy: bool = False) -> Callable[..., Any]:
    """The loss and its direction of steepest ascent, with zeros for integer leaves."""
    function = sparse.value_and_grad(loss) if lazy else jax.value_and_grad(loss, allow_int=True)

    def tidy(param: Array, grad: Any) -> Any:
        if not is_inexact(param):
            return jnp.zeros_like(param)
        if isinstance(grad, sparse.RowSparse):
            return (
                sparse.RowSparse(grad.ids, grad.rows.conj(), grad.num_rows)
                if jnp.iscomplexobj(param)
                else grad
            )
        return grad.conj()

    def wrapped(params: PyTree, *args: Any) -> tuple[Array, PyTree]:
        value, grads = function(params, *args)
        return value, jax.tree.map(tidy, params, grads)

    return wrapped


@functools.partial(jax.jit, static_argnames="average")
def start(recipe: Recipe, x0: PyTree, seed: Array, average: bool) -> tuple[Checkpoint, Array]:
    """The checkpoint at step 0, in buffers of its own, and whether its set is bounded."""
    method: Method = recipe.build()
    params = jax.tree.map(lambda x: jnp.array(x, x.dtype), x0)
    sets, penalty = method.problem(params)
    certificate, bounded = None, jnp.array(False)
    if sets is not None and sets.sets:
        inside = sets.contains(params)
        params = jax.tree.map(functools.partial(jnp.where, inside), params, sets.project(params))
        try:
            sets.support(params)
            bounded = jnp.isfinite(sets.diameters(params).linf)
            certificate = Certificate(sets, penalty).init(params)
        except NotImplementedError:  # a user's set need only project
            pass
    state = method.init(params)
    mean = _mean.start(params, is_lazy(state)) if average else None
    steps = jnp.zeros((), jnp.int32)
    return Checkpoint(steps, params, state, mean, certificate, jnp.array(seed)), bounded


def _stationarity(params: PyTree, grads: PyTree, sets: Product | None, penalty: PyTree) -> Array:
    """The largest entry of the gradient, once what the set or penalty cancels is removed."""
    floats = jax.tree.map(lambda x: widen(x) if is_inexact(x) else None, params)
    xs, structure = flatten(floats)
    sets, slopes = sets or Product(None), structure.flatten_up_to(grads)
    terms = entry_of_each_leaf(penalties.entries(penalty), floats, "penalty")
    ys = [None if x is None else x - g for x, g in zip(xs, slopes, strict=True)]
    ys = [
        y if y is None or term is None else term.prox(y) for y, term in zip(ys, terms, strict=True)
    ]
    ys = structure.flatten_up_to(sets.project(structure.unflatten(ys)))
    leaves = zip(
        xs, ys, slopes, terms, entry_of_each_leaf(sets.sets, floats, "constraint"), strict=True
    )
    residuals = (x - y if term or owner else g for x, y, g, term, owner in leaves if x is not None)
    return functools.reduce(jnp.maximum, (jnp.max(jnp.abs(r), initial=0) for r in residuals))


def _repeat(body: Callable[[Carry], Carry], carry: Carry, end: Array) -> Carry:
    """Applies `body` while the run is going and short of step `end`.

    The step and the outcome travel as one array, so that one kernel writes both. XLA's CPU runtime
    is twice as fast on a loop of at most eight kernels, which is what a small step then has.
    """

    def pack(carry: Carry) -> tuple[Any, Array]:
        return carry[0][1:], jnp.stack([carry[0].steps, carry[1]])

    def unpack(packed: tuple[Any, Array]) -> Carry:
        return Checkpoint(packed[1][0], *packed[0]), packed[1][1]

    def going(packed: tuple[Any, Array]) -> Array:
        return (packed[1][0] < end) & (packed[1][1] == RUNNING)

    return unpack(lax.while_loop(going, lambda packed: pack(body(unpack(packed))), pack(carry)))


@functools.partial(jax.jit, static_argnames="capacities", donate_argnames="run")
def advance(
    recipe: Recipe,
    run: Checkpoint,
    stop: Array,
    full: FullLoss,
    batches: Batches | None,
    capacities: Capacities,
    tol: Array | None,
) -> tuple[Checkpoint, Array]:
    """Steps until `stop`, convergence or divergence. Returns the run, and its step and outcome."""
    method: Method = recipe.build()
    checks = batches is None and (tol is not None or run.certificate is not None)
    sets, penalty = method.problem(run.params) if checks else (None, None)
    certificate = Certificate(sets, penalty)

    def step(carry: Carry) -> Carry:
        run, _ = carry
        loss: Callable[[PyTree], Array] = full
        if batches is not None:
            rows = lax.dynamic_index_in_dim(
                batches.rows,
                lax.rem(run.steps, jnp.int32(len(batches.rows))),
                keepdims=False,
                allow_negative_indices=False,
            )
            batch = take_batch(full.data, rows, capacities)

            def loss(params: PyTree) -> Array:
                return batches.loss(params, batch)

        value, grads = _value_and_grad(loss, is_lazy(run.state))(run.params)
        if checks and run.certificate is not None:
            weighting = method.weighting(run.state)
            bound = certificate.update(
                run.certificate, run.params, value, sparse.to_dense(grads), **weighting
            )
            run = run._replace(certificate=bound)
        params, state, updates = method.step(
            run.params, run.state, Oracle(value, grads, loss, full)
        )
        mean = run.average and _mean.add(run.average, params, updates, run.steps + 1)
        moved = run._replace(steps=run.steps + 1, params=params, state=state, average=mean)
        outcome = jnp.where(method.failed(state, value), jnp.int32(DIVERGED), RUNNING)
        if not checks or tol is None:
            return moved, outcome
        if run.certificate is None:
            error = _stationarity(run.params, sparse.to_dense(grads), sets, penalty)
        else:
            error = certificate.gap(run.certificate, run.params, value)
        done = (error <= tol) & jnp.isfinite(value)
        return jax.tree.map(
            functools.partial(jnp.where, done), (run, jnp.int32(CONVERGED)), (moved, outcome)
        )

    def block(carry: Carry) -> Carry:
        began = carry[0].steps
        end = began + jnp.minimum(stop - began, _mean.BLOCK - began % _mean.BLOCK)
        run, outcome = _repeat(step, carry, end)
        return run._replace(average=_mean.end_block(run.average, run.steps)), outcome

    in_blocks = run.average is not None and run.average.earlier is not None
    run, outcome = _repeat(block if in_blocks else step, (run, jnp.int32(RUNNING)), stop)
    return run, jnp.stack([run.steps, outcome])


class Measurement(NamedTuple):
    """The objective at the reported point and at the average, and what is known of the error."""

    loss: Array | None
    average_loss: Array | None
    gap: Array | None
    metrics: PyTree
    error: Array | None
    lower_bound: Array | None
    finite: Array


@functools.partial(jax.jit, static_argnames=("as_is", "evaluate", "stationarity"))
def measure(
    recipe: Recipe,
    run: Checkpoint,
    full: FullLoss,
    metrics: Traced | None,
    as_is: bool,
    evaluate: bool,
    stationarity: bool,
) -> tuple[PyTree, PyTree, Measurement]:
    """The point to report (with `as_is`, the iterate), the average, and their measurement."""
    method: Method = recipe.build()
    params = run.params if as_is else method.answer(run.params, run.state, full)
    mean = run.average and _mean.read(run.average, run.params, run.steps)
    finite = jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(params)]).all()
    if not evaluate:
        return params, mean, Measurement(None, None, None, None, None, None, finite)
    sets, penalty = method.problem(params)
    certificate, bound = Certificate(sets, penalty), run.certificate
    values, error = [], None
    for point in (params, mean) if mean is not None else (params,):
        if bound is not None or (stationarity and point is params):
            value, grads = full.value_and_grad(point)
            if bound is not None:
                bound = certificate.tighten(bound, point, value, grads)
            else:
                error = _stationarity(point, grads, sets, penalty)
        else:
            value = full(point)
        values.append(value)
    gap = bound and certificate.gap(bound, params, values[0])
    loss, *rest = (
        v + penalties.value(penalty, x) for v, x in zip(values, (params, mean), strict=False)
    )
    found = Measurement(
        loss=loss,
        average_loss=rest[0] if rest else None,
        gap=gap,
        metrics=metrics and metrics(params),
        error=error if gap is None else gap,
        lower_bound=bound and bound.lower_bound,
        finite=finite & jnp.isfinite(loss),
    )
    return params, mean, found
