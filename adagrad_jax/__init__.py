"""Adaptive gradient methods for JAX, as Optax transformations."""

from adagrad_jax import geometry, penalties, primitives, schedules, sets, sparse, theory
from adagrad_jax.averaging import average, averaged
from adagrad_jax.geometry import Metric
from adagrad_jax.migration import migrate
from adagrad_jax.optimizers.accelerated import accelerated_adagrad
from adagrad_jax.optimizers.adagrad import adagrad, adagrad_norm, rowwise_adagrad
from adagrad_jax.optimizers.adam import adam, adamnc, adamw, amsgrad
from adagrad_jax.optimizers.dual_averaging import dual_averaging
from adagrad_jax.optimizers.ftrl import ftrl
from adagrad_jax.optimizers.full_matrix import full_matrix_adagrad
from adagrad_jax.optimizers.rmsprop import adadelta, rmsprop
from adagrad_jax.optimizers.sgd import sgd
from adagrad_jax.optimizers.soap import shampoo, soap
from adagrad_jax.primitives import in_eigenbasis, preconditioned
from adagrad_jax.solve import (
    Certificate,
    Checkpoint,
    History,
    Multipliers,
    Result,
    log_steps,
    minimize,
    sweep,
)
from adagrad_jax.stepping import Context, Proposal, Rule, step

__version__ = "0.2.0"

__all__ = [
    "Certificate",
    "Checkpoint",
    "Context",
    "History",
    "Metric",
    "Multipliers",
    "Proposal",
    "Result",
    "Rule",
    "accelerated_adagrad",
    "adadelta",
    "adagrad",
    "adagrad_norm",
    "adam",
    "adamnc",
    "adamw",
    "amsgrad",
    "average",
    "averaged",
    "dual_averaging",
    "ftrl",
    "full_matrix_adagrad",
    "geometry",
    "in_eigenbasis",
    "log_steps",
    "migrate",
    "minimize",
    "penalties",
    "preconditioned",
    "primitives",
    "rmsprop",
    "rowwise_adagrad",
    "schedules",
    "sets",
    "sgd",
    "shampoo",
    "soap",
    "sparse",
    "step",
    "sweep",
    "theory",
]
