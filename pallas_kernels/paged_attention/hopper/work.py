"""How the work is divided among thread blocks."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.mosaic import Ref

BLOCK = 64  # Keys per loop iteration.
RUN = 16  # Cells that are sure to lie together, since every page size is a multiple of this.


@dataclass(frozen=True)
class Shape:
    """All that is fixed when the kernel compiles."""

    tile_size: int
    heads: int  # Query heads in a tile.
    group: int  # Query heads per KV head; more than `heads` only if they exceed a tile.
    page_size: int
    window: int | None
    scale: float  # Of the scores, for a softmax in base 2.
    splits: int  # Thread blocks that share one tile's keys.
    quantized: bool

    @property
    def bound_by_memory(self) -> bool:
        return self.tile_size == 1 and not self.quantized

    @property
    def stages(self) -> int:
        """Blocks of K, and of V, in flight. With one, three thread blocks fit on a multiprocessor,
        which makes prefill a fifth faster."""
        return 2 if self.bound_by_memory else 1

    @property
    def piece(self) -> int:
        """Keys per copy: a run that never crosses a page or a block. Short runs read less past a
        sequence's end, and long ones take fewer instructions."""
        return math.gcd(self.page_size, RUN if self.bound_by_memory else BLOCK)

    def sees(self, distance: Array) -> Array:
        """Whether a token attends to the key that lies this far behind it."""
        return (distance >= 0) & (distance < self.window) if self.window else distance >= 0


class Tile(NamedTuple):
    """One thread block's share of the work."""

    seq: Array
    start: Array  # Index of the first token in the batch.
    tokens: Array
    end: Array  # Keys that the last token sees.
    number: Array  # The tile's index.
    lead: Array  # Tokens copied ahead of `start`: copies have one size, and must not overrun.
    first_head: Array
    first_key: Array
    steps: Array


def locate(
    shape: Shape, tiles_ref: Ref, index: Array, head_tile: Array, split: Array, tokens: int
) -> Tile:
    seq, start, size, end = (tiles_ref[index, i] for i in range(4))
    first: Any = 0
    if shape.window:
        first = lax.div(jnp.maximum(end - size + 1 - shape.window, 0), BLOCK)
    last = lax.div(end + BLOCK - 1, BLOCK)
    share = lax.div(last - first + shape.splits - 1, shape.splits)
    first += split * share
    steps = jnp.maximum(jnp.minimum(last - first, share), 0)
    lead = jnp.maximum(start + shape.tile_size - tokens, 0)
    return Tile(seq, start, size, end, index, lead, head_tile * shape.heads, first * BLOCK, steps)
