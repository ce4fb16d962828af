"""What a request needs of `text/`: guides for its grammar and its thinking budget, and for each
sample the transcript and the parser that read its reply."""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from jaxmind.request import Request
from jaxmind.response_format import Grammar, read_response_format
from jaxmind.sampling_params import SamplingParams
from jaxmind.text.grammar import GrammarCompiler
from jaxmind.text.guide import BudgetGuide, Guide
from jaxmind.text.harmony.preamble import HarmonyTurn
from jaxmind.text.replies.parser import ReplyParser, ToolUse
from jaxmind.text.replies.style import ReplyStyle
from jaxmind.text.thinking import Thought
from jaxmind.text.tokenizer import Tokenizer, require_tokenizer
from jaxmind.text.transcript import Transcript

Readers = tuple[Transcript | None, ReplyParser | None]


class ReplySetup:
    def __init__(self, tokenizer: Tokenizer | None, vocab: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocab, self._eos_ids = tokenizer, vocab, eos_ids
        self._grammars: GrammarCompiler | None = None  # Takes a second to make.
        self._making_grammars = threading.Lock()

    @cached_property
    def style(self) -> ReplyStyle | None:
        return ReplyStyle(self._tokenizer) if self._tokenizer else None

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The spelling of each special token that the model can draw."""
        ids = self._tokenizer.special_ids if self._tokenizer else {}
        return {token: text for text, token in ids.items() if token < self._vocab}

    def tools_and_grammar(self, params: SamplingParams) -> tuple[ToolUse | None, Grammar | None]:
        if params.tools or params.tool_choice != "auto":
            return self._require_style("tools").tool_use(params)
        return None, read_response_format(params.response_format)

    def guided_thought(
        self, request: Request, grammar: Grammar | None, has_tools: bool
    ) -> Thought | HarmonyTurn | None:
        """The thought that the request's guides must follow, if there can be one."""
        has_budget = request.params.thinking_token_budget is not None
        if grammar is None and not has_budget:
            return None
        if harmony := self.style and self.style.harmony:
            compiler = self._grammar_compiler()
            return compiler.harmony_turn(harmony, grammar, request.prompt, has_tools=has_tools)
        if grammar is None:
            style = self._require_style("thinking_token_budget")
            return style.thoughts.next_thought(request.prompt)
        may_open = has_budget or request.params.spare_thinking
        if grammar.language == "calls":  # A model that thinks does so before it calls a tool.
            may_open |= self._require_style("tools").thoughts.own_tag is not None
        return self._grammar_compiler().thought_before(grammar, request.prompt, may_open=may_open)

    def guide(
        self, params: SamplingParams, grammar: Grammar | None, thought: Thought | HarmonyTurn | None
    ) -> Guide | BudgetGuide | None:
        budget = params.thinking_token_budget
        if grammar:
            least = math.inf if params.ignore_eos else params.min_tokens
            return self._grammar_compiler().guide(grammar, least, thought, budget)
        if thought and budget is not None:
            return self._grammar_compiler().budget_guide(thought, budget)
        return None

    def readers(
        self, request: Request, tools: ToolUse | None, thought_before_grammar: Thought | None
    ) -> Callable[[str], Readers]:
        """Makes each sample's transcript and parser, from a seed for the ids of its tool calls."""
        params = request.params
        style = self.style if params.detokenize else None
        if style is None:
            return lambda _: (None, None)
        new_parser = style.parsers(request.prompt, shows_tags=_shows_tags(request))
        decode, stops = self._decoder(request, thought_before_grammar), params.stop or ()

        def make(id_seed: str) -> Readers:
            spared = new_parser() if params.spare_thinking else None
            return (
                Transcript(decode, request.prompt, stops, self.special_tokens, style.marks, spared),
                new_parser(tools, id_seed, finds_thought=params.separate_reasoning),
            )

        return make

    def parser(self, request: Request, tools: Any) -> ReplyParser | None:
        """For an API whose `tools` reach the chat template, but not the request."""
        if (style := self.style) is None:
            return None
        tool_use = None
        # The template has accepted them. If we cannot read them, calls stay in the answer.
        with suppress(ValueError):
            tool_use = style.tool_use(SamplingParams(tools=tools))[0] if tools else None
        new_parser = style.parsers(request.prompt, shows_tags=_shows_tags(request))
        return new_parser(tool_use, f"{request.params.seed} {request.index} {len(request.prompt)}")

    def _require_style(self, purpose: str) -> ReplyStyle:
        require_tokenizer(self._tokenizer, purpose)
        assert self.style
        return self.style

    def _grammar_compiler(self) -> GrammarCompiler:
        with self._making_grammars:
            if self._grammars is None:
                tokenizer = require_tokenizer(self._tokenizer, "response_format")
                self._grammars = GrammarCompiler(tokenizer, self._vocab, self._eos_ids)
        return self._grammars

    def _decoder(self, request: Request, thought: Thought | None) -> Callable[[list[int]], str]:
        if request.decode:
            return request.decode
        params, tokenizer = request.params, require_tokenizer(self._tokenizer, "text")
        if not params.skip_special_tokens:
            spaced = params.spaces_between_special_tokens
            return partial(tokenizer.decode_with_special, spaced=spaced)
        if thought and thought.text is not None and thought.end_tag in tokenizer.special_ids:
            # Without the tag, nothing in the text would tell the answer from the thought.
            return partial(self._decode_showing, tokenizer, thought.end_tag)
        return tokenizer.decode

    def _decode_showing(self, tokenizer: Tokenizer, tag: str, ids: list[int]) -> str:
        """Without special tokens, except for `tag`."""
        special = self.special_tokens
        return tokenizer.decode_with_special([i for i in ids if special.get(i, tag) == tag])


def _shows_tags(request: Request) -> bool:
    """A request brings its own `decode` only to show special tokens."""
    return request.decode is not None or not request.params.skip_special_tokens
