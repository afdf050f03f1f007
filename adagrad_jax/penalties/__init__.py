"""Penalties, applied by a proximal step in the optimizer's own metric.

A penalty is added to the mean loss: the optimizer minimises `loss(x) + penalty.value(x)`, and the
loss that you differentiate leaves it out. Entries that it removes are exactly zero.
"""

from adagrad_jax.penalties.base import Penalty, value
from adagrad_jax.penalties.base import entries as entries
from adagrad_jax.penalties.elastic_net import L1, ElasticNet
from adagrad_jax.penalties.group_lasso import GroupLasso

__all__ = ["L1", "ElasticNet", "GroupLasso", "Penalty", "value"]
