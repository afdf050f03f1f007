"""The Flax models of the experiments."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax import Array

from adagrad_jax._trees import PyTree


class Linear(nn.Module):
    """`features @ weights`, plus an intercept if asked, starting from zero.

    The features may be a `sparse.SparseMatrix`.
    """

    intercept: bool = False

    @nn.compact
    def __call__(self, features: Any) -> Array:
        """One prediction for each row."""
        zeros = nn.initializers.zeros
        products = features @ self.param("weights", zeros, features.shape[1], float)
        return products + self.param("intercept", zeros, (), float) if self.intercept else products


class DigitClassifier(nn.Module):
    """The 784-384-256-10 network with ReLU units and truncated-normal weights."""

    stddev: float = 0.1

    @nn.compact
    def __call__(self, pixels: Array) -> Array:
        """The logits of the ten digits, from rows of pixels in 0..255."""
        x, start = jnp.asarray(pixels, float) / 255, nn.initializers.truncated_normal(self.stddev)
        for width in (384, 256):
            x = nn.relu(nn.Dense(width, kernel_init=start, param_dtype=x.dtype)(x))
        return nn.Dense(10, kernel_init=start, param_dtype=x.dtype)(x)


class Factorisation(nn.Module):
    """Predicts a rating as the inner product of a user's embedding and an item's."""

    users: int
    items: int
    width: int

    @nn.compact
    def __call__(self, users: Array, items: Array) -> Array:
        """One rating for each pair of ids."""
        options: Any = {"embedding_init": nn.initializers.normal(0.05), "param_dtype": float}
        left = nn.Embed(self.users, self.width, name="users", **options)(users)
        right = nn.Embed(self.items, self.width, name="items", **options)(items)
        return jnp.sum(left * right, axis=-1)


class _Block(nn.Module):
    """Causal self-attention and then an MLP, each added to its input after a layer norm.

    It takes a row for each token of the batch: XLA's CPU backend differentiates a product of
    matrices faster than one with a batch axis.
    """

    heads: int
    length: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[1]
        by_head = (-1, self.length, self.heads, width // self.heads)
        dense = functools.partial(nn.Dense, use_bias=False, param_dtype=x.dtype)
        normed = nn.LayerNorm(param_dtype=x.dtype)(x)
        query, key, value = (
            dense(width, name=name)(normed).reshape(by_head).swapaxes(1, 2)
            for name in ("query", "key", "value")
        )
        scores = query * query.shape[-1] ** -0.5 @ key.mT
        weights = nn.softmax(jnp.where(jnp.tri(self.length, dtype=bool), scores, -jnp.inf))
        x += dense(width, name="out")((weights @ value).swapaxes(1, 2).reshape(x.shape))
        hidden = dense(4 * width, name="up")(nn.LayerNorm(param_dtype=x.dtype)(x))
        return x + dense(width, name="down")(nn.gelu(hidden))


class Transformer(nn.Module):
    """A pre-norm, decoder-only transformer with learned positions.

    Attributes:
        vocabulary: The number of different tokens.
        layers: The number of blocks.
        width: The length of a token's vector, a multiple of `heads`.
        heads: The attention heads in a block.
        context: The most tokens that it reads at once.
    """

    vocabulary: int
    layers: int = 2
    width: int = 64
    heads: int = 4
    context: int = 64

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        """The logits of the token after each one, from a batch of rows of tokens."""
        embed: Any = functools.partial(nn.Embed, features=self.width, param_dtype=float)
        x = embed(self.vocabulary, name="tokens")(tokens)
        x += embed(self.context, name="positions")(jnp.arange(tokens.shape[1]))[None]
        x = x.reshape(-1, self.width)
        for layer in range(self.layers):
            x = _Block(self.heads, tokens.shape[1], name=f"block_{layer}")(x)
        x = nn.LayerNorm(param_dtype=x.dtype)(x)
        logits = nn.Dense(self.vocabulary, param_dtype=x.dtype, name="head")(x)
        return logits.reshape(*tokens.shape, self.vocabulary)

    @nn.nowrap
    def loss(self, params: PyTree, windows: Array) -> Array:
        """The mean cross-entropy in nats of each token but the first, in rows of `context + 1`."""
        tokens = windows.astype(jnp.int32)
        logits = self.apply({"params": params}, tokens[:, :-1])
        return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]))


class PoissonNetwork(nn.Module):
    """A tanh network for Poisson's equation `-laplacian(u) = f` on the unit square.

    Its output is multiplied by a factor that vanishes on the boundary, where u is 0. The source f
    is the one whose solution is `sin(pi x) sin(frequency pi y)`.

    Attributes:
        layers: The number of hidden layers.
        width: The units in each.
        frequency: The number of half waves along y.
    """

    layers: int = 3
    width: int = 64
    frequency: int = 2

    @nn.compact
    def __call__(self, points: Array) -> Array:
        """The value of u at each row `(x, y)`."""
        x = 2 * points - 1
        envelope = (1 - x[:, 0] ** 2) * (1 - x[:, 1] ** 2)
        for _ in range(self.layers):
            x = jnp.tanh(nn.Dense(self.width, param_dtype=x.dtype)(x))
        return envelope * nn.Dense(1, param_dtype=x.dtype)(x)[:, 0]

    @nn.nowrap
    def solution(self, points: Array) -> Array:
        """The exact u at each point."""
        return jnp.sin(jnp.pi * points[:, 0]) * jnp.sin(self.frequency * jnp.pi * points[:, 1])

    @nn.nowrap
    def loss(self, params: PyTree, points: Array) -> Array:
        """The mean squared residual of the equation at some points."""
        u = functools.partial(self.apply, {"params": params})

        def second_derivative(axis: Array) -> Array:
            along = jnp.broadcast_to(axis, points.shape)
            return jax.jvp(lambda p: jax.jvp(u, (p,), (along,))[1], (points,), (along,))[1]

        laplacian = jax.vmap(second_derivative)(jnp.eye(2, dtype=points.dtype)).sum(axis=0)
        source = (1 + self.frequency**2) * jnp.pi**2 * self.solution(points)
        return jnp.mean(jnp.square(laplacian + source))

    @nn.nowrap
    def error(self, params: PyTree) -> Array:
        """The relative L2 distance from the exact solution, on a 64 x 64 grid."""
        ticks = (jnp.arange(64) + 0.5) / 64
        grid = jnp.stack(jnp.meshgrid(ticks, ticks), axis=-1).reshape(-1, 2)
        found: Any = self.apply({"params": params}, grid)
        return jnp.linalg.norm(found - self.solution(grid)) / jnp.linalg.norm(self.solution(grid))
