"""The preamble is the output before a grammar starts: the rest of a thought, its end tag, and blank
lines.

The tag is matched as text, so it may be a special token, an added one, or several ordinary ones.
"""

from collections.abc import Iterable, Sequence

import numpy as np

# The most whitespace characters between the tag and the answer. Without a limit, a model could fill
# its output with them.
MAX_BLANK = 4


class EndTag:
    """The token masks for one end tag and one vocabulary. All sequences share them."""

    def __init__(self, tag: str, token_bytes: Sequence[bytes]) -> None:
        self.tag, self.token_bytes = tag.encode(), token_bytes
        size, last = len(token_bytes), self.tag[-1:]
        overrunning = [token for token, text in enumerate(token_bytes) if last in text[:-1]]
        # A mask for each prefix of the tag that the thought may currently end with. It bans the
        # tokens that would complete the tag and go on into the answer, unchecked by the grammar.
        self.thought_masks: dict[bytes, np.ndarray] = {}
        for length in range(len(self.tag)):
            prefix, banned = self.tag[:length], []
            for token in overrunning:
                _, _, after_tag = (prefix + token_bytes[token]).partition(self.tag)
                if not _is_blank(after_tag, MAX_BLANK):
                    banned.append(token)
            self.thought_masks[prefix] = _mask(range(size), size) & ~_mask(banned, size)
        blanks = [t for t, text in enumerate(token_bytes) if text and _is_blank(text, MAX_BLANK)]
        self.blank_masks = [
            _mask((token for token in blanks if len(token_bytes[token]) <= max_len), size)
            for max_len in range(MAX_BLANK + 1)
        ]

    def prefix_at_end_of(self, text: bytes) -> bytes:
        """The longest incomplete prefix of the tag that `text` ends with. It may be empty."""
        return next(prefix for prefix in reversed(self.thought_masks) if text.endswith(prefix))


class Preamble:
    """Tracks one sequence's progress from an open thought to the start of its answer."""

    def __init__(self, end_tag: EndTag, thought: str) -> None:
        self.is_thinking = True
        self._end_tag = end_tag
        self._tag_prefix = end_tag.prefix_at_end_of(thought.encode())
        self._blanks_left = MAX_BLANK

    def advance(self, token: int) -> None:
        text = self._end_tag.token_bytes[token]
        if self.is_thinking:
            thought, tag, text = (self._tag_prefix + text).partition(self._end_tag.tag)
            self.is_thinking = not tag
            self._tag_prefix = self._end_tag.prefix_at_end_of(thought)
        self._blanks_left -= len(text)

    def mask(self) -> np.ndarray:
        """A bitmask of the tokens that continue the preamble."""
        if self.is_thinking:
            return self._end_tag.thought_masks[self._tag_prefix]
        return self._end_tag.blank_masks[self._blanks_left]


def _is_blank(text: bytes, max_len: int) -> bool:
    return len(text) <= max_len and not text.strip(b" \n")


def _mask(tokens: Iterable[int], size: int) -> np.ndarray:
    num_words = (size + 31) // 32
    allowed = np.zeros(num_words * 32, bool)
    allowed[np.fromiter(tokens, int)] = True
    return np.packbits(allowed, bitorder="little").view(np.uint32)
