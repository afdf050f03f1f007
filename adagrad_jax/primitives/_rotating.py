"""The rule of `in_eigenbasis`: refresh the basis if that is due, rotate, adapt, and rotate back."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import KeyPath
from jax.typing import ArrayLike

from adagrad_jax._numerics import is_inexact, widen
from adagrad_jax._reuse import is_data
from adagrad_jax._sharding import placed_like, replicated
from adagrad_jax._trees import PyTree, flatten, pytree_dataclass
from adagrad_jax.geometry import Basis, Metric
from adagrad_jax.primitives import _factors, _statistics
from adagrad_jax.primitives._blocks import Layout, Stacks, Tiling, cut, join
from adagrad_jax.primitives._factors import Factors, Rotation
from adagrad_jax.primitives._spreading import Devices
from adagrad_jax.stepping import Context, Proposal
from adagrad_jax.stepping.leafwise import ScalarOrSchedule, current
from adagrad_jax.stepping.transformation import Transformation

Leaves = dict[int, Array]


class EigenbasisState(NamedTuple):
    """The factors and bases of each stack of blocks, and the moments kept in those bases."""

    factors: dict[str, Factors]
    direction: optax.OptState
    metric: optax.OptState


@pytree_dataclass("block_size", "reads_factors", "reads_params")
@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `in_eigenbasis`. `reads_params` is set for transformations from outside."""

    direction: Transformation
    metric: Transformation
    factor_rate: ScalarOrSchedule
    refresh_every: ArrayLike
    block_size: int
    reads_factors: bool
    reads_params: bool


@pytree_dataclass("tiles")
@dataclasses.dataclass(frozen=True)
class _LeafBasis(Basis):
    rotations: list[Rotation]
    tiles: Tiling

    @classmethod
    def of(cls, index: int, layout: Layout, factors: dict[str, Factors]) -> "_LeafBasis":
        def rotation(name: str, start: int, stop: int) -> Rotation:
            return jax.tree.map(lambda u: replicated(u)[start:stop], _factors.bases(factors[name]))

        return cls([rotation(*slot) for slot in layout.slots[index]], layout.tilings[index])

    def _apply(self, rotate: Callable[[Rotation, Array], Array], x: Array) -> Array:
        parts = map(rotate, self.rotations, cut(replicated(x), self.tiles))
        return placed_like(join(list(parts), self.tiles), x)

    def into(self, x: Array) -> Array:
        return self._apply(_factors.into, x)

    def back(self, x: Array) -> Array:
        return self._apply(_factors.back, x)


def _trained(leaves: list[Any]) -> Leaves:
    return {i: widen(x) for i, x in enumerate(leaves) if is_inexact(x) and jnp.size(x)}


def init(settings: Settings, params: PyTree) -> EigenbasisState | Array:
    """The state at the start, spread over the mesh if there is one."""
    leaves = _trained(jax.tree.leaves(params))
    if not leaves:
        # One leaf in place of the whole state tells `optax.tree.map_params`, which passes an empty
        # stand-in, that no part of it is shaped like the parameters.
        return jnp.zeros(())
    if is_data(settings):
        return jax.jit(_placed_start)(settings, leaves)
    return jax.jit(functools.partial(_placed_start, settings))(leaves)


def _placed_start(settings: Settings, leaves: Leaves) -> EigenbasisState:
    devices = Devices.of(leaves)

    def placements() -> PyTree:
        anywhere = devices.automatically(_start, lambda: devices.placement(()), settings, leaves)
        return jax.tree.map(lambda x: devices.placement(x.shape), anywhere)

    return devices.automatically(_start, placements, settings, leaves)


def _start(settings: Settings, leaves: Leaves) -> EigenbasisState:
    devices = Devices.of(leaves)
    stacks = devices.spread(Layout(leaves, settings.block_size).stack(leaves))
    direction, metric = settings.direction.init(stacks), settings.metric.init(stacks)
    _statistics.check_movable("direction", direction, stacks)
    _statistics.check_movable("metric", metric, stacks)
    factors = {name: _factors.new_factors(stack) for name, stack in stacks.items()}
    return devices.spread(EigenbasisState(factors, direction, metric))


def propose(
    settings: Settings, grads: PyTree, state: EigenbasisState, now: Context
) -> tuple[Proposal, EigenbasisState]:
    """The move, with its metric if there is a set to project on, and the next state."""
    given, structure = flatten(grads)
    point = _trained(given if now.params is None else structure.flatten_up_to(now.params))
    layout = Layout(point, settings.block_size)
    factors = state.factors if isinstance(state, EigenbasisState) else {}
    if layout.sizes != {name: len(own.left.factor) for name, own in factors.items()}:
        raise ValueError(
            "The gradients do not have the shapes and dtypes that `init` was given. If some are "
            "None or of another dtype, pass the parameters: `update(grads, state, params)`."
        )
    if not factors:
        return Proposal(grads), state
    leaves = {i: jnp.zeros_like(x) if given[i] is None else given[i] for i, x in point.items()}
    frozen = layout.blocks_of([i for i in point if given[i] is None])
    devices, projected = Devices.of((state, leaves)), bool(now.regulariser)

    moves, weights, state = devices.automatically(
        functools.partial(_advance, layout, frozen, projected),
        lambda: devices.like((leaves, leaves if projected else None, state)),
        settings,
        leaves,
        point if settings.reads_params and now.params is not None else None,
        state,
        now.count,
        now.learning_rate,
        now.extra_args,
    )

    def tree(found: dict[int, Any], for_empty_leaves: list[Any]) -> PyTree:
        pairs = enumerate(zip(given, for_empty_leaves, strict=True))
        return structure.unflatten(None if g is None else found.get(i, x) for i, (g, x) in pairs)

    if not projected:
        return Proposal(tree(moves, given)), state
    bases = {i: _LeafBasis.of(i, layout, state.factors) for i in leaves}
    metric = Metric(tree(weights, given), tree(bases, [None] * len(given)))
    return Proposal(tree(moves, given), metric), state


def _advance(
    layout: Layout,
    frozen: dict[str, np.ndarray],
    with_weights: bool,
    settings: Settings,
    grads: Leaves,
    params: Leaves | None,
    old: EigenbasisState,
    count: Array,
    learning_rate: float | Array,
    extra_args: dict[str, Any],
) -> tuple[Leaves, Leaves | None, EigenbasisState]:
    devices = Devices.of((old, grads))
    stacks = devices.spread(layout.stack(grads))

    # The basis never depends on the gradient that it is about to rotate. If it did, the first one
    # would be diagonal there, and the metric would scale the other entries' rounding errors to 1.
    every = jnp.asarray(settings.refresh_every, count.dtype)
    due = (count > 0) & ((count < every) | (count % every == 0))
    turned = functools.partial(_refreshed, settings, stacks, devices, extra_args)
    state = jax.lax.cond(due, turned, lambda state: state, old)

    bases = {name: _factors.bases(own) for name, own in state.factors.items()}
    rotated = _each(_factors.gradient_in_basis, state.factors, stacks)
    accumulate = functools.partial(_factors.accumulate, rate=current(settings.factor_rate, count))
    factors = _each(accumulate, state.factors, rotated)
    point = params and _each(_factors.into, bases, layout.stack(params))
    measured = _each(_factors.second_moments, factors) if settings.reads_factors else rotated
    m, direction = settings.direction.update(rotated, state.direction, point, **extra_args)
    weights, metric = settings.metric.update(measured, state.metric, point, **extra_args)

    moves = _each(_factors.back, bases, Metric(weights).scale(m, -learning_rate))
    state = _keeping(frozen, old, EigenbasisState(factors, direction, metric))
    whole = _each(lambda b, h: jnp.broadcast_to(b, h.shape), weights, rotated)
    return (
        layout.unstack(moves),
        layout.unstack(whole) if with_weights else None,
        devices.spread(state),
    )


def _each(function: Callable[..., Any], *by_stack: dict[str, Any]) -> dict[str, Any]:
    return {name: function(*(own[name] for own in by_stack)) for name in by_stack[0]}


def _refreshed(
    settings: Settings,
    stacks: Stacks,
    devices: Devices,
    extra_args: dict[str, Any],
    state: EigenbasisState,
) -> EigenbasisState:
    orthonormalise = devices.in_shares(_factors.orthonormalise)
    results = _each(lambda own: _factors.refresh(own, orthonormalise), state.factors)
    factors, turns = ({name: pair[i] for name, pair in results.items()} for i in range(2))

    def carried(tx: Transformation, own: optax.OptState, signed_input: bool) -> optax.OptState:
        def run(probes: list[Stacks]) -> optax.OptState:
            trial = tx.init(probes[0])
            for probe in probes:
                given = probe if signed_input else jax.tree.map(jnp.abs, probe)
                _, trial = tx.update(given, trial, probes[0], **extra_args)
            return trial

        return _statistics.carried(own, _statistics.signs(run, stacks), turns, stacks)

    direction = carried(settings.direction, state.direction, True)
    metric = carried(settings.metric, state.metric, not settings.reads_factors)
    return devices.spread(EigenbasisState(factors, direction, metric))


def _keeping(
    frozen: dict[str, np.ndarray], old: EigenbasisState, new: EigenbasisState
) -> EigenbasisState:
    """`new`, but with the old state for the blocks of leaves that have no gradient."""

    def choose(path: KeyPath, before: Array, after: Array) -> Array:
        name = _statistics.stack_of(path, frozen)
        if name is None or jnp.shape(after)[:1] != frozen[name].shape:
            return after
        return jnp.where(frozen[name].reshape(-1, *[1] * (after.ndim - 1)), before, after)

    return jax.tree.map_with_path(choose, old, new)
