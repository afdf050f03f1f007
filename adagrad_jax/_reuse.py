"""How compiled code is reused: by `jax.jit`, on pytrees that hold all that a program depends on.

The library's own functions mean the same at every call, so they are static and their arguments
are leaves: that is a `Bound`. A user's callable or object may read anything, so it is never a key.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from adagrad_jax._trees import PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Bound:
    """A module-level function of this library with its first arguments, as a pytree.

    `options` are further leading arguments that shape the program, such as a flag or a size.
    """

    function: Callable[..., Any] = dataclasses.field(metadata={"static": True})
    options: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    arguments: tuple[Any, ...]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*self.options, *self.arguments, *args, **kwargs)


def bind(function: Callable[..., Any], *arguments: Any, options: tuple[Any, ...] = ()) -> Bound:
    """`functools.partial(function, *options, *arguments)`, with `arguments` as leaves."""
    return Bound(function, options, arguments)


def is_data(tree: PyTree) -> bool:
    """Whether every leaf is a number or an array, so that `jax.jit` can take the tree."""
    kinds = jax.Array | np.ndarray | np.generic | int | float | complex
    return all(isinstance(leaf, kinds) for leaf in jax.tree.leaves(tree))
