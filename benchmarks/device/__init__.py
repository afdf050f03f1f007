"""Checks the library on the default device against float64 NumPy, and times it beside Optax.

Run `python -m benchmarks.device` in a checkout. It needs only JAX, Optax and Flax.
"""
