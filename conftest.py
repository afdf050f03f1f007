"""Settings shared by the tests and the doctests."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adagrad_jax as aj
from adagrad_jax._precision import enable_x64

jax.config.update("jax_num_cpu_devices", 8)
# Compiling is most of the tests' time, so local runs share what they have compiled.
if jax.config.jax_compilation_cache_dir is None:
    jax.config.update("jax_compilation_cache_dir", str(Path(__file__).with_name(".jax_cache")))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _doctest_setting(doctest_namespace: dict[str, Any], request: Any) -> Iterator[None]:
    doctest_namespace.update(aj=aj, jax=jax, jnp=jnp, optax=optax)
    with np.printoptions(precision=2 if isinstance(request.node, pytest.DoctestItem) else 8):
        yield


@pytest.fixture
def x64() -> Iterator[None]:
    """Runs a test in float64."""
    with enable_x64():
        yield


_RECORDS: list[list[str]] = []


@jax.monitoring.register_event_duration_secs_listener  # JAX 0.7 cannot remove a listener
def _record(event: str, duration: float, **details: Any) -> None:
    if event.endswith("backend_compile_duration"):
        for record in _RECORDS:
            record.append(details.get("fun_name", ""))


@pytest.fixture
def compilations() -> Iterator[list[str]]:
    """Gains an entry for each program that JAX compiles, or reads from the cache on disk."""
    _RECORDS.append([])
    yield _RECORDS[-1]
    _RECORDS.pop()
