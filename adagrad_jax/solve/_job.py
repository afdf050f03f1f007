"""The arguments of a call, checked and traced into a method and a problem."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adagrad_jax._checks import check_count, check_nonnegative
from adagrad_jax._numerics import is_inexact
from adagrad_jax._reuse import Compiled, Traced, trace
from adagrad_jax._trees import PyTree, flatten
from adagrad_jax.geometry import Regulariser
from adagrad_jax.solve import _data, _model
from adagrad_jax.solve._data import Capacities, Sampler, Sampling
from adagrad_jax.solve._exact import Exact, ExactState
from adagrad_jax.solve._lagrangian import Constraints
from adagrad_jax.solve._method import Method, Oracle
from adagrad_jax.solve._objective import Batches, Objective, value_and_grad
from adagrad_jax.solve._problem import Problem
from adagrad_jax.solve._regulariser import as_argument, may_give_gap
from adagrad_jax.solve._sampled import Sampled, SampledState
from adagrad_jax.solve._user_optimizer import Build, UserOptimizer
from adagrad_jax.solve.result import Checkpoint, Multipliers, Result
from adagrad_jax.sparse.lazy_updates import is_lazy


@dataclasses.dataclass
class Options:
    """A loss, its data, and how to run on them. The fields are arguments of `minimize`."""

    loss: Callable[..., Any]
    steps: int
    data: PyTree = None
    batch_size: int | None = None
    sampling: Sampling = "replacement"
    tol: Any = None
    history: Iterable[int] | None = None
    metrics: Callable[[PyTree], PyTree] | None = None
    average: bool = True
    progress: bool = True

    def __post_init__(self) -> None:
        check_count("steps", self.steps, least=0)
        if self.tol is not None:
            check_nonnegative("tol", self.tol)
            self.tol = self.tol if isinstance(self.tol, jax.core.Tracer) else float(self.tol)
        if self.batch_size is not None and self.data is None:
            raise ValueError("`batch_size` needs `data` to draw batches from.")
        if self.history is not None:
            if not isinstance(self.history, Iterable) or isinstance(self.history, str):
                raise TypeError(
                    f"`history` is {self.history!r}; list steps, as in `aj.log_steps(steps)`."
                )
            given = self.history.tolist() if hasattr(self.history, "tolist") else self.history
            self.history = sorted(set(given))
            for step in self.history:
                check_count("history", step, least=0)
        self.data = _data.to_device(self.data)


@dataclasses.dataclass(frozen=True)
class Untuned:
    """The arguments of `minimize` that state a problem for the library's own method."""

    constraint: PyTree
    penalty: PyTree
    inequalities: Callable[[PyTree], PyTree] | None
    equalities: Callable[[PyTree], PyTree] | None


@Compiled
def _lazy_gradient(loss: Traced, params: PyTree, model_state: PyTree, batch: PyTree) -> PyTree:
    return value_and_grad(loss, params, model_state, batch, lazy=True)[1]


def _as_parameter(leaf: Any) -> Array:
    x = _data.as_array(leaf, "x0")
    return jnp.asarray(x, x.dtype) if getattr(x, "weak_type", False) else x


class Job:
    """A call's method and problem. Every callable of the user's is traced here, afresh.

    Attributes:
        earlier: The run to resume, if any.
        model: The parameters to start from, and the rest of an `nnx` model.
        certify: Whether the sets and penalties may allow a gap.
    """

    def __init__(
        self, options: Options, x0: Any, solver: Untuned | Build, rate: Any = None
    ) -> None:
        self.options, self._solver = options, solver
        self.earlier_history = x0.history if isinstance(x0, Result) else None
        self.earlier = x0.checkpoint if isinstance(x0, Result) else x0
        if isinstance(self.earlier, Checkpoint):
            self.model = self.earlier.params, self.earlier.model_state
        else:
            self.earlier, self.model = None, _model.split(x0)
        self.model = jax.tree.map(_as_parameter, self.model)
        params = self.model[0]
        if not any(map(is_inexact, jax.tree.leaves(params))):
            raise TypeError("`x0` has no floating-point leaf to optimise; write 0.0 for 0.")
        self.sampler = None
        if options.batch_size is not None:
            self.sampler = Sampler(options.data, options.batch_size, options.sampling)

        self.method: Method
        if isinstance(solver, Untuned):
            self.method = Exact() if self.sampler is None else Sampled()
            regulariser = given = self._regulariser(solver)
        else:
            self.method = UserOptimizer.of(solver, rate, params, self.earlier is not None)
            regulariser, given = self.method.setup.shapes[1], Regulariser()
        # A loss whose own state moves on is not one function, so its tangents bound nothing.
        stateless = not jax.tree.leaves(self.model[1])
        self.certify = stateless and may_give_gap(regulariser, params)
        self._batches: dict[Capacities, PyTree] = {}
        self._losses: dict[tuple[Capacities | None, bool], Traced] = {}
        self._steppers: dict[Capacities | None, tuple[Method, Traced]] = {}
        self.problem = Problem(self._objective(), given, self._constraints())
        self.metrics = options.metrics and self._trace_on_model(options.metrics)
        if self.earlier is not None:
            self._check_resumable(self.earlier.state)
            reported = _model.split(x0.params)[0] if isinstance(x0, Result) else None
            point = self.method.warm_point(self.earlier, reported)
            self.model = jax.tree.map(_as_parameter, point), self.model[1]

    def leaves(self) -> list[Any]:
        """Every number that the run depends on."""
        method = self.stepper(None if self.sampler is None else self.sampler.capacities())
        parts = method, self.problem, self.model, self.earlier, self.metrics, self.options.tol
        return jax.tree.leaves(parts)

    def _regulariser(self, solver: Untuned) -> Any:
        params = self.model[0]
        for leaf in jax.tree.leaves(params):
            if leaf.dtype not in (jnp.float32, jnp.float64):
                raise TypeError(
                    f"`x0` has a {leaf.dtype} leaf. With no optimizer, every leaf must be float32 "
                    "or float64; convert it, or pass an optimizer."
                )
        regulariser = Regulariser(solver.constraint, solver.penalty)
        regulariser.check(params)
        return as_argument(regulariser, params)

    def _check_resumable(self, state: Any) -> None:
        if isinstance(self.method, UserOptimizer):
            fits = same_layout(self.method.setup.shapes[0], state)
        else:
            fits = isinstance(state, SampledState if self.sampler else ExactState)
        if not fits:
            raise ValueError(
                "The run to resume used another kind of optimizer. To start afresh from where it "
                "ended, pass `result.params` as `x0`."
            )

    def _trace_on_model(self, function: Callable[[PyTree], PyTree], order: int = 0) -> Traced:
        return trace(lambda *model: function(_model.merge(*model)), *self.model, order=order)

    def _batch(self, capacities: Capacities | None) -> PyTree:
        if capacities is None:
            return self.options.data
        if capacities not in self._batches:
            rows = jax.ShapeDtypeStruct((self.options.batch_size,), jnp.int32)
            shapes = _data.take_batch.eval_shape(self.options.data, rows, capacities)
            self._batches[capacities] = shapes
        return self._batches[capacities]

    def _trace_loss(self, capacities: Capacities | None, precise: bool) -> Traced:
        """The loss of a batch, or with no `capacities`, of all the data."""

        def loss(params: PyTree, model_state: PyTree, batch: PyTree) -> tuple[Array, PyTree]:
            model = _model.merge(params, model_state)
            value = self.options.loss(*([model] if batch is None else [model, batch]))
            one = jax.tree_util.all_leaves([value]) and np.ndim(value) == 0
            if not (one and is_inexact(value)) or jnp.iscomplexobj(value):
                raise TypeError("`loss` must return one real number; take the mean over the batch.")
            return value, model_state and (model_state[0], _model.split(model)[1][1])

        if (capacities, precise) not in self._losses:
            with _precision(precise):
                traced = trace(loss, *self.model, self._batch(capacities), order=1)
            self._losses[capacities, precise] = traced
        return self._losses[capacities, precise]

    def _objective(self) -> Objective:
        options, precise = self.options, self.certify or isinstance(self.method, Exact)
        if self.sampler is None:
            return Objective(options.data, self._trace_loss(None, precise), [])
        measured = options.history != [] or options.tol is not None
        passes = self.sampler.whole_pass() if measured or precise or self.method.untuned else ()
        batches = [
            Batches(
                self._trace_loss(room, precise), jax.device_put(rows), jax.device_put(weights), room
            )
            for room, rows, weights in passes
        ]
        return Objective(options.data, None, batches)

    def _constraints(self) -> Constraints | None:
        solver = self._solver
        if (
            not isinstance(solver, Untuned)
            or (solver.inequalities, solver.equalities) == (None,) * 2
        ):
            return None

        def values(model: PyTree) -> Multipliers:
            found = {}
            for name in Multipliers._fields:
                function = getattr(solver, name)
                if function is not None and not callable(function):
                    raise TypeError(f"`{name}` must be one function, which may return a list.")
                found[name] = function and jax.tree.map(jnp.asarray, function(model))
                if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(found)):
                    raise TypeError(
                        f"`{name}` must return real numbers, not comparisons: for `a <= b` or "
                        "`a == b`, return `a - b`."
                    )
            return Multipliers(**found)

        with _precision(True):
            constraints = Constraints(self._trace_on_model(values, order=1))
        return constraints if len(constraints.is_equality) else None

    def stepper(self, capacities: Capacities | None) -> tuple[Method, Traced]:
        """The method and the loss for the steps on batches of one size class."""
        if capacities not in self._steppers:
            self._steppers[capacities] = self._trace_step(capacities)
        return self._steppers[capacities]

    def _trace_step(self, capacities: Capacities | None) -> tuple[Method, Traced]:
        loss = self.problem.objective.whole or self._trace_loss(capacities, False)
        if not isinstance(self.method, UserOptimizer) or isinstance(self._solver, Untuned):
            return self.method, loss
        batch, grads = self._batch(capacities), self.model[0]
        if is_lazy(self.method.setup.shapes[0]):
            grads = _lazy_gradient.shapes(loss, *self.model, batch)
        oracle = Oracle(loss.shapes[0], grads, loss, batch)
        update = self.method.traced_update(self._solver, self.model, oracle)
        return dataclasses.replace(self.method, update=update), loss


def _precision(highest: bool) -> Any:
    """Bounds and curvature need matrix products at full precision, on accelerators too."""
    return jax.default_matmul_precision("highest") if highest else contextlib.nullcontext()


def same_layout(first: PyTree, second: PyTree) -> bool:
    """Whether two trees have the same structure and shapes."""
    (a, structure), (b, other) = flatten(first, None), flatten(second, None)
    return structure == other and all(x.shape == np.shape(y) for x, y in zip(a, b, strict=True))
