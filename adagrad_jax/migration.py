"""Opening what an earlier release stored."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adagrad_jax._trees import Path, PyTree, by_path, flatten


def migrate(stored: Any, like: PyTree) -> PyTree:
    """An earlier release's state or checkpoint, in today's structure. Today's passes through.

    Args:
        stored: The nested containers that Flax or Orbax reads when given no target.
        like: A fresh tree of the same kind, such as `tx.init(params)`, `(params, tx.init(params))`
            or a `minimize` checkpoint at `steps=0`. The result has its structure, dtypes and
            shardings, and none of its values.

    Raises:
        ValueError: If anything stored has no place in `like`, or the reverse.

    Examples:
        >>> from flax import serialization
        >>> tx, x = aj.adagrad(0.1), jnp.ones(1)
        >>> saved = serialization.to_bytes(tx.update(3 * x, tx.init(x))[1])
        >>> state = aj.migrate(serialization.msgpack_restore(saved), like=tx.init(x))
        >>> optax.tree.get(state, "accumulator")
        Array([9.], dtype=float32)
    """
    return _restore(stored, like, ())


def _restore(stored: Any, like: PyTree, path: Path) -> PyTree:
    """A class whose stored form has changed says how in `upgrade(stored, like) -> stored`."""
    if not jax.tree.leaves(like) and not jax.tree.leaves(stored):
        return like
    if jax.tree_util.all_leaves([like]):
        return _leaf(stored, like, path)
    children = by_path(like, lambda node: node is not like) if like is not None else {}
    names = [str(key) for (key,) in children]
    if names == ["value"] and not isinstance(stored, Mapping):  # Flax stores a box as its contents
        stored = {"value": stored}
    if isinstance(stored, list | tuple):
        stored = dict(zip(getattr(stored, "_fields", range(len(stored))), stored, strict=True))
    if not isinstance(stored, Mapping):
        raise _mismatch(path, "it holds an array or nothing, where `like` has a container")
    stored = {str(key): value for key, value in stored.items()}
    if isinstance(like, tuple) and (upgrade := getattr(like, "upgrade", None)):
        stored = upgrade(stored, like)
    for name in sorted(stored.keys() - set(names)):
        if jax.tree.leaves(stored[name]):
            raise _mismatch((*path, name), "`like` has no place for it")
    _, structure = flatten(like, lambda node: node is not like)
    pairs = zip(names, children.values(), strict=True)
    return structure.unflatten(_restore(stored.get(n), child, (*path, n)) for n, child in pairs)


def _leaf(stored: Any, like: Any, path: Path) -> Any:
    if stored is None or not jax.tree_util.all_leaves([stored]):
        raise _mismatch(path, "it holds no array, where `like` has one")
    if not hasattr(like, "dtype"):
        return stored
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key) and not isinstance(stored, jax.Array):
        stored = jax.random.wrap_key_data(stored, impl=jax.random.key_impl(like))
    if np.shape(stored) != like.shape:
        raise _mismatch(path, f"its shape is {np.shape(stored)}, where `like` has {like.shape}")
    kept = getattr(stored, "dtype", like.dtype)
    if (
        kept != like.dtype
        and jnp.issubdtype(kept, jnp.inexact)
        and not np.can_cast(kept, like.dtype)
    ):
        raise _mismatch(path, f"its dtype is {kept}, which does not fit {like.dtype}")
    value = jnp.asarray(stored, like.dtype)
    return jax.device_put(value, like.sharding) if getattr(like, "committed", False) else value


def _mismatch(path: Path, cause: str) -> ValueError:
    return ValueError(
        f"The stored tree does not match at {'/'.join(path) or 'its root'}: {cause}. Build `like` "
        "from the same optimizer and parameters that wrote it."
    )
