"""Finds the few rows of a step that may have sampled a stop token, without a look at each."""

from collections import Counter

import numpy as np


class StopTokens:
    """The union of the stop tokens of all open sequences, which mostly have the same few."""

    def __init__(self) -> None:
        self._users: Counter[frozenset[int]] = Counter()
        self._is_stop: np.ndarray | None = None  # By token id. Made anew after a change.

    def add(self, tokens: frozenset[int]) -> None:
        if tokens not in self._users:
            self._is_stop = None
        self._users[tokens] += 1

    def remove(self, tokens: frozenset[int]) -> None:
        self._users[tokens] -= 1
        if not self._users[tokens]:
            del self._users[tokens]
            self._is_stop = None

    def candidate_rows(self, tokens: np.ndarray) -> list[int]:
        """The rows that hold any sequence's stop token, and so perhaps one of their own."""
        if self._is_stop is None:
            union = list(frozenset().union(*self._users))
            self._is_stop = np.zeros(max(union, default=0) + 2, bool)  # The last is for higher ids.
            self._is_stop[union] = True
        return np.flatnonzero(self._is_stop.take(tokens, mode="clip").any(axis=1)).tolist()
