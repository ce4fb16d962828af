"""Compiles grammars with llguidance, and gives each sequence a guide of its own."""

import json
import re
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import cache, cached_property, lru_cache, partial
from typing import TYPE_CHECKING

from jaxmind.errors import GrammarError
from jaxmind.response_format import Grammar
from jaxmind.text.gbnf import gbnf_to_lark
from jaxmind.text.guide import BudgetGuide, CompiledGrammar, Guide, cause_of
from jaxmind.text.harmony.markup import CHANNEL, Harmony
from jaxmind.text.harmony.preamble import Goal, HarmonyMasks, HarmonyPreamble, HarmonyTurn
from jaxmind.text.preamble import Preamble, ThoughtMasks
from jaxmind.text.schema.check import SchemaCheck
from jaxmind.text.schema.guiding import guiding_schema
from jaxmind.text.schema.normal_form import Node, read_schema
from jaxmind.text.thinking import Thought, ThoughtFinder
from jaxmind.text.tokenizer import Tokenizer
from jaxmind.text.vocabulary import describe_vocabulary, list_token_bytes

if TYPE_CHECKING:
    from llguidance._lib import JsonCompileOptions

# Whitespace is limited, because a model that may write any amount can fill its output with it.
_JSON_STYLE: "JsonCompileOptions" = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
}
# llguidance recurses along chains of definitions, and a stack overflow kills the process. This is
# enough for the longest chain that fits in a grammar of the maximum size.
_STACK_BYTES = 1 << 28
_stack_size_lock = threading.Lock()
_LARK_COMMENT = re.compile(r"^[ \t]*(//|#).*", re.MULTILINE)


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab: int, eos_ids: Collection[int]) -> None:
        if not eos_ids:
            raise ValueError("response_format needs an end-of-sequence token: this model has none")
        self._tokenizer, self._eos_ids = tokenizer, eos_ids
        eos = tokenizer.eos_id
        if eos is None or eos not in eos_ids:
            eos = min(eos_ids)
        self._vocabulary = cache(partial(describe_vocabulary, tokenizer, vocab, eos))
        self._vocabulary(tags_by_name=False)  # Fails now if the tokenizer is unsupported.
        self._compiled = lru_cache(maxsize=64)(partial(_compile_on_large_stack, self._compile))
        self._thoughts = ThoughtFinder(tokenizer)
        self._thought_masks = cache(self._make_thought_masks)

    def thought_before(
        self, grammar: Grammar, prompt: list[int], *, may_open: bool = False
    ) -> Thought | None:
        """The thought that must end before the grammar starts: the prompt's, or one that the model
        `may_open`. None if there is none, or if the grammar itself describes the thinking."""
        find = self._thoughts.next_thought if may_open else self._thoughts.open_thought
        if (thought := find(prompt)) is None:
            return None
        return None if self._names_tag(grammar, thought.end_tag) else thought

    def harmony_turn(
        self, harmony: Harmony, grammar: Grammar | None, prompt: list[int], *, has_tools: bool
    ) -> HarmonyTurn | None:
        """What a guide must lead a reply in harmony through. None if the caller's own grammar
        describes the headers."""
        goal: Goal = "answer or call" if has_tools and not grammar else "answer"
        if grammar and grammar.language == "calls":
            goal = "calls"
        elif grammar and self._names_tag(grammar, CHANNEL):
            return None
        return HarmonyTurn(harmony.open_message(prompt), goal)

    def guide(
        self,
        grammar: Grammar,
        min_tokens: float,
        thought: Thought | HarmonyTurn | None = None,
        budget: int | None = None,
    ) -> Guide:
        preamble = self._preamble(thought, budget) if thought else None
        return Guide(self._compiled(grammar), self._eos_ids, min_tokens, preamble)

    def budget_guide(self, thought: Thought | HarmonyTurn, budget: int) -> BudgetGuide:
        return BudgetGuide(self._preamble(thought, budget), len(self._token_bytes))

    def _names_tag(self, grammar: Grammar, tag: str) -> bool:
        names = [tag]
        if (token := self._tokenizer.added_ids.get(tag)) is not None:
            names.append(f"<[{token}]>")  # Lark's way to name a token by its id.
        return any(_describes_thinking(grammar, name) for name in names)

    def _preamble(
        self, thought: Thought | HarmonyTurn, budget: int | None
    ) -> Preamble | HarmonyPreamble:
        if isinstance(thought, HarmonyTurn):
            return HarmonyPreamble(self._harmony_masks, thought, budget)
        masks = self._thought_masks(thought.opening_tag, thought.end_tag)
        return Preamble(masks, thought.text, budget)

    @cached_property
    def _harmony_masks(self) -> HarmonyMasks:
        vocab = self._vocabulary(tags_by_name=False).vocab_size
        return HarmonyMasks(Harmony(self._tokenizer), vocab)

    @cached_property
    def _token_bytes(self) -> list[bytes]:
        return list_token_bytes(self._tokenizer, self._vocabulary(tags_by_name=False))

    def _make_thought_masks(self, opening_tag: str, end_tag: str) -> ThoughtMasks:
        on_own_line = self._thoughts.is_on_own_line(end_tag)
        return ThoughtMasks(opening_tag, end_tag, self._token_bytes, on_own_line=on_own_line)

    def _compile(self, grammar: Grammar) -> CompiledGrammar:
        from llguidance import LLMatcher, LLParserLimits, regex_to_lark

        language, source, schemas = grammar
        check, value_checks = None, {}
        invalid = f"{'a schema in tools' if schemas else grammar.field} is invalid"
        try:
            if language == "json_schema":
                guiding, check = _split_schema(source)
                source = LLMatcher.grammar_from_json_schema(json.dumps(guiding), _JSON_STYLE)
            elif language == "gbnf":
                source = LLMatcher.grammar_from_lark(gbnf_to_lark(source))
            elif language == "regex":
                pattern = regex_to_lark(source, "d")  # Makes \d mean 0 to 9.
                source = LLMatcher.grammar_from_lark(f"start: /{pattern}/")
            else:
                for number, schema in enumerate(schemas):
                    rule, (guiding, value_check) = f"value_{number}", _split_schema(schema)
                    if value_check:
                        value_checks[rule] = value_check
                        rule += "[capture]"
                    guiding["x-guidance"] = {**_JSON_STYLE, **guiding.get("x-guidance", {})}
                    source += f"\n{rule}: %json {json.dumps(guiding)}"
                source = LLMatcher.grammar_from_lark(source)
        # A schema's keywords may have values of any type.
        except (ValueError, TypeError, AttributeError) as error:
            raise GrammarError(f"{invalid}: {error}") from None
        new_matcher = partial(LLMatcher, log_level=0, limits=LLParserLimits(verbose_errors=False))
        vocabulary = self._vocabulary(tags_by_name=False)
        matcher = new_matcher(vocabulary, source)
        if "unknown special token" in matcher.get_error():
            # A Lark grammar can refer to a token by name, as in <think> without quotes.
            vocabulary = self._vocabulary(tags_by_name=True)
            matcher = new_matcher(vocabulary, source)
        # The first mask is the slowest to compute. Computing it here delays no other request, and
        # every copy of the matcher reuses it.
        matcher.compute_bitmask()
        if matcher.is_error():
            raise GrammarError(f"{invalid}: {cause_of(matcher)}")
        return CompiledGrammar(matcher, vocabulary, check, grammar.field, value_checks)


def _split_schema(source: str) -> tuple[Node, SchemaCheck | None]:
    """What llguidance can follow, and a check of the finished value if that is not all."""
    schema = read_schema(source)
    guiding, is_exact = guiding_schema(schema)
    return guiding, None if is_exact else SchemaCheck(schema)


def _describes_thinking(grammar: Grammar, end_tag: str) -> bool:
    """Whether the grammar contains the end tag, as text or as a token's name. A JSON Schema never
    counts, since its source does not describe the output literally."""
    language, source, _ = grammar
    rules = _LARK_COMMENT.sub("", source) if language in ("lark", "gbnf") else source
    return language != "json_schema" and end_tag in rules.replace("\\", "")


def _compile_on_large_stack(
    compile: Callable[[Grammar], CompiledGrammar], grammar: Grammar
) -> CompiledGrammar:
    """Run `compile` in a new thread with a stack of `_STACK_BYTES`, and wait for it."""
    result: Future[CompiledGrammar] = Future()

    def work() -> None:
        try:
            result.set_result(compile(grammar))
        except BaseException as error:
            result.set_exception(error)

    with _stack_size_lock:
        # This only reserves address space. Memory is taken as the stack grows.
        previous = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=work, name="jaxmind-grammar").start()
        finally:
            threading.stack_size(previous)
    return result.result()
