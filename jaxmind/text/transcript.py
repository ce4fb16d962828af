"""The text of a growing completion, up to its first stop string.

There are two texts: the *shown* one, which the caller gets, and the *full* one, which also has the
special tokens that `decode` leaves out. A stop counts if it is in either.
For parsing, the shown text also comes *marked*: with a character in place of each hidden tag.
"""

import copy
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jaxmind.text.detokenizer import Detokenizer
from jaxmind.text.replies.parser import ReplyParser, without_marks
from jaxmind.text.stops import StopScanner


class _Run(NamedTuple):
    """Tokens whose text arrived together."""

    pushed: int  # The number of tokens up to the run's end.
    shown: str
    full: str  # Differs from `shown` only for a special token that is left out.


class Transcript:
    def __init__(
        self,
        decode: Callable[[list[int]], str],
        prompt: list[int],
        stops: Sequence[str],
        special_tokens: Mapping[int, str],
        marks: Mapping[str, str] = {},
        spared: ReplyParser | None = None,
    ) -> None:
        """`marks` has the character for each tag. With `spared`, which follows the reply, stops
        count only once its answer has begun."""
        self._marks, self._spared = marks, spared
        self._detokenizer = Detokenizer(decode, prompt)
        self._stops, self._special_tokens = stops, special_tokens
        self._is_in_a_stop: dict[str, bool] = {}  # For each special token seen so far.
        self.has_stops = bool(stops)
        self.pushed = 0
        self.stop: str | None = None  # The stop string that has ended the text.
        self.overhang = ""  # Released text that comes after that of the `cleared` tokens.
        self._released: list[str] = []  # Waiting for `take`.
        self.marked = ""  # The marked form of what `take` returned last.
        # One scanner serves for both texts until a hidden token makes them differ.
        self._shown = self._full = StopScanner(stops)
        self._held_runs: deque[_Run] = deque()  # Runs that may yet be part of a stop.
        # The cleared tokens, and the characters that they take up in each text.
        self._cleared = self._cleared_shown = self._cleared_full = 0

    @property
    def cleared(self) -> int:
        """How many tokens are sure to have no part in a stop string."""
        return self._cleared if self.has_stops else self.pushed

    def push(self, tokens: list[int], *, armed: bool = True) -> None:
        """Only a stop that ends in an `armed` token counts."""
        if not self.has_stops:
            self._release_all(tokens)
            self.pushed += len(tokens)
            return
        for token in tokens:
            special_text = self._start_token(token, armed)
            piece = self._detokenizer.push([token])
            self.pushed += 1
            self._scan(_Run(self.pushed, piece, piece or special_text), armed)

    def push_stop_token(self, token: int) -> None:
        """A stop token adds no text, but a special one may complete a stop string."""
        if self.has_stops:
            self._scan(_Run(self.pushed, "", self._start_token(token, armed=True)), armed=True)

    def close(self) -> None:
        """Release what was held back for a stop, or for bytes, that will not come."""
        if self.stop is None:
            self._release(math.inf, math.inf)
            self._released.append(self._detokenizer.flush())
            self._cleared = self.pushed

    def release_stop(self, stop_token: int | None) -> None:
        """After `close`, add the stop string or the stop token that has ended the text."""
        if self.stop is not None:
            self._released.append(self.stop)
        elif stop_token is not None:
            self._released.append(self._detokenizer.push([stop_token]) + self._detokenizer.flush())

    def spelling(self, token: int | None) -> str:
        """The text of a special token, and "" for anything else."""
        return "" if token is None else self._special_tokens.get(token, "")

    def take(self) -> str:
        """The text released since the last call."""
        self.marked, self._released = "".join(self._released), []
        return without_marks(self.marked) if self._marks else self.marked

    def _release_all(self, tokens: list[int]) -> None:
        start = 0
        for index, token in enumerate(tokens if self._marks else ()):
            if mark := self._marks.get(self.spelling(token)):
                if start < index:
                    self._released.append(self._detokenizer.push(tokens[start:index]))
                # A budget may cut a character short. It belongs before the tag.
                self._released.append(self._detokenizer.flush())
                self._released.append(self._detokenizer.push([token]) or mark)
                start = index + 1
        if start < len(tokens):
            self._released.append(self._detokenizer.push(tokens[start:]))

    def _mark_of(self, run: _Run) -> str:
        return "" if run.shown else self._marks.get(run.full, "")

    def _start_token(self, token: int, armed: bool) -> str:
        """The token's text if it is special, and otherwise "". If it is a tag, or may be part
        of a stop, any unfinished character before it is flushed first, to stay on its own side."""
        if not (special_text := self._special_tokens.get(token, "")):
            return ""
        if special_text not in self._is_in_a_stop:
            self._is_in_a_stop[special_text] = any(special_text in stop for stop in self._stops)
        if self._is_in_a_stop[special_text] or special_text in self._marks:
            broken = self._detokenizer.flush()
            self._scan(_Run(self.pushed, broken, broken), armed)
        return special_text

    def _scan(self, run: _Run, armed: bool) -> None:
        if not run.full or self.stop is not None:
            return
        if run.shown != run.full and self._full is self._shown:
            self._full = copy.copy(self._shown)
        shown, full = self._shown, self._full
        self._held_runs.append(run)
        if (reply := self._spared) and not reply.is_answering:
            reply.push(run.shown + self._mark_of(run))
            armed &= reply.is_answering
            if reply.has_thought and not reply.is_answering:
                shown.skip(run.shown)
                if full is not shown:
                    full.skip(run.full)
                self._release(shown.safe, full.safe)
                return
        shown.push(run.shown, armed=armed)
        if full is not shown:
            full.push(run.full, armed=armed)

        if not (shown.matched or full.matched):
            self._release(shown.safe, full.safe)
            return
        # The text ends here, so a scanner without a match no longer holds anything back.
        self._release(
            shown.safe if shown.matched else math.inf, full.safe if full.matched else math.inf
        )
        # If both have matched, the stop is the one at which the released text ends.
        cut_as_shown = shown.matched and shown.safe == self._cleared_shown + len(self.overhang)
        self.stop = shown.matched if cut_as_shown else full.matched

    def _release(self, safe_shown: float, safe_full: float) -> None:
        """Release what lies before `safe_shown` in the shown text and `safe_full` in the full."""
        while self._held_runs:
            run = self._held_runs[0]
            shown_room = safe_shown - self._cleared_shown
            full_room = safe_full - self._cleared_full
            end = int(min(shown_room, full_room, len(run.shown)))
            self._released.append(run.shown[len(self.overhang) : end])
            if shown_room < len(run.shown) or full_room < len(run.full):
                self.overhang = run.shown[:end]
                return
            self._released.append(self._mark_of(self._held_runs.popleft()))
            self._cleared, self.overhang = run.pushed, ""
            self._cleared_shown += len(run.shown)
            self._cleared_full += len(run.full)
