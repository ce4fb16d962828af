"""Grammar-guided decoding with llguidance. Each sequence has its own matcher, which only the
tokens that it keeps advance."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np

from jaxmind.response_format import Grammar
from jaxmind.text.tokenizer import Tokenizer
from jaxmind.text.vocabulary import describe_vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher
    from llguidance._lib import JsonCompileOptions

# Given free whitespace, a model can fill its whole output with it.
_JSON_STYLE: "JsonCompileOptions" = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
}
# llguidance recurses along chains of definitions, and overflowing the stack kills the process.
# This holds the longest chain that a grammar of the largest size can spell.
_STACK_BYTES = 1 << 28
_starting_thread = threading.Lock()


class GrammarError(ValueError):
    """A fault of one request's grammar, which must not disturb the others."""


class Guide:
    """One sequence's way through its grammar."""

    def __init__(self, matcher: "LLMatcher", eos_ids: Collection[int], min_tokens: float) -> None:
        self.matcher, self.eos_ids, self._owed = matcher, eos_ids, min_tokens

    def advance(self, token: int) -> bool:
        """Take a sample. True if nothing may follow it."""
        self._owed -= 1
        is_end = token in self.eos_ids
        if is_end or not self.matcher.consume_token(token):
            self.check()
        return is_end or self.matcher.is_stopped()

    def check(self) -> None:
        if self.matcher.is_error():
            raise GrammarError(f"response_format cannot be followed: {_cause(self.matcher)}")

    def may_end(self, mask: np.ndarray) -> bool:
        """The end waits for the grammar, and for `min_tokens` if there is any other way on."""
        return self.matcher.is_accepting() and (self._owed <= 0 or not mask.any())


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab: int, eos_ids: Collection[int]) -> None:
        if not eos_ids:
            raise ValueError("response_format needs an end-of-sequence token: this model has none")
        self._eos_ids = eos_ids
        eos = next((token for token in eos_ids if token == tokenizer.eos_id), min(eos_ids))
        self._vocabulary = cache(partial(describe_vocabulary, tokenizer, vocab, eos))
        self._vocabulary(named=False)
        self._compiled = lru_cache(maxsize=64)(partial(_on_a_deep_stack, self._compile))

    def guide(self, grammar: Grammar, min_tokens: float) -> Guide:
        return Guide(self._compiled(grammar).deep_copy(), self._eos_ids, min_tokens)

    def _compile(self, grammar: Grammar) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits, regex_to_lark

        language, source = grammar
        try:
            if language == "json_schema":
                source = "{}" if source.strip() == "true" else source
                source = LLMatcher.grammar_from_json_schema(source, _JSON_STYLE)
            elif language == "regex":
                pattern = regex_to_lark(source, "d")  # Makes \d mean 0 to 9.
                source = LLMatcher.grammar_from_lark(f"start: /{pattern}/")
            else:
                source = LLMatcher.grammar_from_lark(source)
        except ValueError as error:
            raise GrammarError(f"response_format is invalid: {error}") from None
        match = partial(LLMatcher, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher = match(self._vocabulary(named=False), source)
        if "unknown special token" in matcher.get_error():  # Lark can name one, as in <think>.
            matcher = match(self._vocabulary(named=True), source)
        # The first mask is the costliest. Here it delays no other request, and copies share it.
        matcher.compute_bitmask()
        if matcher.is_error():
            raise GrammarError(f"response_format is invalid: {_cause(matcher)}")
        return matcher


def _cause(matcher: "LLMatcher") -> str:
    error = matcher.get_error().replace("<non-verbose/>", "").strip()
    if "NoExtension" in error:
        return "no output satisfies it"
    # The indented lines only quote the grammar, and point into it.
    return " ".join(line for line in error.splitlines() if line[:1].strip())


def _on_a_deep_stack(compile: Callable[[Grammar], "LLMatcher"], grammar: Grammar) -> "LLMatcher":
    result: Future[LLMatcher] = Future()

    def work() -> None:
        try:
            result.set_result(compile(grammar))
        except BaseException as error:
            result.set_exception(error)

    with _starting_thread:
        usual = threading.stack_size(_STACK_BYTES)  # Address space: only what is used is memory.
        try:
            threading.Thread(target=work, name="jaxmind-grammar").start()
        finally:
            threading.stack_size(usual)
    return result.result()
