"""Lets sliding and full layers share one pool, although they hold pages for different times.

Layers of one kind form groups, each with its own page table. The groups' first layers share an
array, as do their second, and so on. So any page can serve any group.
"""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, Self

_MOST_GROUPS = 8  # Each costs the host a page table for every sequence.


class CacheIndex(NamedTuple):
    group: int
    array: int


@dataclass(frozen=True)
class CacheGroups:
    windows: tuple[int | None, ...]  # One for each group.
    arrays: int
    indexes: tuple[CacheIndex, ...]  # One for each layer.

    @classmethod
    def of(cls, layer_windows: tuple[int | None, ...]) -> Self:
        kinds = Counter(layer_windows)

        def groups(size: int) -> tuple[int | None, ...]:
            return tuple(window for window, count in kinds.items() for _ in range(0, count, size))

        def cost(size: int) -> int:
            """Memory, empty seats included, for a sequence that is three windows long."""
            return size * sum(1 if window else 3 for window in groups(size))

        largest_first = range(len(layer_windows), 0, -1)
        size = min((n for n in largest_first if len(groups(n)) <= _MOST_GROUPS), key=cost)
        windows = groups(size)
        taken = (layer_windows[:i].count(window) for i, window in enumerate(layer_windows))
        indexes = (
            CacheIndex(windows.index(window) + before // size, before % size)
            for window, before in zip(layer_windows, taken, strict=True)
        )
        return cls(windows, size, tuple(indexes))
