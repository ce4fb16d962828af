"""Finds the first stop string in a growing text, and the text that may yet begin one."""

from collections.abc import Sequence


class StopScanner:
    def __init__(self, stops: Sequence[str]) -> None:
        self.matched: str | None = None
        self.safe = 0  # How many characters come before any stop, finished or not.
        self._stops = stops
        self._held = ""

    def push(self, piece: str, *, armed: bool = True) -> None:
        """Only a stop that ends in an `armed` piece counts."""
        text, old = self._held + piece, len(self._held)
        found = [
            (start, len(stop), stop)
            for stop in self._stops
            if armed and (start := text.find(stop, max(0, old - len(stop) + 1))) >= 0
        ]
        if found:
            safe, _, self.matched = min(found)
        else:
            safe = min((_first_unfinished(text, stop) for stop in self._stops), default=len(text))
        self.safe += safe
        self._held = text[safe:]


def _first_unfinished(text: str, stop: str) -> int:
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((start for start in starts if stop.startswith(text[start:])), len(text))
