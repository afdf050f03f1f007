"""The closed forms for the steps that a row missed, and the cases that have none."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from adagrad_jax._numerics import divide, real_like
from adagrad_jax._trees import PyTree
from adagrad_jax.penalties import L1, ElasticNet, GroupLasso, Penalty
from adagrad_jax.sets import Box, ConvexSet, L1Ball, L2Ball
from adagrad_jax.stepping.clock import repeated
from adagrad_jax.stepping.rule import Rule, Step


class Forces(NamedTuple):
    """What acts on a leaf besides its gradient."""

    decays: bool
    the_set: ConvexSet | None
    penalty: Penalty | None

    def shrinks(self) -> bool:
        """Whether a row with no gradient keeps moving."""
        return self.decays or self.penalty is not None

    def has_ridge(self) -> bool:
        """Whether the penalty has a quadratic part, whose effect is not linear in the step size."""
        return isinstance(self.penalty, ElasticNet) and not isinstance(self.penalty, L1)

    def separate_rows(self, ndim: int) -> bool:
        """Whether they act on each row alone."""
        return all(t is None or t.separates_rows(ndim) for t in (self.the_set, self.penalty))

    def need_constant_rate(self, rule: Rule) -> bool:
        """Whether the closed form holds only at one step size and weight decay."""
        if rule.idle_rows == "stay at a constant rate":
            return any(self)
        return rule.locate is None and self.has_ridge()

    def need_stamps(self, rule: Rule) -> bool:
        """Whether the closed form reads a clock's sums."""
        return self.shrinks() and rule.locate is None and not self.need_constant_rate(rule)


def forces_on(step: Step, params: PyTree) -> list[Forces]:
    """What acts on each leaf, None included."""
    pairs = zip(step.decays(params), step.regulariser.terms(params), strict=True)
    return [Forces(decays, *terms) for decays, terms in pairs]


def obstacle(
    forces: Forces, rule: Rule, weights: Array | None, *, scheduled: bool, metric_changes: bool
) -> str | None:
    """Why a leaf's idle rows have no closed form, with a remedy; None if they have one.

    Args:
        forces: What acts on the leaf.
        rule: The method.
        weights: The leaf's metric.
        scheduled: Whether the step size or the weight decay follows a schedule.
        metric_changes: Whether the metric of an idle row changes from step to step.
    """
    the_set, penalty = forces.the_set, forces.penalty
    if scheduled and forces.need_constant_rate(rule):
        return (
            f"under a schedule, {type(penalty or the_set).__name__} changes an idle row in a way "
            "that this method cannot sum. Use a constant step size, `adagrad` with `L1`, or "
            "`dual_averaging`"
        )
    if rule.locate is not None:
        return "it follows its state, which ignores decay. Use a penalty" if forces.decays else None
    if forces.shrinks() and not _holds_shrunken_points(the_set):
        return (
            f"decay or a penalty pushes its rows out of {type(the_set).__name__} at every step. "
            "Leave this leaf out of them"
        )
    if penalty is None:
        return None
    if not (penalty.is_a(ElasticNet) or penalty.is_a(GroupLasso)):
        return f"repeated steps of {type(penalty).__name__} have no closed form. Use `ftrl`"
    if metric_changes:
        return (
            "this method's metric changes while a row is idle, and the penalty's effect with it. "
            "Use `adagrad`, `rowwise_adagrad` or `ftrl`"
        )
    if penalty.is_a(GroupLasso) and any(size > 1 for size in getattr(weights, "shape", ())[1:]):
        return "GroupLasso needs one metric for a whole row. Use `rowwise_adagrad` or `ftrl`"
    return None


def _holds_shrunken_points(the_set: ConvexSet | None) -> bool:
    """Whether projecting once, after shrinking often, is the same as projecting every time."""
    if the_set is None or the_set.is_a(Box):
        return True
    is_ball = the_set.is_a(L1Ball) or the_set.is_a(L2Ball)
    return is_ball and getattr(the_set, "center", None) is None


def repeat_elastic_net(
    penalty: ElasticNet, x: Array, weights: ArrayLike, steps: Array, log_kept: Array, rate: Array
) -> Array:
    """`x` after equal idle steps, each `|x| <- (q |x| - a l1 / B) / (1 + a l2 / B)`."""
    zeros = jnp.zeros_like(x.real)
    l1, l2, metric = (
        jnp.broadcast_to(real_like(v, x), x.shape) for v in (penalty.l1, penalty.l2, weights)
    )
    length = divide(zeros + rate, jnp.maximum(metric, jnp.finfo(x.dtype).tiny ** 0.5))
    missed = repeated(steps, log_kept - jnp.log1p(length * l2), length / (1 + length * l2))
    size = jnp.exp(missed.log_kept) * jnp.abs(x) - missed.length * l1
    return jnp.sign(x) * jnp.maximum(size, 0).astype(x.dtype)
