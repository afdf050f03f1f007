"""Turns a rule for one array into a compiled rule for a tree.

The compiled kernels live at module level and take hyperparameters as arguments. Leaves of one
shape are therefore traced once, and an optimizer that is rebuilt compiles nothing new.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from adagrad_jax._numerics import (
    as_scalar,
    cap_or_nan,
    filled_like,
    is_inexact,
    widen,
    working_dtype,
)
from adagrad_jax._trees import PyTree, by_path, describe, is_none, nodes_at_leaves, structure_of

ScalarOrSchedule = ArrayLike | Callable[[Array], ArrayLike]


def gradient_leaves(updates: PyTree, like: PyTree) -> list[Any]:
    """The gradient of each leaf of `like`, None where there is none."""
    grads = structure_of(like).flatten_up_to(updates)
    for i, grad in enumerate(grads):
        if grad is not None and not (hasattr(grad, "__array__") or isinstance(grad, int | float)):
            raise TypeError(
                f"The gradient of {describe(list(by_path(like))[i])} is a {type(grad).__name__}, "
                "not an array. For row-sparse gradients, wrap the optimizer in `aj.sparse.lazy`."
            )
    return [None if getattr(g, "dtype", None) == jax.dtypes.float0 else g for g in grads]


def check_shapes(grads: list[Any], like: PyTree) -> None:
    """Raises if a gradient does not have the shape of its leaf in `like`."""
    for i, (g, leaf) in enumerate(zip(grads, jax.tree.leaves(like, is_none), strict=True)):
        if g is not None and leaf is not None and jnp.shape(g) != jnp.shape(leaf):
            raise ValueError(
                f"{describe(list(by_path(like))[i])} has shape {jnp.shape(leaf)}, "
                f"but its gradient has shape {jnp.shape(g)}."
            )


@functools.partial(jax.jit, static_argnames="shape_of")
def _filled(params: PyTree, value: Any, shape_of: Callable[[Array], Array]) -> PyTree:
    return jax.tree.map(
        lambda p: _filled_leaf(p, value, shape_of) if is_inexact(p) else None, params
    )


@functools.partial(jax.jit, static_argnames="shape_of")
def _filled_leaf(param: Array, value: Any, shape_of: Callable[[Array], Array]) -> Array:
    return filled_like(shape_of(widen(param)), value)


def full_state(params: PyTree, value: Any = 0.0, shape_of: Callable[..., Array] = widen) -> PyTree:
    """State filled with `value`, shaped and sharded like `shape_of(leaf)`; None for integers."""
    return _filled(params, value, shape_of)


@jax.jit
def copy_state(params: PyTree) -> PyTree:
    """The parameters as state: widened, in buffers of their own, and None for integers."""
    return jax.tree.map(lambda p: jnp.copy(widen(p)) if is_inexact(p) else None, params)


def stateful(
    kernel: Callable[..., tuple[Any, ...]],
    outputs: int = 1,
    inputs: int = 0,
    per_entry: bool = True,
) -> Callable[..., tuple[PyTree, ...]]:
    """Lifts `kernel(g, *state, *scalars) -> (*outputs, *state)` to trees.

    The result takes `(updates, state, *scalars)`, where `state` is a tuple of trees
    whose last `inputs` are read but not returned. A leaf with no gradient keeps its state and
    outputs None.
    """

    @jax.jit
    def on_leaf(g: Array, state: list[Array], *rest: Any) -> tuple[Any, ...]:
        return kernel(_like(g, state[0]), *state, *rest)

    def on_trees(updates: PyTree, state: tuple[PyTree, ...], *scalars: Any) -> tuple[PyTree, ...]:
        like, kept = state[0], len(state) - inputs
        grads = gradient_leaves(updates, like)
        if per_entry:
            check_shapes(grads, like)
        cast = in_each_precision(*scalars)
        results = [
            (*[None] * outputs, *own[:kept])
            if g is None or own[0] is None
            else on_leaf(g, own, *cast(own[0]))
            for g, *own in zip(grads, *nodes_at_leaves(like, *state), strict=True)
        ]
        structure = structure_of(like)
        return tuple(structure.unflatten(r[i] for r in results) for i in range(outputs + kept))

    return on_trees


def in_each_precision(*scalars: Any) -> Callable[[Array], tuple[Array | None, ...]]:
    """A function from a leaf to the scalars in its real dtype, which casts once for all leaves."""

    @functools.cache
    def cast(dtype: jnp.dtype) -> tuple[Array | None, ...]:
        real = jnp.finfo(dtype).dtype
        return tuple(s if s is None else as_scalar(s, real) for s in scalars)

    return lambda leaf: cast(working_dtype(leaf))


def _like(grad: Array, state: Array) -> Array:
    """`grad` at the precision of `state`, which may be real where `grad` is complex."""
    complex_dtype = jnp.complex64 if jnp.finfo(state.dtype).bits == 32 else jnp.complex128
    return grad.astype(complex_dtype if jnp.iscomplexobj(grad) else state.dtype)


def stateless(kernel: Callable[..., Array]) -> Callable[..., PyTree]:
    """Lifts `kernel(x, *scalars)` to trees."""
    on_leaf = jax.jit(lambda x, *scalars: kernel(widen(x), *scalars))

    def on_tree(updates: PyTree, *scalars: Any) -> PyTree:
        cast = in_each_precision(*scalars)
        return jax.tree.map(lambda x: on_leaf(x, *cast(x)) if is_inexact(x) else None, updates)

    return on_tree


squarable = stateless(cap_or_nan)
"""Gradients limited as the primitives limit their squares, with NaN for infinity."""


def varies(hyperparameter: Any) -> bool:
    """Whether it can change between steps. `optax.inject_hyperparams` passes JAX arrays."""
    return callable(hyperparameter) or isinstance(hyperparameter, jax.Array)


def new_count(*hyperparameters: Any) -> Array | None:
    """A step counter if any of the hyperparameters is a schedule."""
    return jnp.zeros((), jnp.int32) if any(map(callable, hyperparameters)) else None


_increment = jax.jit(optax.safe_increment)


def increment(count: Array | None) -> Array | None:
    """The next count. It saturates, and None stays None."""
    return None if count is None else _increment(count)


def current(hyperparameter: Any, count: Array | None) -> Any:
    """The value of a number or a schedule at this step."""
    return hyperparameter(count) if callable(hyperparameter) else hyperparameter
