"""Spreads stacks of blocks, and the work on them, over the mesh that the parameters live on.

Shapes never depend on the mesh, so a checkpoint from one number of devices opens on another.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from adagrad_jax._trees import PyTree, flatten


class Devices(NamedTuple):
    """A mesh, and the axes to spread over: none on one device, or inside `jax.shard_map`."""

    mesh: AbstractMesh
    axes: tuple[str, ...]

    @classmethod
    def of(cls, tree: PyTree) -> "Devices":
        """The mesh in force, or else the one that holds `tree`."""
        meshes = [jax.sharding.get_abstract_mesh()]
        meshes += [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree)]
        mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
        return cls(
            mesh, () if mesh.manual_axes else tuple(a for a, n in mesh.shape.items() if n > 1)
        )

    def placement(self, shape: tuple[int, ...]) -> NamedSharding:
        """Gives each axis of the mesh to the first dimension that it divides: blocks, if it can."""
        left = list(shape)
        spec: list[tuple[str, ...]] = [() for _ in shape]
        for axis in self.axes:
            size = self.mesh.shape[axis]
            dimension = next((i for i, n in enumerate(left) if n % size == 0), None)
            if dimension is not None:
                left[dimension] //= size
                spec[dimension] += (axis,)
        return NamedSharding(self.mesh, PartitionSpec(*(axes or None for axes in spec)))

    def spread(self, tree: PyTree) -> PyTree:
        """`tree`, with each array in its `placement`. The mesh's axes must be automatic."""
        if not self.axes:
            return tree
        return jax.tree.map(
            lambda x: jax.lax.with_sharding_constraint(x, self.placement(jnp.shape(x))), tree
        )

    def in_shares(self, function: Callable[[Array], Array]) -> Callable[[Array], Array]:
        """A function of a stack of square matrices, run by each device on its own share.

        The compiler cannot split a call to LAPACK or cuSOLVER; it would repeat it on every device.
        """
        if not self.axes:
            return function
        spec = PartitionSpec(self.axes)
        shared = jax.shard_map(
            function, mesh=self.mesh, in_specs=spec, out_specs=spec, check_vma=False
        )

        def padded(matrices: Array) -> Array:
            count, size, _ = matrices.shape
            missing = -count % math.prod(self.mesh.shape[axis] for axis in self.axes)
            filler = jnp.broadcast_to(jnp.eye(size, dtype=matrices.dtype), (missing, size, size))
            return shared(jnp.concatenate([matrices, filler]))[:count]

        return padded

    def automatically(
        self, function: Callable[..., PyTree], placements: Callable[[], PyTree], *args: PyTree
    ) -> PyTree:
        """`function(*args)`, with the compiler choosing shardings inside it on any kind of mesh.

        Cutting a leaf into blocks has no one right sharding, so an explicit mesh refuses it.
        There `placements()` says where the results go.
        """
        if not self.mesh.explicit_axes:
            return function(*args)
        leaves, structure = flatten(args, is_leaf=None)
        arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Array)}

        def on_arrays(arrays: dict[int, Array]) -> PyTree:
            return function(*structure.unflatten(arrays.get(*pair) for pair in enumerate(leaves)))

        results, axes = placements(), self.mesh.explicit_axes
        with jax.sharding.use_abstract_mesh(self.mesh):
            return jax.sharding.auto_axes(on_arrays, axes=axes, out_sharding=results)(arrays)

    def like(self, tree: PyTree) -> PyTree:
        """The placements that the arrays of `tree` have by their types."""
        return jax.tree.map(lambda x: NamedSharding(self.mesh, jax.typeof(x).sharding.spec), tree)
