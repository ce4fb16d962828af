"""Takes the scheduler's plan of shared-prefix attention to the device."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int32

from jaxmind.layers.sharding import Placement, upload
from jaxmind.scheduling.limits import Sharing
from jaxmind.scheduling.step import SharingPlan
from pallas_kernels.paged_attention import NO_PART, SharedPrefixes


class PackedPrefixes(NamedTuple):
    """In two arrays, since each takes a copy of its own."""

    tiles: Int32[Array, "tiles tile_width"]  # The first key, the end, and the tokens.
    rows: Int32[Array, "rows row_width"]  # The shared length, and the places.

    def unpack(self) -> SharedPrefixes:
        tiles, rows = self
        return SharedPrefixes(tiles[:, 2:], tiles[:, 0], tiles[:, 1], rows[:, 0], rows[:, 1:])


def packed_shapes(sharing: Sharing, rows: int) -> tuple[tuple[int, int], tuple[int, int]]:
    return (sharing.max_tiles(rows), 2 + sharing.tile_tokens), (rows, 1 + sharing.max_parts)


class PrefixUploads:
    """Keeps the latest plan for each number of rows on the device, as most steps repeat it."""

    def __init__(self, sharing: Sharing, placement: Placement) -> None:
        self._sharing, self._placement = sharing, placement
        self._latest: dict[int, tuple[SharingPlan | None, PackedPrefixes]] = {}

    def get(self, plan: SharingPlan | None, rows: int) -> PackedPrefixes:
        if rows not in self._latest or self._latest[rows][0] is not plan:
            packed = [upload(x, self._placement.sharding()) for x in self._pack(plan, rows)]
            self._latest[rows] = plan, PackedPrefixes(*packed)
        return self._latest[rows][1]

    def clear(self) -> None:
        self._latest.clear()

    def _pack(self, plan: SharingPlan | None, num_rows: int) -> tuple[np.ndarray, np.ndarray]:
        tiles, rows = (
            np.zeros(shape, np.int32) for shape in packed_shapes(self._sharing, num_rows)
        )
        rows[:, 1:] = NO_PART
        if plan:
            tiles[: len(plan.token)] = np.column_stack([plan.first_key, plan.end_key, plan.token])
            rows[: len(plan.places)] = np.column_stack([plan.shared_len, plan.places])
        return tiles, rows
