"""Finds the few rows of a step that may have sampled a stop token, without a look at each."""

from collections import Counter

import numpy as np


class StopTokens:
    """The union of the stop tokens of all open sequences, which mostly have the same few."""

    def __init__(self) -> None:
        self._users: Counter[frozenset[int]] = Counter()
        self._union: np.ndarray | None = None

    def add(self, tokens: frozenset[int]) -> None:
        if tokens not in self._users:
            self._union = None
        self._users[tokens] += 1

    def remove(self, tokens: frozenset[int]) -> None:
        self._users[tokens] -= 1
        if not self._users[tokens]:
            del self._users[tokens]
            self._union = None

    def candidate_rows(self, tokens: np.ndarray) -> list[int]:
        """The rows that hold any sequence's stop token, and so perhaps one of their own."""
        if self._union is None:
            self._union = np.fromiter(frozenset().union(*self._users), np.int32)
        if not len(self._union):
            return []
        return np.flatnonzero(np.isin(tokens, self._union).any(axis=1)).tolist()
