"""Decodes a completion piece by piece. However it is cut, the pieces join to the same text.

Only a short window of tokens is decoded again, so the work is linear in the number of tokens.
"""

from collections.abc import Callable

_BROKEN = "\ufffd"  # What `decode` gives for bytes that are not, or not yet, a character.
_MAX_UNFINISHED_BYTES = 3
_MAX_CONTEXT = 16
# Decoding a few old tokens again is cheaper than a further call to find a shorter context.
_MAX_UNTRIMMED_CONTEXT = 8
# A longer run of pending tokens is cut down to its two ends. The head holds one character of up
# to 4 bytes. The tail holds the three characters that may be held back, and the one before them.
_MAX_PENDING, _PENDING_HEAD, _PENDING_TAIL = 24, 4, 12


class Detokenizer:
    """Decodes new tokens behind a few old ones, since a token's text depends on its neighbours:
    SentencePiece drops a leading space, and one character may span several tokens."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: list[int]) -> None:
        self._decode = decode
        self._context: list[int] = []  # Old tokens, whose text ends on a whole character.
        self._pending: list[int] = []  # The tokens after those.
        self._emitted = ""  # The start of the text of both lists, which must not go out again.
        self._restart_after(prompt)

    def push(self, tokens: list[int]) -> str:
        """The text that these tokens make certain."""
        window = self._context + self._pending + tokens
        text = self._decode(window)
        is_clean = _BROKEN not in text and text.startswith(self._emitted)
        if is_clean and (piece := text[len(self._emitted) :]):
            if len(window) > _MAX_UNTRIMMED_CONTEXT:
                self._restart_after(window)
            else:
                self._context, self._pending, self._emitted = window, [], text
            return piece
        if not is_clean and len(tokens) > 1:
            return "".join(self.push([token]) for token in tokens)
        self._pending += tokens
        piece = self._emit(text, final=False)
        if len(self._pending) > _MAX_PENDING:
            self._shorten_pending()
        return piece

    def flush(self) -> str:
        """Whatever was held back for bytes that will not come."""
        return self._emit(self._decode_window(), final=True) if self._pending else ""

    def _decode_window(self) -> str:
        return self._decode(self._context + self._pending)

    def _emit(self, text: str, *, final: bool) -> str:
        """The new part of the window's `text`, less an end that more bytes could still repair."""
        held = 0 if final else min(len(text) - len(text.rstrip(_BROKEN)), _MAX_UNFINISHED_BYTES)
        if not text.startswith(self._emitted):
            # Byte fallback breaks a whole run of bytes, the context's too, if its end is broken.
            if held and len(self._pending) <= _MAX_UNFINISHED_BYTES:
                return ""
            if self._context:
                self._context, self._emitted = [], ""
                return self._emit(self._decode_window(), final=final)
        piece = text[len(self._emitted) : len(text) - held]
        self._emitted += piece
        if piece and not held:
            self._restart_after(self._context + self._pending)
        return piece

    def _shorten_pending(self) -> None:
        """Keep the window short while tokens have no text, or never end on a whole character."""
        # Twice, because SentencePiece's space alone also decodes to nothing.
        textless = {token for token in set(self._pending) if not self._decode([token, token])}
        self._pending = pending = [token for token in self._pending if token not in textless]
        if len(pending) > _PENDING_HEAD + _PENDING_TAIL:
            held = max(0, len(self._decode_window()) - len(self._emitted))
            # The head stays because, under byte fallback, one bad byte spoils the rest of its run.
            self._pending = pending[:_PENDING_HEAD] + pending[-_PENDING_TAIL:]
            text = self._decode_window()
            self._emitted = text[: len(text) - held]

    def _restart_after(self, tokens: list[int]) -> None:
        """Keep as context the shortest tail of `tokens` that decodes to whole characters."""
        self._context, self._pending, self._emitted = [], [], ""
        for size in range(1, min(len(tokens), _MAX_CONTEXT) + 1):
            text = self._decode(tokens[-size:])
            if text and not text.endswith(_BROKEN):
                self._context, self._emitted = tokens[-size:], text
                return
        # What decodes to nothing may yet be the one leading space that SentencePiece drops.
        if not self._decode(tail := tokens[-_MAX_CONTEXT:]):
            self._context = tail
