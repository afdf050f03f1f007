"""Switching to float64 for a block of code."""

import importlib
from contextlib import AbstractContextManager

import jax


def enable_x64(enabled: bool = True) -> AbstractContextManager[None]:
    """`jax.enable_x64`, which JAX 0.7 keeps in `jax.experimental`."""
    home = jax if hasattr(jax, "enable_x64") else importlib.import_module("jax.experimental")
    return home.enable_x64(enabled)
