"""The running sequences, sorted by their prompts, so that those with a common prefix lie together.

A page's key stands for every token up to its end. So sequences with an equal key have equal KV up
to there, and any of them can read it from the pages of another that has computed it.
"""

from bisect import bisect_left, bisect_right

import numpy as np


class PrefixOrder:
    def __init__(self, num_slots: int) -> None:
        self.num_pages = np.zeros(num_slots, np.int64)  # That have keys, by slot.
        self.version = 0  # Changes with the order.
        self.slots: list[int] = []
        # How many leading pages each sequence has in common with the one before it.
        self.common_pages: list[int] = []
        self._keys: list[list[bytes]] = []

    def add(self, slot: int, page_keys: list[bytes]) -> None:
        at = bisect_right(self._keys, page_keys)
        before = _count_common(self._keys[at - 1], page_keys) if at else 0
        if at < len(self._keys):
            self.common_pages[at] = _count_common(page_keys, self._keys[at])
        self.slots.insert(at, slot)
        self.common_pages.insert(at, before)
        self._keys.insert(at, page_keys)
        self.num_pages[slot] = len(page_keys)
        self.version += 1

    def remove(self, slot: int) -> None:
        at = self.slots.index(slot)
        del self.slots[at], self._keys[at]
        before = self.common_pages.pop(at)
        if at < len(self.slots):
            self.common_pages[at] = min(before, self.common_pages[at])
        self.version += 1

    def set_apart(self, slots: list[int]) -> None:
        """These keep the prefixes that they have in common, but have none with any other."""
        keys, salt = dict(zip(self.slots, self._keys, strict=True)), b"%d " % self.version
        for slot in slots:
            self.remove(slot)
            self.add(slot, [salt + key for key in keys[slot]])


def _count_common(one: list[bytes], other: list[bytes]) -> int:
    return bisect_left(range(min(len(one), len(other))), True, key=lambda i: one[i] != other[i])
