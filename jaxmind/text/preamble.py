"""The preamble is the output before a grammar starts: a thought, its tags, and blank lines.

A tag is matched as text, so it may be a special token, an added one, or several ordinary ones.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

# The most whitespace characters between the tag and the answer. Without a limit, a model could fill
# its output with them.
MAX_BLANK = 4


class ThoughtMasks:
    """The token masks for one pair of tags and one vocabulary. All sequences share them."""

    def __init__(
        self, opening_tag: str, end_tag: str, token_bytes: Sequence[bytes], *, on_own_line: bool
    ) -> None:
        """A model that knows the end tag only `on_own_line` may not heed it anywhere else."""
        self.opening_tag, self.tag = opening_tag.encode(), end_tag.encode()
        self.token_bytes = token_bytes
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
            self.thought_masks[prefix] = token_mask(range(size), size) & ~token_mask(banned, size)
        blanks = [t for t, text in enumerate(token_bytes) if text and _is_blank(text, MAX_BLANK)]
        self.blank_masks = [
            token_mask((token for token in blanks if len(token_bytes[token]) <= max_len), size)
            for max_len in range(MAX_BLANK + 1)
        ]
        self.opening_masks = _spelling_masks(self.opening_tag, token_bytes)
        self.closing_masks = _spelling_masks(self.tag, token_bytes)
        self.line_break_mask = _spelling_masks(b"\n", token_bytes)[b""] if on_own_line else None

    def prefix_at_end_of(self, text: bytes) -> bytes:
        """The longest incomplete prefix of the tag that `text` ends with. It may be empty."""
        return next(prefix for prefix in reversed(self.thought_masks) if text.endswith(prefix))


class Preamble:
    """Tracks one sequence's progress through a thought to the start of its answer."""

    def __init__(self, masks: ThoughtMasks, thought: str | None, budget: int | None = None) -> None:
        """`thought` is the part that is in the prompt, or None if the model has yet to open it."""
        self._masks = masks
        self._opened = b"" if thought is None else None  # What there is of the opening tag.
        self._is_open = thought is not None
        self._tag_prefix = masks.prefix_at_end_of((thought or "").encode())
        self._is_mid_line = not (thought or "").endswith("\n")
        self._tokens_left = math.inf if budget is None else budget
        self._blanks_left = MAX_BLANK

    @property
    def is_thinking(self) -> bool:
        """From the first part of the opening tag to the last of the end tag."""
        return self._is_open or bool(self._opened)

    @property
    def must_close(self) -> bool:
        return self._is_open and self._tokens_left <= 0

    def is_opened_by(self, token: int) -> bool:
        text = self._masks.token_bytes[token]
        return self._opened == b"" and text.startswith(self._masks.opening_tag)

    def advance(self, token: int) -> None:
        text, opening_tag = self._masks.token_bytes[token], self._masks.opening_tag
        self._is_mid_line = not text.endswith(b"\n")
        if self._opened is None:
            self._tokens_left -= 1
        else:
            begun = (self._opened + text).lstrip()
            self._is_open = begun.startswith(opening_tag)
            is_undecided = not self._is_open and opening_tag.startswith(begun)
            self._opened, text = begun if is_undecided else None, begun[len(opening_tag) :]
        if self._is_open:
            thought, tag, text = (self._tag_prefix + text).partition(self._masks.tag)
            self._is_open = not tag
            self._tag_prefix = self._masks.prefix_at_end_of(thought)
        self._blanks_left -= len(text)

    def mask(self) -> np.ndarray:
        """A bitmask of the tokens that continue the preamble."""
        if self._opened is not None:
            return self._masks.opening_masks[self._opened]
        if self.must_close:
            line_break = self._masks.line_break_mask
            if line_break is not None and self._is_mid_line and not self._tag_prefix:
                return line_break
            return self._masks.closing_masks[self._tag_prefix]
        if self._is_open:
            return self._masks.thought_masks[self._tag_prefix]
        return self._masks.blank_masks[self._blanks_left]


def _spelling_masks(tag: bytes, token_bytes: Sequence[bytes]) -> dict[bytes, np.ndarray]:
    """For each incomplete prefix of the tag, a mask of the longest token that continues it."""
    parts = {text: token for token, text in enumerate(token_bytes) if text and text in tag}
    masks = {}
    for length in range(len(tag)):
        rest = tag[length:]
        longest = max(filter(rest.startswith, parts), key=len, default=None)
        masks[tag[:length]] = token_mask([parts[longest]] if longest else [], len(token_bytes))
    return masks


def _is_blank(text: bytes, max_len: int) -> bool:
    return len(text) <= max_len and not text.strip(b" \n")


def token_mask(tokens: Iterable[int], size: int) -> np.ndarray:
    num_words = (size + 31) // 32
    allowed = np.zeros(num_words * 32, bool)
    allowed[np.fromiter(tokens, int)] = True
    return np.packbits(allowed, bitorder="little").view(np.uint32)
