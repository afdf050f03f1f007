"""Cuts leaves of any shape into small matrices, and stacks those of one shape across leaves.

A model then costs a few batched products, however many leaves it has. Nothing is padded, so the
stacks hold exactly the entries of the leaves.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Stacks = dict[str, Array]
"""Arrays of shape (blocks, rows, columns), by name."""

# Thinner blocks are not cut up further: their long side would fall into too many tiny factors.
_THIN = 8


class Region(NamedTuple):
    """A rectangle of a leaf's matrix, tiled by blocks of one shape."""

    rows: range
    """The first row of each block. Its step is the blocks' height."""
    columns: range

    @property
    def blocks(self) -> int:
        """How many blocks it holds."""
        return len(self.rows) * len(self.columns)

    @property
    def block_shape(self) -> tuple[int, int]:
        """The shape of a block in its stack, where the short side comes first."""
        return min(self.rows.step, self.columns.step), max(self.rows.step, self.columns.step)


class Tiling(NamedTuple):
    """How one leaf is cut."""

    shape: tuple[int, ...]
    matrix: tuple[int, int]
    regions: tuple[Region, ...]


class Slot(NamedTuple):
    """Where the blocks of a region lie."""

    stack: str
    start: int
    stop: int


def is_squarish(short: int, long: int) -> bool:
    """Whether a factor and a basis for both sides take under 5 numbers for each entry."""
    return long < 2 * short


def _runs(axes: tuple[int, ...], block_size: int) -> Iterator[range]:
    """Cuts merged axes into equal pieces if it can, and otherwise into full blocks and a remainder.

    Pieces that stay within one index of the first axis come first, since that may count layers.
    """
    length, layer = math.prod(axes), math.prod(axes[1:])
    units = [layer, length] if axes[1:] and 2 * layer > block_size else [length]
    splits = (divmod(unit, math.ceil(unit / block_size)) for unit in units)
    size = next((size for size, rest in splits if rest == 0), block_size)
    whole = length - length % size
    yield range(0, whole, size)
    if whole < length:
        yield range(whole, length, length - whole)


def _shortened(side: range, other: range) -> range:
    """Cuts the long side of oblong blocks again, to make them nearly square if it can."""
    if other.step == 1:
        return range(side.start, side.stop)
    if other.step < _THIN or side.step <= other.step:
        return side
    sizes = (size for size in range(side.step, 0, -1) if side.step % size == 0)
    fitting = (size for size in sizes if is_squarish(*sorted((size, other.step))))
    return range(side.start, side.stop, next(fitting, side.step))


@functools.lru_cache(maxsize=1024)
def tiling(shape: tuple[int, ...], block_size: int) -> Tiling:
    """Reads a leaf as the squarest matrix that merging its axes gives, and tiles that.

    This takes a convolution as (window x inputs, outputs), joins attention's heads to their
    features, and puts layers stacked by `scan` one below another. Vectors get 1 x 1 blocks.
    """
    cuts = [(shape[:i], shape[i:]) for i in range(len(shape), -1, -1)]
    sides = min(cuts, key=lambda sides: max(map(math.prod, sides)))
    matrix = math.prod(sides[0]), math.prod(sides[1])
    if min(matrix) == 1:
        return Tiling(shape, matrix, (Region(range(matrix[0]), range(matrix[1])),))
    runs = itertools.product(*(_runs(side, block_size) for side in sides))
    return Tiling(shape, matrix, tuple(Region(_shortened(r, c), _shortened(c, r)) for r, c in runs))


@functools.partial(jax.jit, static_argnums=1)
def cut(leaf: Array, tiles: Tiling) -> list[Array]:
    """The blocks of each region of a leaf."""
    matrix, parts = leaf.reshape(tiles.matrix), []
    for region in tiles.regions:
        rows, columns = region
        part = matrix[rows.start : rows.stop, columns.start : columns.stop]
        grid = part.reshape(len(rows), rows.step, len(columns), columns.step)
        grid = grid.transpose((0, 2, 1, 3) if rows.step <= columns.step else (0, 2, 3, 1))
        parts.append(grid.reshape(region.blocks, *region.block_shape))
    return parts


@functools.partial(jax.jit, static_argnums=1)
def join(parts: Sequence[Array], tiles: Tiling) -> Array:
    """The inverse of `cut`."""
    bands = collections.defaultdict(list)
    for part, region in zip(parts, tiles.regions, strict=True):
        rows, columns = region
        grid = part.reshape(len(rows), len(columns), *region.block_shape)
        grid = grid.transpose((0, 2, 1, 3) if rows.step <= columns.step else (0, 3, 1, 2))
        bands[rows.start].append(grid.reshape(rows.stop - rows.start, -1))
    matrix = jnp.concatenate([jnp.concatenate(band, axis=1) for band in bands.values()])
    return matrix.reshape(tiles.shape)


class Layout:
    """Where the blocks of each leaf lie. It follows from the leaves' shapes and dtypes alone.

    Attributes:
        tilings: How each leaf is cut, by its index.
        slots: For each leaf, the place of each of its regions.
        sizes: The number of blocks in each stack.
    """

    def __init__(self, leaves: Mapping[int, Array], block_size: int) -> None:
        self.tilings: dict[int, Tiling] = {}
        self.slots: dict[int, list[Slot]] = collections.defaultdict(list)
        self.sizes: dict[str, int] = collections.defaultdict(int)
        for i, leaf in leaves.items():
            self.tilings[i] = tiling(leaf.shape, block_size)
            for region in self.tilings[i].regions:
                name = "{}_{}x{}".format(leaf.dtype.name, *region.block_shape)
                start = self.sizes[name]
                self.sizes[name] += region.blocks
                self.slots[i].append(Slot(name, start, self.sizes[name]))

    def stack(self, leaves: Mapping[int, Array]) -> Stacks:
        """The blocks of all the leaves, which are given by index."""
        parts = collections.defaultdict(list)
        for i, tiles in self.tilings.items():
            for slot, part in zip(self.slots[i], cut(leaves[i], tiles), strict=True):
                parts[slot.stack].append(part)
        return {name: jnp.concatenate(own) for name, own in parts.items()}

    def unstack(self, stacks: Mapping[str, Array]) -> dict[int, Array]:
        """The leaves, by index."""
        return {
            i: join([jax.lax.slice_in_dim(stacks[name], *at) for name, *at in self.slots[i]], tiles)
            for i, tiles in self.tilings.items()
        }

    def blocks_of(self, indices: Sequence[int]) -> dict[str, np.ndarray]:
        """Flags the blocks of some leaves, in the stacks that hold any."""
        flags: dict[str, np.ndarray] = {}
        for name, start, stop in (slot for i in indices for slot in self.slots[i]):
            flags.setdefault(name, np.zeros(self.sizes[name], bool))[start:stop] = True
        return flags
