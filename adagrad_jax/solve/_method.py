"""What the loop needs of a method, and how an Optax transformation provides it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from adagrad_jax._numerics import is_inexact
from adagrad_jax._trees import (
    Path,
    PyTree,
    by_path,
    covers,
    nodes_of_type,
    overlap,
    structure_of,
)
from adagrad_jax.penalties import Penalty
from adagrad_jax.sets import ConvexSet, Product
from adagrad_jax.sparse import catch_up
from adagrad_jax.sparse.lazy_updates import LazyState
from adagrad_jax.stepping.inquiry import steps_of
from adagrad_jax.stepping.transformation import as_argument


class Oracle(NamedTuple):
    """The loss and gradient of this step, and the loss as a function on this and on all data."""

    value: Array
    grads: PyTree
    batch_loss: Callable[[PyTree], Array]
    full_loss: Callable[[PyTree], Array]


class Method:
    """An iterative method."""

    def init(self, params: PyTree) -> Any:
        """The state at the start."""
        raise NotImplementedError

    def step(self, params: PyTree, state: Any, oracle: Oracle) -> tuple[PyTree, Any, PyTree]:
        """The next point and state, and the Optax updates if there are any."""
        raise NotImplementedError

    def problem(self, params: PyTree) -> tuple[Product | None, PyTree]:
        """The set and the penalty that the method solves for; no set if that is not known."""
        raise NotImplementedError

    def answer(self, params: PyTree, state: Any, full_loss: Callable[[PyTree], Array]) -> PyTree:
        """The point to report."""
        return params

    def failed(self, state: Any, value: Array) -> Array:
        """Whether the step that met `value` and gave `state` ends the run."""
        return ~jnp.isfinite(value)

    def weighting(self, state: Any) -> dict[str, Any]:
        """How a certificate should weigh the next gradient."""
        return {}


def is_lazy(state: Any) -> bool:
    """Whether an optimizer with this state takes sparse gradients."""
    return bool(nodes_of_type(state, LazyState))


def _line_search_args(value: Array, grads: PyTree, loss: Callable[..., Array]) -> dict[str, Any]:
    # A line search refuses any extra argument that `value_fn` does not take.
    def value_fn(params: PyTree, step_reports: Any = None) -> Array:
        return loss(params)

    return {"value": value, "grad": grads, "value_fn": value_fn}


class Given(Method):
    """The user's own optimizer."""

    def __init__(self, optimizer: optax.GradientTransformation) -> None:
        self.optimizer = as_argument(optimizer)

    def init(self, params: PyTree) -> Any:
        """The optimizer's state."""
        return self.optimizer.init(params)

    def step(self, params: PyTree, state: Any, oracle: Oracle) -> tuple[PyTree, Any, PyTree]:
        """One update, with the extra arguments that Optax's line searches take."""
        extra = _line_search_args(oracle.value, oracle.grads, oracle.batch_loss)
        updates, state = self.optimizer.update(oracle.grads, state, params, **extra)
        return optax.apply_updates(params, updates), state, updates

    def problem(self, params: PyTree) -> tuple[Product | None, PyTree]:
        """Asks the steps inside the optimizer, however they are wrapped."""
        reports = steps_of(self.optimizer, self.init(params), params)
        return _combine(reports, params)

    def answer(self, params: PyTree, state: Any, full_loss: Callable[[PyTree], Array]) -> PyTree:
        """The iterate, with any rows that a lazy optimizer left behind brought up to date."""
        return (
            catch_up(self.optimizer, state, params)[0] if isinstance(state, LazyState) else params
        )


def _combine(reports: list[Any], params: PyTree) -> tuple[Product | None, PyTree]:
    """The sets and penalties of all steps; several steps share the tree under `optax.partition`."""
    leaves = by_path(params)
    floats = [path for path, leaf in leaves.items() if is_inexact(leaf)]
    sets: dict[Path, ConvexSet] = {}
    terms: dict[Path, Penalty] = {}
    known = True
    for report in reports:
        paths, regulariser = by_path(report.params), report.step.regulariser
        for (path, _), term in regulariser._penalties.items():
            terms.update({leaf: term for leaf in paths if covers(path, leaf)})
        for (path, _), the_set in regulariser._sets.items():
            # A set that sees only part of its subtree, or meets another, is not a `Product` entry.
            whole = all(leaf in paths for leaf in floats if covers(path, leaf))
            alone = all(other is the_set for at, other in sets.items() if overlap(at, path))
            known, sets[path] = known and whole and alone, the_set
    penalty = structure_of(params).unflatten(map(terms.get, leaves))
    return Product.from_paths(sets) if known else None, penalty
