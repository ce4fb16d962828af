"""Finds the first stop string in a growing text, and the text that may yet begin one.

Each stop is matched by the Knuth-Morris-Pratt algorithm, so no text is read twice and the cost of
a character does not depend on the stop's length.
"""

from array import array
from collections.abc import Sequence


class StopScanner:
    """A shallow copy scans on independently of the original."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.matched: str | None = None
        self.safe = 0  # How many characters come before any stop, finished or not.
        self._stops = stops
        self._length = 0  # Of the text so far.
        # For each stop that has begun, how many of its characters the text ends with.
        self._partial: dict[str, int] = {}
        self._matchers: dict[str, _Matcher] = {}  # Made when a stop first begins.

    def push(self, piece: str, *, armed: bool = True) -> None:
        """Only a stop that ends in an `armed` piece counts."""
        partial, found = {}, []
        for stop in self._stops:
            if stop not in self._partial and stop[0] not in piece:
                continue
            if stop not in self._matchers:
                self._matchers[stop] = _Matcher(stop)
            size, end = self._matchers[stop].advance(self._partial.get(stop, 0), piece)
            if size:
                partial[stop] = size
            if armed and end is not None:
                found.append((self._length + end - len(stop), len(stop), stop))
        self._partial = partial
        self._length += len(piece)
        if found:
            self.safe, _, self.matched = min(found)  # The earliest, and of those the shortest.
        else:
            self.safe = self._length - max(partial.values(), default=0)

    def skip(self, piece: str) -> None:
        """Pass over text that can be no part of a stop."""
        self._partial = {}
        self.safe = self._length = self._length + len(piece)


class _Matcher:
    def __init__(self, stop: str) -> None:
        self._stop = stop
        # Entry n is the length of the longest shorter prefix that stop[:n] ends with. The table
        # grows only as far as the text has matched.
        self._fallbacks = array("i", [0, 0])

    def advance(self, size: int, piece: str) -> tuple[int, int | None]:
        """Extend a partial match of `size` characters by `piece`. Returns its new size, and the
        offset in `piece` just past the first whole match, if there is one."""
        stop, first_end = self._stop, None
        if size + len(piece) < len(stop) and stop.startswith(piece, size):
            return size + len(piece), None
        for end, character in enumerate(piece, 1):
            size = self._step(size, character)
            if size == len(stop):
                first_end = first_end or end
                size = self._fallback(size)
        return size, first_end

    def _step(self, size: int, character: str) -> int:
        while self._stop[size] != character:
            if not size:
                return 0
            size = self._fallback(size)
        return size + 1

    def _fallback(self, size: int) -> int:
        table = self._fallbacks
        while len(table) <= size:
            table.append(self._step(table[-1], self._stop[len(table) - 1]))
        return table[size]
