"""Grammar-guided decoding with llguidance. Each sequence has its own matcher, which only the
tokens that it keeps advance."""

from collections.abc import Collection, Mapping
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np

from jaxmind.response_format import Grammar
from jaxmind.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer
    from llguidance._lib import JsonCompileOptions

# Given free whitespace, a model can fill its whole output with it.
_JSON_STYLE: "JsonCompileOptions" = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
}


class GrammarError(ValueError):
    """A fault of one request's grammar, which must not disturb the others."""


class Guide:
    """One sequence's way through its grammar."""

    def __init__(
        self, matcher: "LLMatcher", words: int, eos_ids: Collection[int], min_tokens: float
    ) -> None:
        self.matcher, self.words = matcher, words
        self._eos_ids, self._owed = eos_ids, min_tokens

    def advance(self, token: int) -> bool:
        """Take a sample. True if nothing may follow it."""
        self._owed -= 1
        self.check()
        if token in self._eos_ids:
            return True
        self.matcher.consume_token(token)
        self.check()
        return self.matcher.is_stopped()

    def check(self) -> None:
        if self.matcher.is_error():
            raise GrammarError(f"response_format cannot be followed: {self.matcher.get_error()}")

    def settle_eos(self, mask: np.ndarray) -> None:
        """The end waits for the grammar, and for `min_tokens` if there is any other way on."""
        for token in self._eos_ids:
            mask[token >> 5] &= ~np.uint32(1 << (token & 31))
        if self.matcher.is_accepting() and (self._owed <= 0 or not mask.any()):
            for token in self._eos_ids:
                mask[token >> 5] |= np.uint32(1 << (token & 31))


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab: int, eos_ids: Collection[int]) -> None:
        if not eos_ids:
            raise ValueError("response_format needs an end-of-sequence token: this model has none")
        self._eos_ids = eos_ids
        eos = tokenizer.eos_id if tokenizer.eos_id in eos_ids else min(eos_ids)
        self._vocabulary = _vocabulary(tokenizer, max(vocab, tokenizer.size), eos)
        self._compiled = lru_cache(maxsize=64)(self._compile)

    def guide(self, grammar: Grammar, min_tokens: float) -> Guide:
        words = -(-self._vocabulary.vocab_size // 32)
        return Guide(self._compiled(grammar).deep_copy(), words, self._eos_ids, min_tokens)

    def _compile(self, grammar: Grammar) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits, regex_to_lark

        try:
            if grammar.language == "json_schema":
                source = LLMatcher.grammar_from_json_schema(grammar.source, _JSON_STYLE)
            elif grammar.language == "regex":
                pattern = regex_to_lark(grammar.source, "d")  # Makes \d mean 0 to 9.
                source = LLMatcher.grammar_from_lark(f"start: /{pattern}/")
            else:
                source = LLMatcher.grammar_from_lark(grammar.source)
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(self._vocabulary, source, log_level=0, limits=limits)
        except ValueError as error:
            raise GrammarError(f"response_format is invalid: {error}") from None
        if matcher.is_error():
            raise GrammarError(f"response_format is invalid: {matcher.get_error().strip()}")
        return matcher


def fill_masks(guides: Mapping[int, Guide], masks: np.ndarray) -> None:
    """Set, in each guide's row, a bit for every token that may come next."""
    if not guides:
        return
    from llguidance.numpy import fill_next_token_bitmask_par

    # A tokenizer may have more tokens than the model has logits.
    words = next(iter(guides.values())).words
    wide = masks if words == masks.shape[1] else np.zeros((len(masks), words), np.int32)
    fill_next_token_bitmask_par(_threads(), [(g.matcher, row) for row, g in guides.items()], wide)
    if wide is not masks:
        masks[:] = wide[:, : masks.shape[1]]
    for row, guide in guides.items():
        guide.settle_eos(masks[row].view(np.uint32))


@cache
def _threads() -> "LLExecutor":
    from llguidance import LLExecutor

    return LLExecutor()


def _vocabulary(tokenizer: Tokenizer, size: int, eos: int | None) -> "LLTokenizer":
    try:
        from llguidance import LLTokenizer, TokenizerWrapper, hf
    except ImportError:
        raise ValueError("response_format needs llguidance: pip install llguidance") from None
    if not (pieces := tokenizer.sentencepiece):
        return hf.from_tokenizer(tokenizer.hf, size, eos)
    described = _Described(
        tokens=pieces.token_bytes + [b""] * (size - len(pieces.token_bytes)),
        special_token_ids=sorted(pieces.special_ids),
        eos_token_id=eos,
        bos_token_id=None,
        encode=pieces.encode_verbatim,
    )
    return LLTokenizer(TokenizerWrapper(described))


class _Described(SimpleNamespace):
    """A vocabulary as llguidance takes it: these attributes, and callable."""

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text)
