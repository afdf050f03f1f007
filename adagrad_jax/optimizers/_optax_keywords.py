"""Errors for the keywords of Optax's optimizers that ours do not take."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_STATE_DTYPE = "Leave it out: state is kept in at least float32, so that small steps are not lost."
_DEBIASING = "`bias_correction` sets both."
_EQUIVALENTS = {
    "accumulator_dtype": _STATE_DTYPE,
    "mu_dtype": _STATE_DTYPE,
    "bias_correction_mu": _DEBIASING,
    "bias_correction_nu": _DEBIASING,
    "bias_correction": "For RMSProp with it, use `aj.adam(learning_rate, b1=0.0, b2=decay)`.",
    "eps_in_sqrt": "`eps` is added outside the root. For inside, pass `eps=0.0, eps_root=1e-8`.",
    "initial_scale": (
        "The average starts at 0. To avoid long first steps, use "
        "`aj.adam(learning_rate, b1=0.0, b2=decay)`, which debiases it."
    ),
    "mask": "Pass it as `weight_decay_mask`.",
}


def explains_optax_keywords(method: Callable[P, T]) -> Callable[P, T]:
    """Makes a method that Optax also has name the equivalent of a keyword that it lacks."""
    lacking = _EQUIVALENTS.keys() - inspect.signature(method).parameters.keys()

    @functools.wraps(method)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        for name in sorted(lacking & kwargs.keys()):
            raise TypeError(f"`{method.__name__}` does not take `{name}`. {_EQUIVALENTS[name]}")
        return method(*args, **kwargs)

    return checked
