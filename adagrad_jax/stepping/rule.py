"""What a method tells the step, and what the step tells it."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import jax
from jax import Array
from jax.typing import ArrayLike

from adagrad_jax._trees import Path, PyTree, by_path, entry_of_each_leaf, pytree_dataclass
from adagrad_jax.geometry import Metric, Regulariser
from adagrad_jax.stepping.leafwise import ScalarOrSchedule, current

MaskOrFunction = PyTree | Callable[[PyTree], PyTree]
IdleRows = Literal["move", "stay", "stay at a constant rate", "pause"]


class StepState(NamedTuple):
    """The state of every optimizer in this library.

    Attributes:
        count: The steps taken, if the method or a schedule needs them.
        inner: The rule's own state.
        master: For half-precision leaves, the float32 value that the stored one rounds.
    """

    count: Array | None  # type: ignore[assignment]
    inner: Any
    master: PyTree


@dataclasses.dataclass(frozen=True)
class Context:
    """What a rule may know about this step.

    Attributes:
        learning_rate: This step's size.
        count: The steps before this one; None unless the rule has `needs_count`.
        point: The parameters in at least float32, with None for a leaf that has no gradient. It
            may be None unless the rule has `needs_point`.
        params: The parameters as they were passed, if they were.
        regulariser: The sets and penalties, which the step applies after the rule.
        extra_args: The further keywords that `update` was given.
    """

    learning_rate: float | Array
    count: Array | None
    point: PyTree
    params: PyTree
    regulariser: Regulariser
    extra_args: dict[str, Any]


class Proposal(NamedTuple):
    """The move that a rule would make with no set and no penalty.

    Attributes:
        move: What to add to the point: a tree like the gradients, with None where they have it.
        metric: The norm in which to apply sets and penalties; None for the Euclidean one.
        penalty_step: The length of the proximal step, if it is not the learning rate. It must be
            the total weight that `move` gives to gradients, or the method solves another problem.
    """

    move: PyTree
    metric: Metric | None = None
    penalty_step: ArrayLike | None = None


@pytree_dataclass("needs_point", "needs_count", "idle_rows")
@dataclasses.dataclass(frozen=True)
class Rule:
    """A method: how it starts, and what it proposes at each step. `step` makes it an optimizer.

    Args:
        init: Maps the parameters, in at least float32, to the rule's state.
        propose: Maps `(grads, state, context)` to `(proposal, state)`. Gradients are in at least
            float32, and None for a leaf that is not trained.
        needs_point: Whether `propose` reads `context.point`.
        needs_count: Whether it reads `context.count`.
        idle_rows: What happens to a row whose gradient is zero, which `sparse.lazy` must know.
            `"move"` makes `lazy` refuse the rule. With `"stay"`, neither the row nor its state and
            metric change. `"stay at a constant rate"` promises that only while the step size is
            unchanged or there is no set or penalty. `"pause"` is for momentum, which waits.
        locate: For a rule whose point is a function of its state alone: maps `(state, context)` to
            the proposal that leads there. `lazy` uses it for the rows that a step left out.
    """

    init: Callable[[PyTree], Any]
    propose: Callable[[PyTree, Any, Context], tuple[Proposal, Any]]
    needs_point: bool = False
    needs_count: bool = False
    idle_rows: IdleRows = "move"
    locate: Callable[[Any, Context], Proposal] | None = None

    def __post_init__(self) -> None:
        if self.idle_rows not in get_args(IdleRows):
            raise ValueError(
                f"`idle_rows` is {self.idle_rows!r}; choose from {get_args(IdleRows)}."
            )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Mask:
    """A tree prefix of booleans, as part of a program."""

    flags: tuple[tuple[Path, bool], ...]

    @classmethod
    def of(cls, prefix: PyTree) -> "Mask":
        """Reads the prefix."""
        return cls(tuple((path, bool(flag)) for path, flag in by_path(prefix).items()))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Step:
    """A rule and everything else that one of its steps depends on: the arguments of `step`."""

    rule: Rule
    regulariser: Regulariser
    learning_rate: ScalarOrSchedule
    weight_decay: ScalarOrSchedule | None
    mask: Mask | Callable[[PyTree], PyTree]

    def at(self, count: Array | None, params: PyTree) -> "Step":
        """This step with its schedules and its mask evaluated."""
        rate, decay = (current(h, count) for h in (self.learning_rate, self.weight_decay))
        return Step(self.rule, self.regulariser, rate, decay, self._mask_of(params))

    def context(
        self, count: Array | None, point: PyTree, params: PyTree, extra_args: dict[str, Any]
    ) -> Context:
        """What the rule is told."""
        rate = current(self.learning_rate, count)
        return Context(rate, count, point, params, self.regulariser, extra_args)

    def _mask_of(self, params: PyTree) -> Mask:
        return Mask.of(self.mask(params)) if callable(self.mask) else self.mask

    def decays(self, params: PyTree) -> list[bool]:
        """Whether each leaf, None included, has weight decay."""
        flags = {} if self.weight_decay is None else dict(self._mask_of(params).flags)
        return [bool(flag) for flag in entry_of_each_leaf(flags, params, "weight_decay_mask")]

    def why_params(self) -> str | None:
        """What makes this step need the parameters, if anything does."""
        reasons = {
            "`constraint`": self.regulariser.has_sets,
            "`penalty`": self.regulariser.has_penalties,
            "`weight_decay`": self.weight_decay is not None,
            "this method": self.rule.needs_point,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)
