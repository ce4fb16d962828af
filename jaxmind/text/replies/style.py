"""How one model marks up its replies, as its tokenizer and its chat template tell."""

import json
import logging
from collections.abc import Callable, Mapping
from functools import cache, cached_property, lru_cache, partial

from jaxmind.response_format import MAX_GRAMMAR_CHARS, Grammar, read_response_format
from jaxmind.sampling_params import SamplingParams
from jaxmind.text.harmony import markup
from jaxmind.text.harmony.parser import CALL_LAYOUT, HarmonyParser
from jaxmind.text.replies.call_grammar import call_grammar
from jaxmind.text.replies.formats import CALL_TAGS, TAGGED, call_format, recognise_format
from jaxmind.text.replies.parser import FIRST_MARK, MAX_MARKS, ReplyParser, ToolUse
from jaxmind.text.replies.shipped import ShippedFormat
from jaxmind.text.schema.check import SchemaCheck
from jaxmind.text.schema.normal_form import read_schema
from jaxmind.text.thinking import ThoughtFinder
from jaxmind.text.tokenizer import Tokenizer
from jaxmind.tools import TOOL_CALL_PARSERS, Function, callable_functions, demands_a_call

logger = logging.getLogger(__name__)


class ReplyStyle:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.thoughts = tokenizer, ThoughtFinder(tokenizer)
        self._has_warned = False
        self.harmony = markup.Harmony.of(tokenizer)
        tags = {*CALL_TAGS, *self.thoughts.tags, *self.thoughts.tags.values()}
        tags.update(markup.TAGS if self.harmony else ())
        shipped = json.dumps(tokenizer.response_fields.get("tool_calls"), ensure_ascii=False)
        shipped = shipped.replace("\\", "")  # A pattern escapes some of a tag's characters.
        hidden = [
            text
            for text in tokenizer.special_ids
            if text in shipped or any(tag.startswith(text) for tag in tags)
        ]
        # Text leaves out special tokens, so the parser gets a character for each that it needs.
        self.marks = {text: chr(FIRST_MARK + i) for i, text in enumerate(hidden[:MAX_MARKS])}

    @property
    def has_headers(self) -> bool:
        """Whether a thought begins with a special token and a word, as in harmony and Gemma 4. The
        reply's text then has that word, and nothing that shows where the thought ends."""
        tag = self.thoughts.own_tag or ""
        return bool(self.harmony) or any(
            tag != each and tag.startswith(each) for each in self.marks
        )

    def tool_use(self, params: SamplingParams) -> tuple[ToolUse | None, Grammar | None]:
        """How to parse a request's calls, and the grammar of its answer, calls included."""
        grammar = read_response_format(params.response_format)
        if not (functions := callable_functions(params.tools, params.tool_choice)):
            return None, grammar
        by_name = {function.name: function for function in functions}
        template = self._tokenizer.template_source
        parser = self._parser_name(params.tool_call_parser)
        format = None if self.harmony else call_format(parser, template) if parser else TAGGED
        parallel = bool(params.parallel_tool_calls) and not isinstance(params.tool_choice, Mapping)
        is_forced = demands_a_call(params.tool_choice)
        if is_forced or (grammar and grammar.language == "json_schema"):
            answer = None if is_forced else grammar
            layout, tags = (format.layout, format.tags) if format else (CALL_LAYOUT, markup.TAGS)
            added_ids = self._tokenizer.added_ids
            grammar = call_grammar(layout, tags, functions, parallel, answer, added_ids)
            return ToolUse(format, by_name, {}, parallel), grammar
        shipped = None if params.tool_call_parser or self.harmony else self._shipped_format
        if not (shipped or parser):
            self._warn_of_unknown_format()
            return None, grammar
        checks = {each.name: _strict_check(each) for each in functions if each.strict}
        return ToolUse(shipped or format, by_name, checks, parallel), grammar

    def parsers(self, prompt: list[int], *, shows_tags: bool = False) -> Callable[..., ReplyParser]:
        """Makes parsers for replies to this prompt. The first that runs searches the prompt for an
        open thought, so that submitting a request does not wait for that. `shows_tags` is for a
        text that has its special tokens."""
        if self.harmony:
            find_open_message = cache(partial(self.harmony.open_message, prompt))
            return partial(HarmonyParser, {} if shows_tags else self.marks, find_open_message)

        @cache
        def find_end_tag() -> str | None:
            thought = self.thoughts.open_thought(prompt)
            return thought.end_tag if thought else None

        def make(
            tools: ToolUse | None = None, id_seed: str = "", *, finds_thought: bool = True
        ) -> ReplyParser:
            if not finds_thought:
                return ReplyParser({}, self.marks, lambda: None, tools, id_seed)
            return ReplyParser(self.thoughts.tags, self.marks, find_end_tag, tools, id_seed)

        return make

    def _parser_name(self, given: str | None) -> str | None:
        """Harmony marks up the whole reply, so neither it nor another format can be swapped in."""
        if self.harmony:
            if given not in (None, markup.PARSER):
                raise ValueError(
                    f"tool_call_parser={given!r} cannot read this model's harmony: leave it out"
                )
            return markup.PARSER
        if given == markup.PARSER:
            raise ValueError(
                f"tool_call_parser={given!r} is for a model whose tokenizer and chat template have "
                "harmony's tags: leave it out"
            )
        recognised = recognise_format(self._tokenizer.template_source)
        return given or (None if recognised == markup.PARSER else recognised)

    @cached_property
    def _shipped_format(self) -> ShippedFormat | None:
        if "tool_calls" not in self._tokenizer.response_fields:
            return None
        try:
            return ShippedFormat(self._tokenizer.response_fields["tool_calls"], self.marks)
        except (ValueError, TypeError) as error:
            logger.warning("The tokenizer's response_template is not used: %s", error)
            return None

    def _warn_of_unknown_format(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "This model's format of tool calls is not recognised, so they stay in the text: "
                "set tool_call_parser to one of %s, or tool_choice to 'required'",
                ", ".join(TOOL_CALL_PARSERS),
            )


def _strict_check(function: Function) -> SchemaCheck:
    try:
        return _schema_check(json.dumps(function.parameters))
    # A schema's keywords may have values of any type.
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"the parameters of {function.name} are invalid: {error}") from None


@lru_cache(maxsize=256)
def _schema_check(source: str) -> SchemaCheck:
    if len(source) > MAX_GRAMMAR_CHARS:
        raise ValueError(f"they have {len(source)} characters; the limit is {MAX_GRAMMAR_CHARS}")
    return SchemaCheck(read_schema(source))
