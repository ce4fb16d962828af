"""What comes before a grammar starts: the rest of a thought, its end tag, and blank lines.

The tag is matched as text, so it may be a special token, an added one, or several ordinary ones.
"""

from collections.abc import Iterable, Sequence

import numpy as np

MAX_BLANK = 4  # Characters between the tag and the answer. A model could fill its output with them.


class EndTag:
    """One tag's masks over one vocabulary, which all sequences share."""

    def __init__(self, tag: str, token_bytes: Sequence[bytes]) -> None:
        self.tag, self.token_bytes = tag.encode(), token_bytes
        size, last = len(token_bytes), self.tag[-1:]
        overrunning = [token for token, text in enumerate(token_bytes) if last in text[:-1]]
        # What may follow each beginning of the tag: any token that does not run into the answer.
        self.thought_masks: dict[bytes, np.ndarray] = {}
        for begun in (self.tag[:length] for length in range(len(self.tag))):
            rests = {t: (begun + token_bytes[t]).partition(self.tag)[2] for t in overrunning}
            banned = (token for token, rest in rests.items() if not _is_blank(rest, MAX_BLANK))
            self.thought_masks[begun] = _mask(range(size), size) & ~_mask(banned, size)
        blanks = [t for t, text in enumerate(token_bytes) if text and _is_blank(text, MAX_BLANK)]
        self.blank_masks = [
            _mask((token for token in blanks if len(token_bytes[token]) <= room), size)
            for room in range(MAX_BLANK + 1)
        ]

    def begun_in(self, text: bytes) -> bytes:
        """The longest beginning of the tag that the text ends with."""
        return next(begun for begun in reversed(self.thought_masks) if text.endswith(begun))


class Preamble:
    """One sequence's way from an open thought to its answer."""

    def __init__(self, end: EndTag, thought: str) -> None:
        self.is_thinking = True
        self._end, self._begun, self._room = end, end.begun_in(thought.encode()), MAX_BLANK

    def advance(self, token: int) -> None:
        text = self._end.token_bytes[token]
        if self.is_thinking:
            thought, tag, text = (self._begun + text).partition(self._end.tag)
            self.is_thinking, self._begun = not tag, self._end.begun_in(thought)
        self._room -= len(text)

    def mask(self) -> np.ndarray:
        """The tokens that would go on with it, as a bit for each."""
        if self.is_thinking:
            return self._end.thought_masks[self._begun]
        return self._end.blank_masks[self._room]


def _is_blank(text: bytes, room: int) -> bool:
    return len(text) <= room and not text.strip(b" \n")


def _mask(tokens: Iterable[int], size: int) -> np.ndarray:
    allowed = np.zeros(-(-size // 32) * 32, bool)
    allowed[np.fromiter(tokens, int)] = True
    return np.packbits(allowed, bitorder="little").view(np.uint32)
