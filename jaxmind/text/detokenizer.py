"""Decodes a completion piece by piece. However it is cut, the pieces join to the same text."""

from collections.abc import Callable

_BROKEN = "\ufffd"
_MAX_UNFINISHED_BYTES = 3
_MAX_CONTEXT = 16


class Detokenizer:
    """Decodes new tokens behind a few old ones, since a token's text depends on its neighbours:
    SentencePiece drops a leading space, and one character may span several tokens."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: list[int]) -> None:
        self._decode = decode
        self._context: list[int] = []
        self._fresh: list[int] = []  # Tokens since the text last ended on a whole character.
        self._given = ""  # The part of their joint text that is not news.
        self._settle(prompt)

    def push(self, tokens: list[int]) -> str:
        """The text that these tokens make certain."""
        if len(tokens) > 1:
            text = self._decode(self._context + self._fresh + tokens)
            if _BROKEN in text or not text.startswith(self._given):
                return "".join(self.push([token]) for token in tokens)
        self._fresh += tokens
        return self._advance(final=False)

    def flush(self) -> str:
        """Whatever was held back for bytes that will not come."""
        return self._advance(final=True) if self._fresh else ""

    def _advance(self, *, final: bool) -> str:
        text = self._decode(self._context + self._fresh)
        unsure = 0 if final else min(len(text) - len(text.rstrip(_BROKEN)), _MAX_UNFINISHED_BYTES)
        if not text.startswith(self._given):
            # Byte fallback breaks a whole run of bytes, the context's too, if its end is broken.
            if unsure and len(self._fresh) <= _MAX_UNFINISHED_BYTES:
                return ""
            if self._context:
                self._context, self._given = [], ""
                return self._advance(final=final)
        news = text[len(self._given) : len(text) - unsure]
        self._given += news
        if news and not unsure:
            self._settle(self._context + self._fresh)
        return news

    def _settle(self, tokens: list[int]) -> None:
        """Keep as context the shortest tail of `tokens` that decodes to whole characters."""
        self._context, self._fresh, self._given = [], [], ""
        for size in range(1, min(len(tokens), _MAX_CONTEXT) + 1):
            text = self._decode(tokens[-size:])
            if text and not text.endswith(_BROKEN):
                self._context, self._given = tokens[-size:], text
                return
        # What decodes to nothing may yet be the one leading space that SentencePiece drops.
        if not self._decode(tail := tokens[-_MAX_CONTEXT:]):
            self._context = tail
