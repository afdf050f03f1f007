"""Reference optima of linear models, in float64, each verified by a point of the dual problem.

No solver's claim of success is used. A feasible point bounds the optimum from above, a dual point
bounds it from below, and the optimum is known as well as the two agree.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg
from scipy.special import entr, expit

_DENSE_HESSIAN = 2000  # the most unknowns for which Newton's equations are solved directly
_ROUNDING = 1e-12  # a product of two vectors under this share of their lengths counts as zero


class Bracket(NamedTuple):
    """Bounds on a least value."""

    lower: float
    upper: float

    def is_tight(self, start: float) -> bool:
        """Whether they agree to three digits, or to the rounding of a loss of size `start`."""
        return bool(abs(self.upper - self.lower) <= max(1e-3 * abs(self.upper), 1e-12 * abs(start)))


@dataclasses.dataclass(frozen=True)
class Objective:
    """`weight * sum(loss(a x + offsets, targets)) + sum(l1 |x| + l2 x^2 / 2)`.

    The loss is `"logistic"` or `"squared"`, `a` is a NumPy or SciPy matrix, and `l1` and `l2`
    have an entry for each of its columns.
    """

    loss: str
    a: Any
    offsets: np.ndarray
    targets: np.ndarray
    weight: float
    l1: np.ndarray
    l2: np.ndarray

    def expand(self, x: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The value, and the loss's first and second derivative in each row."""
        z, y = self.a @ x + self.offsets, self.targets
        if self.loss == "squared":
            terms, slopes, curvatures = (z - y) ** 2 / 2, z - y, np.ones_like(z)
        else:
            terms, slopes = np.logaddexp(0, -y * z), -y * expit(-y * z)
            curvatures = expit(z) * expit(-z)
        return self.weight * terms.sum() + self.l1 @ abs(x) + self.l2 @ x**2 / 2, slopes, curvatures

    def gradient(self, x: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """The gradient of all but the L1 term."""
        return self.weight * (slopes @ self.a) + self.l2 * x

    def lengths(self, row_weights: np.ndarray) -> np.ndarray:
        """The weighted length of each column."""
        return np.sqrt(row_weights @ self.a**2)

    def newton_step(self, grad: np.ndarray, curvatures: np.ndarray, free: np.ndarray) -> np.ndarray:
        """Newton's step in the `free` entries, found with the Hessian scaled to a unit diagonal."""
        rows, step = self.weight * curvatures, np.zeros_like(grad)
        scales = np.hypot(self.lengths(rows), np.sqrt(self.l2))
        free = free & (scales > 0)
        if not free.any():
            return step
        diagonal, scales = scipy.sparse.diags_array, scales[free]
        b = diagonal(np.sqrt(rows)) @ self.a[:, free] @ diagonal(1 / scales)
        ridge, right = diagonal(self.l2[free] / scales**2), -grad[free] / scales
        if len(right) <= _DENSE_HESSIAN:
            hessian = b.T @ b + ridge.toarray()
            step[free] = scipy.linalg.lstsq(hessian, right, cond=1e-15)[0] / scales
        else:
            b, ridge = map(scipy.sparse.linalg.aslinearoperator, (b, ridge))
            found = scipy.sparse.linalg.cg(b.T @ b + ridge, right, rtol=1e-10, maxiter=300)
            step[free] = found[0] / scales
        return step

    def dual(
        self,
        x: np.ndarray,
        slopes: np.ndarray,
        held: int = 0,
        support: Callable[[np.ndarray], float] = lambda direction: 0.0,
    ) -> float:
        """Fenchel's lower bound from any slopes, which are scaled down until they are feasible.

        The first `held` entries of x lie in a set with the given support function.
        """
        y = self.targets
        u = slopes if self.loss == "squared" else -y * np.clip(-y * slopes, 0, 1)
        v = -self.weight * (u @ self.a)
        noise = _ROUNDING * self.weight * self.lengths(np.ones_like(u)) * np.linalg.norm(u)
        bounded = (self.l2 == 0) & (np.arange(len(v)) >= held)  # here |v| <= l1 must hold
        broken = bounded & (abs(v) - self.l1 > noise)
        scale = np.min(self.l1[broken] / abs(v[broken]), initial=1.0)
        u, v = scale * u, scale * v
        excess, curved = np.maximum(abs(v) - self.l1, 0), self.l2 > 0
        conjugate = support(v[:held]) + np.sum(excess[curved] ** 2 / self.l2[curved]) / 2
        terms = -u * (u / 2 + y) if self.loss == "squared" else entr(-y * u) + entr(1 + y * u)
        value = self.weight * np.sum(terms + u * self.offsets) - conjugate
        return float(np.fmax(value - excess[bounded] @ abs(x[bounded]), 0))  # no loss is negative


def unconstrained(objective: Objective) -> Bracket:
    """The least objective, by Newton's method within the orthant that L-BFGS-B finds."""
    l1, lower = objective.l1, 0.0
    x = _orthant(objective) if l1.any() else np.zeros_like(l1)
    start = objective.expand(np.zeros_like(x))[0]
    for _ in range(200):
        value, slopes, curvatures = objective.expand(x)
        grad = objective.gradient(x, slopes)
        signs = np.where(x != 0, np.sign(x), -np.sign(grad))
        step = objective.newton_step(grad + l1 * signs, curvatures, (x != 0) | (abs(grad) >= l1))
        # The slopes that Newton's model predicts meet the dual's equations; those at x do not.
        lower = max(lower, objective.dual(x, slopes + curvatures * (objective.a @ step)))
        if value - lower <= 1e-14 * value + 1e-16 * start:
            break
        tries = (x + 0.5**halvings * step for halvings in range(40))
        inside = (np.where((l1 > 0) & (signs * y < 0), 0, y) for y in tries)
        if (better := next((y for y in inside if objective.expand(y)[0] < value), None)) is None:
            break
        x = better
    return Bracket(lower, float(objective.expand(x)[0]))


def _orthant(objective: Objective) -> np.ndarray:
    """A near optimum, as the difference of two nonnegative vectors, in which L1 is smooth."""
    size = len(objective.l1)
    lengths = objective.lengths(np.full(len(objective.targets), objective.weight))
    units = 1 / np.where(lengths > 0, lengths, 1)

    def evaluate(parts: np.ndarray) -> tuple[float, np.ndarray]:
        up, down = parts.reshape(2, size) * units
        value, slopes, _ = objective.expand(up - down)
        grad, l1 = objective.gradient(up - down, slopes), objective.l1
        return value + 2 * l1 @ np.minimum(up, down), np.ravel(
            np.stack([l1 + grad, l1 - grad]) * units
        )

    options = {"ftol": 1e-15, "gtol": 1e-10, "maxiter": 5000}
    bounds = scipy.optimize.Bounds(0, np.inf)
    found = scipy.optimize.minimize(
        evaluate, np.zeros(2 * size), jac=True, bounds=bounds, options=options
    )
    return (found.x[:size] - found.x[size:]) * units


def on_a_set(
    objective: Objective, x: np.ndarray, held: int, support: Callable[[np.ndarray], float]
) -> Bracket:
    """The bounds that a point gives when its first `held` entries lie in a bounded set."""
    value, slopes, curvatures = objective.expand(x)
    free = np.arange(len(x)) >= held
    step = objective.newton_step(objective.gradient(x, slopes), curvatures, free)
    lower = objective.dual(x, slopes + curvatures * (objective.a @ step), held, support)
    return Bracket(lower, float(value))


def least_absolute_deviations(a: np.ndarray, b: np.ndarray) -> Bracket:
    """The least `mean |a x - b|` over the cube [-1, 1]^n, from a linear program."""
    rows, columns = a.shape
    slack = scipy.sparse.eye_array(rows)
    solution = scipy.optimize.linprog(
        np.concatenate([np.zeros(columns), np.ones(2 * rows)]),
        A_eq=scipy.sparse.hstack([scipy.sparse.csr_array(a), slack, -slack]),
        b_eq=b,
        bounds=[(-1, 1)] * columns + [(0, None)] * (2 * rows),
        method="highs-ipm",
    )
    if not solution.success:
        return Bracket(0.0, float(np.mean(abs(b))))
    x, u = np.clip(solution.x[:columns], -1, 1), np.clip(solution.eqlin.marginals, -1, 1)
    return Bracket(float(u @ b - abs(u @ a).sum()) / rows, float(np.mean(abs(a @ x - b))))
