"""Checks on hyperparameters, run when an optimizer or a set is built. Traced values pass."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_concrete(*values: Any) -> bool:
    """Whether every array in `values` has a value now, not only when a traced function runs."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def check_number(name: str, value: Any, allowed: Callable[[float], bool], remedy: str) -> None:
    """Raises unless `value` is one real number for which `allowed` holds."""
    numeric = isinstance(value, numbers.Real | np.ndarray | jax.Array)
    if not numeric or np.iscomplexobj(value):
        raise TypeError(f"`{name}` is {value!r}; pass a real number.")
    if np.ndim(value) != 0:
        raise ValueError(f"`{name}` has shape {np.shape(value)}; pass one number.")
    if is_concrete(value) and not allowed(float(value)):
        raise ValueError(f"`{name}` is {value}; {remedy}.")


def check_nonnegative(name: str, value: Any) -> None:
    """Raises unless `value` is finite and at least zero."""
    check_number(name, value, lambda v: 0 <= v < math.inf, "choose a finite value of at least 0")


def check_rate(name: str, value: Any) -> None:
    """Raises unless `value` is a schedule, or finite and at least zero."""
    if not callable(value):
        check_nonnegative(name, value)


def check_decay(name: str, value: Any) -> None:
    """Raises unless `value` is a schedule, or lies in [0, 1) at full precision."""
    if callable(value):
        return
    dtype = getattr(value, "dtype", None)
    if dtype in (jnp.bfloat16, jnp.float16):
        raise ValueError(
            f"`{name}` is a {dtype} number, too coarse for a decay: 0.999 rounds to 1 in bfloat16. "
            "With `optax.inject_hyperparams`, pass `hyperparam_dtype=jnp.float32`."
        )
    check_number(name, value, lambda v: 0 <= v < 1, "choose a decay in [0, 1), such as 0.9")


def check_count(name: str, value: Any, least: int = 1) -> None:
    """Raises unless `value` is a Python or NumPy integer of at least `least`."""
    if isinstance(value, jax.Array):
        raise TypeError(
            f"`{name}` is a JAX array; pass a Python integer. With `optax.inject_hyperparams`, "
            f"name it in `static_args=({name!r},)`."
        )
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"`{name}` is {value!r}; pass a Python integer.")
    if value < least:
        raise ValueError(f"`{name}` is {value}; choose at least {least}.")
