"""Cuts a growing text at its first stop string, and never lets out text that may begin one."""

from collections.abc import Sequence


class StopScanner:
    def __init__(self, stops: Sequence[str]) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._held = ""

    def push(self, piece: str, *, armed: bool = True) -> str:
        """The text that is now safe to show. Only a stop that ends in an `armed` piece counts."""
        text, old = self._held + piece, len(self._held)
        found = [
            (start, len(stop), stop)
            for stop in self._stops
            if armed and (start := text.find(stop, max(0, old - len(stop) + 1))) >= 0
        ]
        if found:
            start, _, self.matched = min(found)
            self._held = ""
            return text[:start]
        safe = min((_first_unfinished(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _first_unfinished(text: str, stop: str) -> int:
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((start for start in starts if stop.startswith(text[start:])), len(text))
