"""The text of a growing completion, up to its first stop string.

A stop counts if it is in the text as shown, or in the text with its special tokens spelled out.
"""

import copy
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jaxmind.text.detokenizer import Detokenizer
from jaxmind.text.stops import StopScanner


class _Run(NamedTuple):
    """Tokens whose text arrived together."""

    pushed: int  # The number of tokens up to the run's end.
    shown: str
    spelled: str  # The same, except for a special token that is not shown.


class Transcript:
    def __init__(
        self,
        decode: Callable[[list[int]], str],
        prompt: list[int],
        stops: Sequence[str],
        special_tokens: Mapping[int, str],
    ) -> None:
        self._detokenizer = Detokenizer(decode, prompt)
        self._stops, self._special_tokens = stops, special_tokens
        self._is_in_a_stop: dict[str, bool] = {}  # For each special token seen so far.
        self.has_stops = bool(stops)
        self.pushed = 0
        self.stop: str | None = None  # The stop string that has ended the text.
        self.overhang = ""  # Text that has been released from the first token not cleared.
        self._untaken: list[str] = []
        # One scanner serves for both texts until a hidden token makes them differ.
        self._shown = self._spelled = StopScanner(stops)
        self._doubtful: deque[_Run] = deque()  # Runs that may yet be part of a stop.
        self._cleared = self._cleared_shown = self._cleared_spelled = 0

    @property
    def cleared(self) -> int:
        """How many tokens are sure to have no part in a stop string."""
        return self._cleared if self.has_stops else self.pushed

    def push(self, tokens: list[int], *, armed: bool = True) -> None:
        """Only a stop that ends in an `armed` token counts."""
        if not self.has_stops:
            self._untaken.append(self._detokenizer.push(tokens))
            self.pushed += len(tokens)
            return
        for token in tokens:
            spelling = self._begin(token, armed)
            piece = self._detokenizer.push([token])
            self.pushed += 1
            self._scan(_Run(self.pushed, piece, piece or spelling), armed)

    def push_stop_token(self, token: int) -> None:
        """It is no part of the text, but a special one may complete a stop that began there."""
        if self.has_stops:
            self._scan(_Run(self.pushed, "", self._begin(token, armed=True)), armed=True)

    def close(self) -> None:
        """Release what was held back for a stop, or for bytes, that will not come."""
        if self.stop is None:
            self._release(math.inf, math.inf)
            self._untaken.append(self._detokenizer.flush())
            self._cleared = self.pushed

    def take(self) -> str:
        """The text released since the last call."""
        text, self._untaken = "".join(self._untaken), []
        return text

    def _begin(self, token: int, armed: bool) -> str:
        """The token's spelling, if it is special. Broken bytes before a stop are still text."""
        if not (spelling := self._special_tokens.get(token, "")):
            return ""
        if spelling not in self._is_in_a_stop:
            self._is_in_a_stop[spelling] = any(spelling in stop for stop in self._stops)
        if self._is_in_a_stop[spelling]:
            broken = self._detokenizer.flush()
            self._scan(_Run(self.pushed, broken, broken), armed)
        return spelling

    def _scan(self, run: _Run, armed: bool) -> None:
        if not run.spelled or self.stop is not None:
            return
        if run.shown != run.spelled and self._spelled is self._shown:
            self._spelled = copy.copy(self._shown)
        shown, spelled = self._shown, self._spelled
        self._doubtful.append(run)
        shown.push(run.shown, armed=armed)
        if spelled is not shown:
            spelled.push(run.spelled, armed=armed)

        if not (shown.matched or spelled.matched):
            self._release(shown.safe, spelled.safe)
            return
        # What the other scanner holds back can no longer become a stop.
        self._release(*(each.safe if each.matched else math.inf for each in (shown, spelled)))
        cut_as_shown = shown.matched and shown.safe == self._cleared_shown + len(self.overhang)
        self.stop = shown.matched if cut_as_shown else spelled.matched

    def _release(self, safe_shown: float, safe_spelled: float) -> None:
        """Let out the text that lies within the first so many characters of both texts."""
        while self._doubtful:
            run = self._doubtful[0]
            room = safe_shown - self._cleared_shown
            spelled_room = safe_spelled - self._cleared_spelled
            end = int(min(room, spelled_room, len(run.shown)))
            self._untaken.append(run.shown[len(self.overhang) : end])
            if room < len(run.shown) or spelled_room < len(run.spelled):
                self.overhang = run.shown[:end]
                return
            self._doubtful.popleft()
            self._cleared, self.overhang = run.pushed, ""
            self._cleared_shown += len(run.shown)
            self._cleared_spelled += len(run.spelled)
