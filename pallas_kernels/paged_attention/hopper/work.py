"""How the work is divided among thread blocks."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from pallas_kernels.mosaic import Ref, divide

RUN = 16  # Cells that are sure to lie together, since every page size is a multiple of this.
_SHORT_WINDOW = 256  # Up to this, a block's keys behind the window are worth leaving unread.


@dataclass(frozen=True)
class Shape:
    """All that is fixed when the kernel compiles."""

    tile_size: int  # Tokens for one warpgroup.
    heads: int  # Query heads in a tile.
    group: int  # Query heads per KV head; more than `heads` only if they exceed a tile.
    page_size: int
    window: int | None
    scale: float  # Of the scores, for a softmax in base 2.
    quantized: bool
    splits: int = 1  # Thread blocks that share one tile's keys.
    block: int = 64  # Keys per loop iteration.
    drafts: bool = False  # Whether the step verifies drafts, so that tiles have few tokens.
    wide: bool = False  # Whether heads are so wide that a block of K, or of V, takes 64 KiB.

    @property
    def bound_by_memory(self) -> bool:
        return (self.tile_size == 1 or self.drafts) and not self.quantized

    @property
    def stages(self) -> int:
        """Blocks of K, and of V, in flight. With one, three thread blocks fit on a multiprocessor,
        which makes prefill a fifth faster. Wide heads have room for only one, but that has as many
        bytes as two of any other."""
        return 2 if self.bound_by_memory and not self.wide else 1

    @property
    def piece(self) -> int:
        """Keys per copy: a run that never crosses a page or a block. Short runs read less past a
        sequence's end, and long ones take fewer instructions."""
        return math.gcd(self.page_size, RUN if self.bound_by_memory else self.block)

    def sees(self, distance: Array) -> Array:
        """Whether a token attends to the key that lies this far behind it."""
        return (distance >= 0) & (distance < self.window) if self.window else distance >= 0


class Tile(NamedTuple):
    """One thread block's share of the work."""

    seq: Array
    start: Array  # Index of the first token in the batch.
    tokens: Array
    end: Array  # Of its keys.
    first_key: Array
    position: Array  # Of the earliest token.
    num_parts: Array  # Results of shared tiles, which the splits take in turns.
    steps: Array
    number: Array  # The tile's index.
    head_tile: Array
    split: Array | int


def locate(
    shape: Shape, tiles_ref: Ref, index: Array, head_tile: Array, split: Array | int = 0
) -> Tile:
    seq, start, tokens, end, first, position, num_parts = (tiles_ref[index, i] for i in range(7))
    if shape.window:
        oldest = jnp.maximum(position + 1 - shape.window, 0)
        first = jnp.maximum(first, lax.div(oldest, shape.block) * shape.block)
    steps = lax.div(end - first + shape.block - 1, shape.block)
    share = lax.div(steps + shape.splits - 1, shape.splits)
    first += split * share * shape.block
    steps = jnp.maximum(jnp.minimum(steps - split * share, share), 0)
    return Tile(seq, start, tokens, end, first, position, num_parts, steps, index, head_tile, split)


def own_heads(shape: Shape, tile: Tile) -> Any:
    return pl.ds(tile.head_tile * shape.heads, shape.heads)


def key_vector(shape: Shape, tile: Tile) -> Array:
    """Where a cell holds the tile's K. Its V comes next."""
    return 2 * lax.div(tile.head_tile, shape.group // shape.heads)


def cells(shape: Shape, tile: Tile, page_table_ref: Ref, key: Array) -> list[Array]:
    """Where each piece of the block from `key` starts. Those past the end repeat the last, which
    L2 holds. Those behind a short window likewise repeat its first."""
    piece, page_size, starts = shape.piece, shape.page_size, []
    last = lax.div(tile.end - 1, piece) * piece
    for offset in range(0, shape.block, piece):
        wanted = key + offset
        if shape.window and shape.window <= _SHORT_WINDOW:
            wanted = jnp.maximum(wanted, lax.div(tile.position + 1 - shape.window, piece) * piece)
        index, within = divide(jnp.minimum(wanted, last), page_size)
        if offset % math.gcd(page_size, shape.block) == 0:  # Only here can a page begin.
            page = page_table_ref[tile.seq, index]
        starts.append(pl.multiple_of(page * page_size + within, RUN))
    return starts
