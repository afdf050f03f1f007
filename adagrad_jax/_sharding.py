"""Reading and writing rows, and other operations whose types say how they lie on a mesh.

A type names its sharding on an explicit mesh, and inside `shard_map` the axes that it varies over.
On one device and on an automatic mesh these are the plain operations.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec


def _is_split(x: Any) -> bool:
    return any(axes is not None for axes in jax.typeof(x).sharding.spec)


def replicated(x: Array) -> Array:
    """`x`, whole on every device."""
    if not _is_split(x):
        return x
    return jax.sharding.reshard(x, jax.typeof(x).sharding.update(spec=PartitionSpec()))


def placed_like(x: Array, like: Any) -> Array:
    """`x`, sharded like an array of the same shape."""
    return jax.sharding.reshard(x, jax.typeof(like).sharding) if _is_split(like) else x


def whole_on(x: Array, mesh: AbstractMesh) -> Array:
    """`x`, whole on every device, as a value of `mesh`: its own, with other axis types."""
    own = jax.typeof(x).sharding.mesh
    if mesh.empty or own.empty or own == mesh:
        return replicated(x)
    return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec()))


def varying_axes(*types: Any) -> frozenset[Hashable]:
    """The axes of a `shard_map` along which values of any of these types may differ."""
    return frozenset().union(
        *(t.manual_axis_type.varying if hasattr(t, "manual_axis_type") else t.vma for t in types)
    )


def varying(x: Array, axes: Iterable[Hashable]) -> Array:
    """`x`, typed as differing along these axes too."""
    missing = tuple(sorted(set(axes) - varying_axes(jax.typeof(x)), key=str))
    if not missing:
        return x
    if hasattr(lax, "pcast"):
        return lax.pcast(x, missing, to="varying")
    return lax.pvary(x, missing)  # type: ignore[attr-defined]


def typed(x: Array, kind: Any) -> Array:
    """`x`, lying on the mesh as the type `kind` says."""
    if any(axes is not None for axes in kind.sharding.spec):
        x = jax.sharding.reshard(x, kind.sharding)
    return varying(x, varying_axes(kind))


def zeros_of(kind: Any) -> Array:
    """Zeros of the type `kind`."""
    return typed(jnp.zeros(kind.shape, kind.dtype), kind)


def coordinates(ids: Array, shape: Sequence[int]) -> tuple[Array, ...]:
    """Flat ids as an index along each axis. One past the end is past the end of the first axis."""
    if len(shape) == 1:
        return (ids,)
    inner = max(math.prod(shape[1:]), 1)
    return (ids // inner, *coordinates(ids % inner, shape[1:]))


def _is_local(table: Array) -> bool:
    """Whether an array is on one device, where it can be reshaped without moving."""
    mesh = jax.typeof(table).sharding.mesh
    return mesh.empty or mesh.are_all_axes_manual


def take_rows(table: Array, ids: Array, mode: str = "fill", *, depth: int = 1) -> Array:
    """`table[ids]`, and zeros for ids past the end. Only those rows cross between devices.

    The ids count through the first `depth` axes.
    """
    if depth > 1 and _is_local(table):
        return take_rows(lax.collapse(table, 0, depth), ids, mode)
    placement = None
    if _is_split(table) or _is_split(ids):
        rest = jax.typeof(table).sharding.spec[depth:]
        spec = PartitionSpec(*jax.typeof(ids).sharding.spec, *rest)
        placement = jax.typeof(table if _is_split(table) else ids).sharding.update(spec=spec)
    return table.at[coordinates(ids, table.shape[:depth])].get(
        mode=mode,
        fill_value=0 if mode == "fill" else None,
        wrap_negative_indices=False,
        out_sharding=placement,
    )


def put_rows(table: Array, ids: Array, rows: Any, *, add: bool = False, depth: int = 1) -> Array:
    """Sets or adds to the rows that `take_rows` reads, ignoring ids past the end."""
    if depth > 1 and _is_local(table):
        return put_rows(lax.collapse(table, 0, depth), ids, rows, add=add).reshape(table.shape)
    placement = jax.typeof(table).sharding if _is_split(table) or _is_split(rows) else None
    at = table.at[coordinates(ids, table.shape[:depth])]
    return (at.add if add else at.set)(
        rows, mode="drop", wrap_negative_indices=False, out_sharding=placement
    )
