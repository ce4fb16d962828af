"""Decides which layers share a page table, and which share an array of the KV pool.

Layers with the same window form groups, and a sequence has a page table for each group. Within a
group every layer has an array of its own, or a part of one if its KV is narrower. Layers of
different groups share arrays. A page number is valid in all arrays, so any page can serve any
group, although sliding and full layers hold their pages for different times.

A layer that shares an earlier layer's KV has that layer's place, and takes no room.
A recurrent layer needs no pages. It has a pool of states to itself, which follows those arrays.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import count
from typing import NamedTuple, Self

from jaxmind.layers.cache_spec import CacheSpec, KVShape, PagedCacheSpec, RecurrentCacheSpec
from jaxmind.layers.mixed_array import MixedArray

_MOST_GROUPS = 8  # Each costs the host a page table for every sequence.
_MOST_GROUPS_OF_MIXED_SHAPES = 12  # A few narrow layers fill a page only if pages are small.
_TYPICAL_WINDOWS = 3  # Groups are sized for a sequence that is this many windows long.


class CacheIndex(NamedTuple):
    group: int
    array: int
    part: int = 0  # Of each page of the array. `MixedArray` explains parts.
    parts: int = 1


@dataclass(frozen=True)
class CacheGroups:
    windows: tuple[int | None, ...]  # One for each group.
    arrays: tuple[KVShape | MixedArray, ...]
    indexes: tuple[CacheIndex, ...]  # One for each layer.
    states: tuple[RecurrentCacheSpec, ...] = ()  # One for each recurrent layer.
    mtp: CacheIndex | None = None  # For the layer of an MTP head.

    @classmethod
    def of(cls, caches: Sequence[CacheSpec], tp: int = 1) -> Self:
        stored = [x for x in caches if isinstance(x, PagedCacheSpec) and not x.is_shared]
        groups = cls._of_stored(stored, tp)
        paged, state_arrays = iter(groups.indexes), count(len(groups.arrays))
        indexes, latest = [], dict[PagedCacheSpec, CacheIndex]()
        for cache in caches:
            if isinstance(cache, RecurrentCacheSpec):
                indexes.append(CacheIndex(0, next(state_arrays)))
            elif cache.is_shared:
                indexes.append(latest[replace(cache, is_shared=False)])
            else:
                latest[cache] = next(paged)
                indexes.append(latest[cache])
        states = tuple(cache for cache in caches if isinstance(cache, RecurrentCacheSpec))
        return replace(groups, indexes=tuple(indexes), states=states)

    @property
    def num_pools(self) -> int:
        return len(self.arrays) + len(self.states)

    @classmethod
    def _of_stored(cls, caches: Sequence[PagedCacheSpec], tp: int) -> Self:
        """The grouping that takes the least memory, and of those the one with the fewest groups."""
        is_mixed = len({cache.shape for cache in caches}) > 1
        most = _MOST_GROUPS_OF_MIXED_SHAPES if is_mixed else _MOST_GROUPS
        options = [cls._with_size(caches, size, tp) for size in range(len(caches), 0, -1)]
        return min((x for x in options if len(x.windows) <= most), key=lambda x: x._memory(tp))

    @classmethod
    def _with_size(cls, caches: Sequence[PagedCacheSpec], size: int, tp: int) -> Self:
        """Groups that each fill about `size` arrays."""
        hosts = _hosts(caches, tp)
        filled: dict[int | None, Fraction] = {}  # How many arrays, for each window.
        keys = []  # A group's key is its window, and its rank among the groups of that window.
        for cache in caches:
            before = filled.get(cache.window, Fraction())
            share = Fraction(cache.shape.width(tp), hosts[cache.shape].width(tp))
            filled[cache.window] = before + share
            keys.append((cache.window, before // size))
        groups = sorted(set(keys), key=lambda key: (list(filled).index(key[0]), key[1]))
        arrays, indexes = _pack(caches, [groups.index(key) for key in keys], tp)
        return cls(tuple(window for window, _ in groups), arrays, indexes)

    def _memory(self, tp: int) -> int:
        """What a typical sequence takes. A page spans all arrays, even those its group leaves."""
        page = sum(array.width(tp) for array in self.arrays)
        return page * sum(1 if window else _TYPICAL_WINDOWS for window in self.windows)


def _pack(
    caches: Sequence[PagedCacheSpec], groups: Sequence[int], tp: int
) -> tuple[tuple[KVShape | MixedArray, ...], tuple[CacheIndex, ...]]:
    """The arrays, and each layer's place in them."""
    hosts = _hosts(caches, tp)
    # An array's key is its own shape, and its rank among the arrays of that shape.
    shapes_in: dict[tuple[KVShape, int], dict[KVShape, None]] = {}
    arrays_taken: Counter[tuple[int, KVShape]] = Counter()
    layers_seen: Counter[tuple[int, KVShape]] = Counter()
    being_filled: dict[tuple[int, KVShape], tuple[KVShape, int]] = {}
    indexes = []
    for shape, group in zip((cache.shape for cache in caches), groups, strict=True):
        host = hosts[shape]
        parts = host.width(tp) // shape.width(tp)
        if (part := layers_seen[group, shape] % parts) == 0:
            being_filled[group, shape] = host, arrays_taken[group, host]
            arrays_taken[group, host] += 1
        layers_seen[group, shape] += 1
        key = being_filled[group, shape]
        shapes_in.setdefault(key, {host: None})[shape] = None
        indexes.append(CacheIndex(group, list(shapes_in).index(key), part, parts))
    held = [tuple(shapes) for shapes in shapes_in.values()]
    return tuple(MixedArray(x) if len(x) > 1 else x[0] for x in held), tuple(indexes)


def _hosts(caches: Sequence[PagedCacheSpec], tp: int) -> dict[KVShape, KVShape]:
    """For each shape, that of the arrays which hold it: the widest that it divides."""
    shapes = dict.fromkeys(cache.shape for cache in caches)
    by_width = sorted(shapes, key=lambda shape: -shape.width(tp))
    return {
        shape: next(host for host in by_width if host.width(tp) % shape.width(tp) == 0)
        for shape in shapes
    }
