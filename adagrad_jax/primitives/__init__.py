"""The transformations that every method is composed from.

Each is an `optax.GradientTransformation` that runs as one compiled call, keeps its state in at
least float32, and leaves alone any leaf whose gradient is None.
"""

from adagrad_jax.primitives.accumulators import (
    row_sum_of_squares,
    running_max,
    sum_of_squares,
    total_sum_of_squares,
)
from adagrad_jax.primitives.chaining import chain
from adagrad_jax.primitives.eigenbasis import in_eigenbasis
from adagrad_jax.primitives.lookahead import nesterov_moment
from adagrad_jax.primitives.moments import (
    first_moment,
    momentum,
    rms_ratio,
    second_moment,
    variance,
)
from adagrad_jax.primitives.preconditioning import preconditioned, project, scale_by_metric
from adagrad_jax.primitives.scaling import debias, divide_by_count, root

__all__ = [
    "chain",
    "debias",
    "divide_by_count",
    "first_moment",
    "in_eigenbasis",
    "momentum",
    "nesterov_moment",
    "preconditioned",
    "project",
    "rms_ratio",
    "root",
    "row_sum_of_squares",
    "running_max",
    "scale_by_metric",
    "second_moment",
    "sum_of_squares",
    "total_sum_of_squares",
    "variance",
]
