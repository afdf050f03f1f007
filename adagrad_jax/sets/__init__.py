"""Convex sets with exact projections in any diagonal metric."""

from adagrad_jax.sets.affine import Affine
from adagrad_jax.sets.ball import L2Ball
from adagrad_jax.sets.base import ConvexSet, Diameters
from adagrad_jax.sets.box import Box, NonNegative
from adagrad_jax.sets.capped import CappedSimplex
from adagrad_jax.sets.plane import Halfspace, Hyperplane
from adagrad_jax.sets.product import Product
from adagrad_jax.sets.simplex import L1Ball, Simplex

__all__ = [
    "Affine",
    "Box",
    "CappedSimplex",
    "ConvexSet",
    "Diameters",
    "Halfspace",
    "Hyperplane",
    "L1Ball",
    "L2Ball",
    "NonNegative",
    "Product",
    "Simplex",
]
