"""What a step solves: a metric, and the sets and penalties that are applied in it."""

from adagrad_jax.geometry.metric import Basis, Metric
from adagrad_jax.geometry.regulariser import Regulariser

__all__ = ["Basis", "Metric", "Regulariser"]
