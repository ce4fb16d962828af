"""Gives each trajectory a random stream of its own.

Tunix sends one seed with every call. A group is a repeated prompt, or one call for each trajectory,
and nothing tells its members apart. So the n-th request for a prompt takes that prompt's n-th
stream: a group draws the same completions however it is cut into calls, and in whatever order.
"""

import threading
from collections import Counter

import numpy as np
import xxhash


class Streams:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._round = 0
        self._taken: Counter[int] = Counter()

    def take(self, seed: int, prompt: np.ndarray) -> tuple[int, int]:
        """A seed and a stream of it, which no other request has had."""
        with self._lock:
            mixed = xxhash.xxh3_64_intdigest(f"{seed} {self._round} ".encode() + prompt.tobytes())
            self._taken[mixed] += 1
            return mixed, self._taken[mixed] - 1

    def start_round(self) -> None:
        """All prompts get new streams, so the counts need not outlast a training step."""
        with self._lock:
            self._round += 1
            self._taken.clear()
