"""Decides which layers share a page table, and which share an array of the KV pool.

Layers with the same window form groups, and a sequence has a page table for each group. Within a
group every layer has an array of its own. Layers of different groups share arrays, if their KV has
the same shape. A page number is valid in all arrays, so any page can serve any group, although
sliding and full layers hold their pages for different times.

A recurrent layer needs no pages. It has a pool of states to itself, which follows those arrays.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple, Self

from jaxmind.layers.cache_spec import CacheSpec, KVShape, PagedCacheSpec, RecurrentCacheSpec

_MOST_GROUPS = 8  # Each costs the host a page table for every sequence.
_TYPICAL_WINDOWS = 3  # Groups are sized for a sequence that is this many windows long.


class CacheIndex(NamedTuple):
    group: int
    array: int


@dataclass(frozen=True)
class CacheGroups:
    windows: tuple[int | None, ...]  # One for each group.
    arrays: tuple[KVShape, ...]
    indexes: tuple[CacheIndex, ...]  # One for each layer.
    states: tuple[RecurrentCacheSpec, ...] = ()  # One for each recurrent layer.
    mtp: CacheIndex | None = None  # For the layer of an MTP head.

    @classmethod
    def of(cls, caches: Sequence[CacheSpec]) -> Self:
        groups = cls._of_paged([cache for cache in caches if isinstance(cache, PagedCacheSpec)])
        paged, state_arrays = iter(groups.indexes), count(len(groups.arrays))
        indexes = tuple(
            next(paged) if isinstance(cache, PagedCacheSpec) else CacheIndex(0, next(state_arrays))
            for cache in caches
        )
        states = tuple(cache for cache in caches if isinstance(cache, RecurrentCacheSpec))
        return replace(groups, indexes=indexes, states=states)

    @property
    def num_pools(self) -> int:
        return len(self.arrays) + len(self.states)

    @classmethod
    def _of_paged(cls, caches: Sequence[PagedCacheSpec]) -> Self:
        """The grouping that takes the least memory, and of those the one with the fewest groups."""
        options = [cls._with_size(caches, size) for size in range(len(caches), 0, -1)]
        return min((x for x in options if len(x.windows) <= _MOST_GROUPS), key=cls._memory)

    @classmethod
    def _with_size(cls, caches: Sequence[PagedCacheSpec], size: int) -> Self:
        """Groups of at most `size` layers."""
        counts = Counter(cache.window for cache in caches)
        windows = [window for window, layers in counts.items() for _ in range(0, layers, size)]
        # An array's key is its shape, and its rank among the arrays of that shape.
        arrays: dict[tuple[KVShape, int], int] = {}
        layers_seen: Counter[int | None] = Counter()
        arrays_taken: Counter[tuple[int, KVShape]] = Counter()
        indexes = []
        for cache in caches:
            group = windows.index(cache.window) + layers_seen[cache.window] // size
            key = cache.shape, arrays_taken[group, cache.shape]
            indexes.append(CacheIndex(group, arrays.setdefault(key, len(arrays))))
            layers_seen[cache.window] += 1
            arrays_taken[group, cache.shape] += 1
        return cls(tuple(windows), tuple(shape for shape, _ in arrays), tuple(indexes))

    def _memory(self) -> int:
        """What a typical sequence takes. A page spans all arrays, even those its group leaves."""
        page = sum(shape.kv_heads * shape.head_dim for shape in self.arrays)
        return page * sum(1 if window else _TYPICAL_WINDOWS for window in self.windows)
