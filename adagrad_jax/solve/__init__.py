"""Whole runs in one call, and certificates of how near the optimum they end."""

from adagrad_jax.solve.certificate import Certificate
from adagrad_jax.solve.result import Checkpoint, History, Multipliers, Result
from adagrad_jax.solve.run import log_steps, minimize, sweep

__all__ = [
    "Certificate",
    "Checkpoint",
    "History",
    "Multipliers",
    "Result",
    "log_steps",
    "minimize",
    "sweep",
]
