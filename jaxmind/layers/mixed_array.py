"""An array of the KV pool that holds KV of several shapes, so that any page can serve any of them.

The array has the widest shape. A layer whose KV is 1/n as wide sees the same memory as n times as
many cells. So page p of the array is that layer's pages n * p to n * p + n - 1, its *parts*, and n
such layers can each take one.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jaxtyping import Array

from jaxmind.layers.cache_spec import POOL_AXES, KVShape
from jaxmind.layers.sharding import Placement, partition
from pallas_kernels.paged_attention import Cache, QuantizedCache


class MixedPool(NamedTuple):
    values: Array  # Or their codes.
    # For each shape, if the cache is quantized. Shapes of equal width may differ in their number of
    # vectors, so these small arrays cannot be shared.
    ranges: tuple[Array, ...]


@dataclass(frozen=True)
class MixedArray:
    shapes: tuple[KVShape, ...]  # The first is the widest, and a multiple of the others' widths.

    def width(self, tp: int) -> int:
        return self.shapes[0].width(tp)

    def abstract_pool(self, cells: int, placement: Placement) -> Any:
        """A `MixedPool` of ShapeDtypeStructs. As in any cache, each has cells first."""
        widest = self.shapes[0].abstract_pool(cells, placement)
        if not isinstance(widest, QuantizedCache):
            return MixedPool(widest, ())

        def ranges(shape: KVShape) -> Any:
            own = shape.abstract_pool(cells, placement).ranges
            parts = self.width(placement.tp) // shape.width(placement.tp)
            return own.update(shape=(cells, parts * own.shape[1], own.shape[2]))

        return MixedPool(widest.codes, tuple(map(ranges, self.shapes)))

    def view(self, pool: MixedPool, shape: KVShape, placement: Placement) -> Cache:
        """The array as a cache of this shape."""
        cache: Cache = pool.values
        if pool.ranges:
            cache = QuantizedCache(pool.values, pool.ranges[self.shapes.index(shape)])
        return _with_cells_like(cache, shape.abstract_pool(1, placement), placement)

    def updated(
        self, pool: MixedPool, shape: KVShape, cache: Cache, placement: Placement
    ) -> MixedPool:
        """The array after a layer has written to its `view`."""
        if isinstance(cache, QuantizedCache):
            ranges = list(pool.ranges)
            ranges[self.shapes.index(shape)] = cache.ranges
            return _with_cells_like(MixedPool(cache.codes, tuple(ranges)), pool, placement)
        return _with_cells_like(MixedPool(cache, ()), pool, placement)


def _with_cells_like(arrays: Any, likes: Any, placement: Placement) -> Any:
    """Each device reshapes its own shard, which moves nothing."""

    def reshaped(array: Array, like: Any) -> Array:
        if array.shape[1:] == like.shape[1:]:
            return array
        shape, split = (-1, like.shape[1] // placement.tp, like.shape[2]), partition(*POOL_AXES)
        return placement.on_each_device(lambda shard: shard.reshape(shape), split, split)(array)

    return jax.tree.map(reshaped, arrays, likes)
