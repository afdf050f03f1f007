"""Lower bounds on the optimum of a convex function over a bounded set."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from adagrad_jax import penalties
from adagrad_jax._numerics import divide, is_inexact, scalar_dtype, widen
from adagrad_jax._trees import PyTree, entry_of_each_leaf, flatten
from adagrad_jax.primitives.averaging import (
    AverageState,
    add_to_average,
    read_average,
    start_average,
)
from adagrad_jax.sets import Box, Product


class CertificateState(NamedTuple):
    """The best lower bound so far, the count of gradients, and the mean of the recent tangents."""

    lower_bound: Array
    count: Array  # type: ignore[assignment]
    window: AverageState


class _Tangent(NamedTuple):
    """The affine function `offset + <slope, x>`, and the size of the terms summed in `offset`."""

    offset: Array
    slope: PyTree
    magnitude: Array


@dataclasses.dataclass(frozen=True)
class Certificate:
    """Tracks a lower bound on the minimum of a convex f, in any optimizer's loop.

    Every tangent of f lies below it, and so does any mean of tangents. For weights that sum to 1,

        min f  >=  sum w (f(x) - <g, x>) - support(-sum w g).

    The bound kept is the best of those from each tangent alone (the Frank-Wolfe gap, which closes
    on smooth problems) and from the mean since the last power of two (which closes on nonsmooth
    ones). Each is lowered by an allowance for rounding.

    The values and gradients must be exact. From minibatches the result is no bound.

    Args:
        constraint: A set, or a tree prefix of sets. If it is unbounded, the gap is infinite.
        penalty: The optimizer's penalty, if any. The bound is then for f plus the penalty.

    Examples:
        >>> ball, x = aj.sets.L2Ball(), jnp.zeros(2)
        >>> tx, certificate = aj.adagrad(0.5, constraint=ball), aj.Certificate(ball)
        >>> state, bound = tx.init(x), certificate.init(x)
        >>> for _ in range(100):
        ...     value, grads = jax.value_and_grad(lambda x: jnp.sum((x - 3.0) ** 2))(x)
        ...     bound = certificate.update(bound, x, value, grads)
        ...     if certificate.gap(bound, x, value) < 1e-3:
        ...         break
        ...     updates, state = tx.update(grads, state, x)
        ...     x = optax.apply_updates(x, updates)
        >>> x
        Array([0.71, 0.71], dtype=float32)
    """

    constraint: PyTree
    penalty: PyTree = None

    def init(self, params: PyTree) -> CertificateState:
        """The state before any gradient, whose bound is minus infinity."""
        zero = jnp.zeros((), scalar_dtype(params))
        window = start_average(_Tangent(zero, _floats(params, params), zero))
        return CertificateState(zero - jnp.inf, jnp.zeros((), jnp.int32), window)

    def update(
        self,
        state: CertificateState,
        params: PyTree,
        value: ArrayLike,
        grads: PyTree,
        *,
        weight: ArrayLike = 1.0,
        restart: ArrayLike | None = None,
    ) -> CertificateState:
        """Adds the tangent at `params`, where f, without the penalty, has `value` and `grads`.

        `weight` is its share in the running mean, and `restart` replaces the rule that starts that
        mean afresh at each power of two. Neither can make the bound wrong.
        """
        tangent = self._tangent(params, value, grads)
        if restart is None:
            restart = state.count & (state.count - 1) == 0
        window = jax.tree.map(lambda x: jnp.where(restart, 0, x), state.window)
        window = add_to_average(window, tangent, jnp.maximum(weight, 0))
        best = jnp.fmax(self._minimum(tangent), self._minimum(read_average(window, None)))
        return CertificateState(jnp.fmax(state.lower_bound, best), state.count + 1, window)

    def tighten(
        self, state: CertificateState, params: PyTree, value: ArrayLike, grads: PyTree
    ) -> CertificateState:
        """Uses one more tangent on its own, such as that at the averaged iterate."""
        bound = self._minimum(self._tangent(params, value, grads))
        return state._replace(lower_bound=jnp.fmax(state.lower_bound, bound))

    def gap(self, state: CertificateState, params: PyTree, value: ArrayLike) -> Array:
        """An upper bound on the objective at `params`, where f has `value`, minus its minimum."""
        return jnp.maximum(value + penalties.value(self.penalty, params) - state.lower_bound, 0)

    def _tangent(self, params: PyTree, value: Any, grads: PyTree) -> _Tangent:
        dtype, slope = scalar_dtype(params), _floats(grads, params)
        terms = jax.tree.leaves(jax.tree.map(jnp.multiply, slope, _floats(params, params)))
        # Values and gradients computed in half precision are that much less certain.
        given = [x for x in jax.tree.leaves((value, grads)) if is_inexact(x)]
        coarsest = max(float(jnp.finfo(jnp.result_type(x)).eps) for x in given)
        coarseness = coarsest / float(jnp.finfo(dtype).eps)
        value = jnp.asarray(value, dtype)
        magnitude = jnp.abs(value) + sum(jnp.sum(jnp.abs(term)) for term in terms)
        return _Tangent(value - sum(map(jnp.sum, terms)), slope, magnitude * max(coarseness, 1))

    def _minimum(self, tangent: _Tangent) -> Array:
        """The least value over the set of a tangent plus the penalty; NaN if that is not finite."""
        sets = Product(self.constraint)
        slopes, structure = flatten(tangent.slope)
        owners = entry_of_each_leaf(sets.sets, tangent.slope, "constraint")
        terms = entry_of_each_leaf(penalties.entries(self.penalty), tangent.slope, "penalty")
        least, bounds = jnp.zeros_like(tangent.offset), sets.bounds(tangent.slope)
        for i, (g, owner, term) in enumerate(zip(slopes, owners, terms, strict=True)):
            # Any other penalty is left out, which only lowers the bound.
            if g is not None and isinstance(owner, Box) and isinstance(term, penalties.ElasticNet):
                excess = jnp.maximum(jnp.abs(g) - term.l1, 0)
                size = jnp.where(
                    (term.l2 == 0) & (excess > 0),
                    jnp.inf,
                    divide(excess, jnp.asarray(term.l2, g.dtype)),
                )
                x = jnp.clip(-jnp.sign(g) * size, *bounds[i])
                least, slopes[i] = least + jnp.sum(g * x) + term.value_leaf(x), None
        least -= sets.support(structure.unflatten(None if g is None else -g for g in slopes))
        allowance = 4 * jnp.finfo(least.dtype).eps * (tangent.magnitude + jnp.abs(least))
        return (tangent.offset + least - allowance).astype(tangent.offset.dtype)


def _floats(tree: PyTree, params: PyTree) -> PyTree:
    """`tree` widened, with None where `params` has no floating-point leaf."""
    return jax.tree.map(lambda p, x: widen(x) if is_inexact(p) else None, params, tree)
