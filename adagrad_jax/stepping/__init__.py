"""The step that every method ends in, and how higher layers talk to it."""

from adagrad_jax.stepping.inquiry import problem_of
from adagrad_jax.stepping.optimizer import step
from adagrad_jax.stepping.rule import Context, Proposal, Rule, StepState

__all__ = ["Context", "Proposal", "Rule", "StepState", "problem_of", "step"]
