"""Where one sequence stands in its grammar, or in its budget for thinking."""

import copy
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxmind.errors import GrammarError
from jaxmind.text.harmony.preamble import HarmonyPreamble
from jaxmind.text.preamble import Preamble
from jaxmind.text.schema.check import SchemaCheck

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class CompiledGrammar(NamedTuple):
    matcher: "LLMatcher"  # At the start. Only copies advance.
    vocabulary: "LLTokenizer"
    check: SchemaCheck | None  # For what the matcher cannot enforce.
    field: str  # The request's field that an error should name.
    value_checks: Mapping[str, SchemaCheck]  # Like `check`, for the captures of these rules.


class BudgetGuide:
    """For a sequence without a grammar. It allows every token, except while it closes a thought."""

    field = "thinking_token_budget"

    def __init__(self, preamble: Preamble | HarmonyPreamble, vocab: int) -> None:
        self.preamble, self.vocab = preamble, vocab

    def advance(self, token: int) -> bool:
        self.preamble.advance(token)
        return False


class Guide:
    def __init__(
        self,
        grammar: CompiledGrammar,
        eos_ids: Collection[int],
        min_tokens: float,
        preamble: Preamble | HarmonyPreamble | None,
    ) -> None:
        self._grammar, self.matcher = grammar, grammar.matcher.deep_copy()
        self.eos_ids, self._min_tokens = eos_ids, min_tokens
        self.preamble = preamble  # None once the answer has begun.
        self._fresh_preamble, self._preamble_len = copy.copy(preamble), 0
        self._answer: list[int] = []

    @property
    def vocab(self) -> int:
        return self._grammar.vocabulary.vocab_size

    @property
    def field(self) -> str:
        return self._grammar.field

    @property
    def is_thinking(self) -> bool:
        return self.preamble is not None and self.preamble.is_thinking

    def advance(self, token: int) -> bool:
        """Take a sample. True if nothing may follow it."""
        if token in self.eos_ids:
            self.check()
            return True
        if self.preamble and (
            self.is_thinking
            or self.preamble.is_opened_by(token)
            or not self.matcher.validate_tokens([token])
        ):
            self.preamble.advance(token)
            self._preamble_len += 1
            return False
        self.preamble = None
        self._answer.append(token)
        if not self.matcher.consume_token(token):
            self.check()
        return self.matcher.is_stopped()

    def replayed(self, tokens: list[int]) -> "Guide":
        """A guide that has taken these samples and no others."""
        preamble = copy.copy(self._fresh_preamble)
        guide = Guide(self._grammar, self.eos_ids, self._min_tokens, preamble)
        for token in tokens:
            guide.advance(token)
        return guide

    def check(self) -> None:
        if self.matcher.is_error():
            raise GrammarError(f"{self.field} cannot be followed: {cause_of(self.matcher)}")

    def may_end(self, mask: np.ndarray) -> bool:
        """EOS needs a complete match, and also `min_tokens` unless no other token is allowed."""
        if not self.matcher.is_accepting() or self.is_thinking:
            return False
        return self._preamble_len + len(self._answer) >= self._min_tokens or not mask.any()

    def is_whole(self, kept: int, overhang: str) -> bool:
        """Whether the grammar is satisfied by what a stop leaves: the first `kept` tokens, and
        then some text. If so, that is the answer from now on."""
        vocabulary, kept = self._grammar.vocabulary, kept - self._preamble_len
        if self.is_thinking or kept < 0:
            return False
        loses_text = not all(map(vocabulary.is_special_token, self._answer[kept:]))
        if not loses_text and self.matcher.is_accepting():
            return True
        self._answer[kept:] = vocabulary.tokenize_str(overhang)
        matcher = self._grammar.matcher.deep_copy()
        return matcher.consume_tokens(self._answer) and matcher.is_accepting()

    def schema_fault(self) -> str | None:
        """What the finished answer has wrong, of all that the matcher could not enforce."""
        grammar = self._grammar
        if grammar.check:
            return grammar.check.fault(grammar.vocabulary.decode_str(self._answer))
        if not grammar.value_checks:
            return None
        matcher = grammar.matcher.deep_copy()  # A stop may have changed the answer.
        matcher.consume_tokens(self._answer)
        faults = (
            grammar.value_checks[rule].fault(value.decode())
            for rule, value in matcher.get_captures()
        )
        return next(filter(None, faults), None)


def cause_of(matcher: "LLMatcher") -> str:
    error = matcher.get_error().replace("<non-verbose/>", "").strip()
    if "NoExtension" in error:
        return "no output satisfies it"
    # The indented lines only quote the grammar, and point into it.
    return " ".join(line for line in error.splitlines() if line[:1].strip())
