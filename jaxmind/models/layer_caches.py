"""Hands each layer its cache during one forward pass."""

from collections import Counter
from typing import Any

from jaxmind.layers.cache_spec import RETURN_KV, CacheSpec, PagedCacheSpec
from jaxmind.layers.mixed_array import MixedArray
from jaxmind.layers.sharding import Placement
from jaxmind.models.cache_groups import CacheGroups, CacheIndex


class LayerCaches:
    def __init__(self, pools: list[Any], groups: CacheGroups, placement: Placement) -> None:
        self.pools, self._placement = list(pools), placement
        self._mixed = {i: x for i, x in enumerate(groups.arrays) if isinstance(x, MixedArray)}

    def get(self, index: CacheIndex, spec: CacheSpec) -> Any:
        pool, mixed = self.pools[index.array], self._mixed.get(index.array)
        if mixed and isinstance(spec, PagedCacheSpec):
            return mixed.view(pool, spec.shape, self._placement)
        return pool

    def put(self, index: CacheIndex, spec: CacheSpec, cache: Any) -> None:
        pool, mixed = self.pools[index.array], self._mixed.get(index.array)
        if mixed and isinstance(spec, PagedCacheSpec):
            cache = mixed.updated(pool, spec.shape, cache, self._placement)
        self.pools[index.array] = cache


class NoCaches(LayerCaches):
    """For a dense batch. Only layers that share their KV pass anything on."""

    def __init__(self, pools: list[Any], groups: CacheGroups) -> None:
        shared = (index for index, layers in Counter(groups.indexes).items() if layers > 1)
        self.pools, self._returned = pools, dict.fromkeys(shared, RETURN_KV)

    def get(self, index: CacheIndex, spec: CacheSpec) -> Any:
        return self._returned.get(index)

    def put(self, index: CacheIndex, spec: CacheSpec, cache: Any) -> None:
        self._returned[index] = cache
