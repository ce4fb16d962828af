"""The results of the shared tiles, with which the other tiles start their softmaxes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import jax
from jax import lax
from jaxtyping import Array

from pallas_kernels.mosaic import Ref, divide
from pallas_kernels.paged_attention.hopper.work import Shape, Tile
from pallas_kernels.paged_attention.tiles import TILE_ROWS

State = TypeVar("State")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Parts:
    values: Ref  # [head_tiles, rows, head_dim], with one shared tile's rows after another's.
    log_totals: Ref  # [head_tiles, rows]
    places: Ref  # [seqs, parts]
    tile_size: int = field(metadata={"static": True})

    def fold(
        self, shape: Shape, tile: Tile, add: Callable[[State, Array], State], state: State
    ) -> State:
        """Add the parts that fall to this split. `add` takes the state and a part's first row."""

        def add_part(turn: Array, state: State) -> State:
            place = self.places[tile.seq, turn * shape.splits + tile.split]
            number, token = divide(place, self.tile_size)
            return add(state, number * TILE_ROWS + token * shape.heads)

        turns = lax.div(tile.num_parts - tile.split + shape.splits - 1, shape.splits)
        return lax.fori_loop(0, turns, add_part, state)
