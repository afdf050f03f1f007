"""The methods that `minimize` uses when it is given no optimizer.

Both work in stages that double in length. A stage starts from the best point so far, with a step
size set by how far that point moved in the stage before. Since the best point is judged by the
exact loss and is what they report, neither can diverge.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from adagrad_jax._numerics import scalar_dtype
from adagrad_jax._trees import PyTree
from adagrad_jax.averaging import average, averaged
from adagrad_jax.optimizers.accelerated import accelerated_adagrad
from adagrad_jax.optimizers.adagrad import adagrad
from adagrad_jax.sets import Product
from adagrad_jax.solve import _smooth
from adagrad_jax.solve._method import Method, Oracle
from adagrad_jax.solve._smooth import inner, max_abs

_FIRST_STAGE = 32
_PATIENCE = 32  # the smooth steps that may pass with no progress, early in a run
_PROBE = 1e-4  # the first step, relative to the size of the start


class Best(NamedTuple):
    """The best point, the lowest loss seen, and the best point when this stage began."""

    point: PyTree
    value: Array
    anchor: PyTree

    def consider(self, point: PyTree, value: Array, tie: Any = False) -> "Best":
        """Takes `point` if its loss is lower, or if `tie` holds."""
        value = value.astype(self.value.dtype)
        chosen = optax.tree.where((value < self.value) | tie, point, self.point)
        return Best(chosen, jnp.fmin(self.value, value), self.anchor)

    def travelled(self, weights: PyTree) -> Array:
        """The weighted root mean square of this stage's movement."""
        moved = optax.tree.sub(self.point, self.anchor)
        return jnp.sqrt(inner(optax.tree.mul(weights, moved), moved) / optax.tree.sum(weights))


def _ends_stage(count: Array) -> Array:
    return (count >= _FIRST_STAGE) & (count & (count - 1) == 0)


class _Automatic(Method):
    def __init__(self, constraint: PyTree) -> None:
        self.sets = Product(constraint)

    def problem(self, params: PyTree) -> tuple[Product, None]:
        """The set that was given."""
        return self.sets, None

    def _start(self, params: PyTree) -> tuple[Array, Best, Array]:
        for leaf in jax.tree.leaves(params):
            if leaf.dtype not in (jnp.float32, jnp.float64):
                raise TypeError(
                    f"`x0` has a {leaf.dtype} leaf. With no optimizer, every leaf must be float32 "
                    "or float64; convert it, or pass an optimizer."
                )
        best = Best(params, jnp.array(jnp.inf, scalar_dtype(params)), params)
        return jnp.zeros((), jnp.int32), best, _PROBE * (1 + max_abs(params))


class ExactState(NamedTuple):
    """The state of `Exact`."""

    count: Array  # type: ignore[assignment]
    best: Best
    radius: Array
    """Accelerated AdaGrad's step size."""
    ceiling: Array
    """The loss at the start. A smooth step that ends above it is taken back."""
    residual: Array
    """The length of the projected gradient at the best point, which breaks ties in the loss."""
    is_rough: Array
    age: Array
    """The steps since the stage began or the method changed."""
    idle: Array
    """The smooth steps since the stage began or the best point last changed."""
    smooth: _smooth.SmoothState
    rough: optax.OptState


class Exact(_Automatic):
    """For exact gradients: the smooth method while it makes progress, else accelerated AdaGrad.

    After a stage of AdaGrad the smooth method is tried again, as the loss may have only looked
    rough from afar.
    """

    _REACH = 16  # AdaGrad's step size over the distance travelled

    def _rough(self, radius: Any) -> optax.GradientTransformation:
        return accelerated_adagrad(radius, eps=0.0, constraint=self.sets)

    def init(self, params: PyTree) -> ExactState:
        """The state at the start."""
        count, best, probe = self._start(params)
        smooth = _smooth.start(params, optax.tree.zeros_like(params), probe)
        rough = self._rough(1.0).init(params)
        unknown, is_rough = best.value, jnp.array(False)
        return ExactState(
            count, best, probe, unknown, unknown, is_rough, count, count, smooth, rough
        )

    def step(self, params: PyTree, state: ExactState, oracle: Oracle) -> tuple[PyTree, Any, None]:
        """One gradient's worth of work."""
        valid = jnp.isfinite(oracle.value) & jnp.isfinite(
            inner(oracle.grads, optax.tree.zeros_like(params))
        )
        value = jnp.where(valid, oracle.value, jnp.inf).astype(state.ceiling.dtype)
        ceiling = jnp.where(state.count == 0, value, state.ceiling)
        state = state._replace(count=state.count + 1, age=state.age + 1, ceiling=ceiling)
        overshot = ~valid | (~state.is_rough & (value > ceiling + _rounding(ceiling)))
        case = jnp.where(overshot, 2, state.is_rough.astype(jnp.int32))
        branches = (self._smooth_step, self._rough_step, self._take_back)
        params, state = lax.switch(case, branches, params, oracle.grads, value, state)
        params, state = lax.cond(
            _ends_stage(state.count), self._next_stage, lambda *a: a, params, state
        )
        return params, state, None

    def _smooth_step(self, x: PyTree, grads: PyTree, value: Array, state: ExactState) -> Any:
        query, smooth = _smooth.step(x, grads, state.smooth, self.sets)
        # Near the optimum the loss stops changing long before the gradient does.
        residual = smooth.curvature * max_abs(
            optax.tree.mul(_smooth.metric_of(smooth.squares), optax.tree.sub(x, smooth.y))
        )
        slack = _rounding(value)
        tie = (value <= state.best.value + slack) & (residual < state.residual)
        taken = tie | (value < state.best.value - slack)
        best = state.best.consider(x, jnp.where(taken, value, jnp.inf), taken)
        residual = jnp.where(taken, residual, state.residual)
        idle = jnp.where(taken, 0, state.idle + 1)
        state = state._replace(best=best, residual=residual, idle=idle, smooth=smooth)
        stuck = _smooth.is_stuck(query, smooth) | (idle > _PATIENCE + state.count // 16)
        return lax.cond(stuck, self._turn_rough, lambda *a: a, query, state)

    def _turn_rough(self, x: PyTree, state: ExactState) -> Any:
        rough = self._rough(1.0).init(x)
        return state.best.point, state._replace(
            is_rough=jnp.array(True), age=0 * state.age, rough=rough
        )

    def _rough_step(self, x: PyTree, grads: PyTree, value: Array, state: ExactState) -> Any:
        taken = value < state.best.value - _rounding(value)
        best = state.best.consider(x, jnp.where(taken, value, jnp.inf))
        state = state._replace(best=best, residual=jnp.where(taken, jnp.inf, state.residual))
        radius = jnp.maximum(state.radius, self._reach(state))
        updates, rough = self._rough(radius).update(grads, state.rough, x)
        return optax.apply_updates(x, updates), state._replace(radius=radius, rough=rough)

    def _take_back(self, x: PyTree, grads: PyTree, value: Array, state: ExactState) -> Any:
        """Returns to the best point, to try a shorter step."""
        best, length = state.best, max_abs(optax.tree.sub(x, state.best.point))
        # The length is NaN or infinite if the step itself overflowed.
        probe = jnp.fmin(length, state.radius / _PROBE) / 8
        probe = jnp.maximum(probe, jnp.finfo(probe.dtype).tiny)
        radius, anchor = optax.tree.where(
            state.is_rough,
            (jnp.minimum(state.radius, probe), best.point),
            (state.radius, best.anchor),
        )
        return best.point, state._replace(
            best=best._replace(anchor=anchor),
            radius=radius,
            age=0 * state.age,
            smooth=_smooth.start(best.point, state.smooth.squares, probe),
            rough=self._rough(1.0).init(x),
        )

    def _reach(self, state: ExactState) -> Array:
        return self._REACH * state.best.travelled(_smooth.metric_of(state.smooth.squares))

    def _next_stage(self, x: PyTree, state: ExactState) -> Any:
        best, radius = state.best, jnp.maximum(self._reach(state), state.radius / 2)
        again = _smooth.start(best.point, state.smooth.squares, radius / self._REACH)
        x, smooth = optax.tree.where(state.is_rough, (best.point, again), (x, state.smooth))
        return x, state._replace(
            best=best._replace(anchor=best.point),
            radius=radius,
            is_rough=jnp.array(False),
            age=0 * state.age,
            idle=0 * state.idle,
            smooth=smooth,
        )

    def answer(self, params: PyTree, state: ExactState, full_loss: Any) -> PyTree:
        """The best point."""
        return state.best.point

    def failed(self, state: ExactState, value: Array) -> Array:
        """Only a start where the loss or gradient is not finite ends the run."""
        return ~jnp.isfinite(state.ceiling)

    def weighting(self, state: ExactState) -> dict[str, Any]:
        """The weights under which accelerated AdaGrad's gradients cancel."""
        return {"weight": state.age + 1.0, "restart": state.age == 0}


def _rounding(value: Array) -> Array:
    return 4 * jnp.finfo(value.dtype).eps * jnp.abs(value)


class SampledState(NamedTuple):
    """The state of `Sampled`."""

    count: Array  # type: ignore[assignment]
    best: Best
    radius: Array
    """AdaGrad's step size."""
    inner: optax.OptState


class Sampled(_Automatic):
    """For minibatches: averaged AdaGrad, with one pass over the data to judge each stage."""

    _REACH = 4

    def _optimizer(self, radius: Any) -> optax.GradientTransformation:
        return averaged(adagrad(radius, eps=0.0, constraint=self.sets), lambda count: count + 1.0)

    def init(self, params: PyTree) -> SampledState:
        """The state at the start."""
        count, best, probe = self._start(params)
        return SampledState(count, best, probe, self._optimizer(1.0).init(params))

    def step(self, params: PyTree, state: SampledState, oracle: Oracle) -> tuple[PyTree, Any, None]:
        """One minibatch step, and at the end of a stage a restart."""

        def next_stage(x: PyTree, state: SampledState) -> Any:
            best = self._judge(x, state, oracle.full_loss)
            radius = jnp.maximum(
                self._REACH * best.travelled(optax.tree.ones_like(x)), state.radius / 4
            )
            inner_state = self._optimizer(1.0).init(x)
            return best.point, SampledState(
                state.count, best._replace(anchor=best.point), radius, inner_state
            )

        # JAX gives NaN for the subgradient of a norm at zero, where zero is one.
        grads = jax.tree.map(lambda g: jnp.where(jnp.isnan(g), 0, g), oracle.grads)
        updates, inner_state = self._optimizer(state.radius).update(grads, state.inner, params)
        params = optax.apply_updates(params, updates)
        state = state._replace(count=state.count + 1, inner=inner_state)
        params, state = lax.cond(_ends_stage(state.count), next_stage, lambda *a: a, params, state)
        return params, state, None

    def _judge(self, x: PyTree, state: SampledState, full_loss: Callable[[PyTree], Array]) -> Best:
        best = state.best
        start = lax.cond(
            jnp.isinf(best.value),
            lambda: full_loss(best.point).astype(best.value.dtype),
            lambda: best.value,
        )
        mean = self.sets.project(average(state.inner, x))  # feasible already, but for rounding
        best, value = best.consider(best.point, start), full_loss(mean)
        # Far from the optimum, a short stage may change the loss by less than its rounding.
        return best.consider(mean, value, tie=value <= best.value + _rounding(best.value))

    def answer(self, params: PyTree, state: SampledState, full_loss: Any) -> PyTree:
        """The better of the best point and this stage's average."""
        return self._judge(params, state, full_loss).point

    def failed(self, state: SampledState, value: Array) -> Array:
        """A stage that blows up is discarded, so only a first stage with no finite loss fails."""
        return (state.count >= _FIRST_STAGE) & jnp.isinf(state.best.value)
