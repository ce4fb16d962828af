"""The text of a growing completion, up to its first stop string."""

from collections import deque
from collections.abc import Callable, Sequence

from jaxmind.text.detokenizer import Detokenizer
from jaxmind.text.stops import StopScanner


class Transcript:
    def __init__(
        self, decode: Callable[[list[int]], str], prompt: list[int], stops: Sequence[str]
    ) -> None:
        self._detokenizer, self._scanner = Detokenizer(decode, prompt), StopScanner(stops)
        self.has_stops = bool(stops)
        self.pushed = 0
        self._untaken: list[str] = []
        # Tokens that may yet be part of a stop, and where each run's text ends.
        self._doubtful: deque[tuple[int, int]] = deque()
        self._cleared = self._decoded_chars = self._released_chars = 0

    @property
    def stop(self) -> str | None:
        """The stop string that has ended the text."""
        return self._scanner.matched

    @property
    def cleared(self) -> int:
        """How many tokens are sure to have no part in a stop string."""
        return self._cleared if self.has_stops else self.pushed

    def push(self, tokens: list[int], *, armed: bool = True) -> None:
        piece = self._detokenizer.push(tokens)
        self.pushed += len(tokens)
        released = self._scanner.push(piece, armed=armed)
        self._untaken.append(released)
        if self.has_stops and piece:
            self._decoded_chars += len(piece)
            self._released_chars += len(released)
            self._doubtful.append((self.pushed, self._decoded_chars))
            while self._doubtful and self._doubtful[0][1] <= self._released_chars:
                self._cleared, _ = self._doubtful.popleft()

    def close(self) -> None:
        """Release what was held back for a stop, or for bytes, that will not come."""
        if self.stop is None:
            self._untaken += [self._scanner.flush(), self._detokenizer.flush()]
            self._cleared = self.pushed

    def take(self) -> str:
        """The text released since the last call."""
        text, self._untaken = "".join(self._untaken), []
        return text
