"""The text and bytes of single tokens, and their offsets in a completion, for logprobs."""

import re
from functools import lru_cache

from jaxmind.text.detokenizer import Detokenizer
from jaxmind.text.tokenizer import Tokenizer

_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
# Byte-level BPE writes a visible byte as itself, and numbers the others from U+0100.
_UNPRINTABLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_UNPRINTABLE_BYTE_OF = {0x100 + i: byte for i, byte in enumerate(_UNPRINTABLE_BYTES)}


class TokenTexts:
    """Reads the vocabulary, since decoding one token would lose its leading space, and any part of
    a character."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self.tokenizer = tokenizer
        backend = tokenizer and tokenizer.backend
        self._byte_level = "ByteLevel" in repr(backend and backend.decoder)
        added = tokenizer.added_ids if tokenizer else {}
        special = tokenizer.special_ids if tokenizer else {}
        self._utf8 = {
            token: (
                text if self._byte_level or text in special else text.replace("▁", " ")
            ).encode()
            for text, token in added.items()
        }
        self._texts: dict[int, str] = {}
        self._byte_values: dict[int, tuple[int, ...]] = {}

    def utf8(self, token: int) -> bytes:
        """Empty for an id that the tokenizer lacks."""
        if token not in self._utf8:
            self._utf8[token] = self._look_up(token)
        return self._utf8[token]

    def text(self, token: int) -> str:
        """With OpenAI's notation for a part of a character, and vLLM's for a bare id."""
        if token not in self._texts:
            utf8 = self.utf8(token)
            try:
                self._texts[token] = utf8.decode() or f"token_id:{token}"
            except UnicodeDecodeError:
                self._texts[token] = "bytes:" + "".join(f"\\x{byte:02x}" for byte in utf8)
        return self._texts[token]

    def byte_values(self, token: int) -> tuple[int, ...]:
        """One shared tuple. A list for each of a million logprobs would cause long pauses in the
        garbage collector, which stop every thread."""
        if token not in self._byte_values:
            self._byte_values[token] = tuple(self.utf8(token))
        return self._byte_values[token]

    def _look_up(self, token: int) -> bytes:
        if not self.tokenizer or token >= self.tokenizer.size:
            return b""
        piece = self.tokenizer.hf.convert_ids_to_tokens(token) or ""
        if self._byte_level:
            try:
                return piece.translate(_UNPRINTABLE_BYTE_OF).encode("latin-1")
            except UnicodeEncodeError:  # Not in the byte alphabet, so it is literal text.
                return piece.encode()
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()


token_texts_for = lru_cache(maxsize=4)(TokenTexts)


class OffsetTracker:
    """Follows tokens through their text, which begins at `start` and comes after `context`."""

    def __init__(self, token_texts: TokenTexts, context: list[int], start: int = 0) -> None:
        self._token_texts, self._end = token_texts, start
        self._detokenizer = token_texts.tokenizer and Detokenizer(
            token_texts.tokenizer.decode, context
        )

    def offsets(self, tokens: list[int], echoed: str = "") -> list[int]:
        """Where each token begins. A special token has a width only if `echoed` contains it."""
        offsets = []
        for token in tokens:
            token_text, start = self._token_texts.utf8(token).decode(errors="replace"), self._end
            piece = self._detokenizer.push([token]) if self._detokenizer else ""
            if not piece and echoed.startswith(token_text, start):
                piece = token_text
            self._end += len(piece)
            # A piece may open with earlier tokens' bytes that never made a character.
            offsets.append(max(start, self._end - len(token_text)))
        return offsets
