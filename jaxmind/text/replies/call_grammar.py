"""The grammar of tool calls: a format's own text, around arguments that follow their schemas."""

import json
import re
from collections.abc import Mapping

from jaxmind.response_format import MAX_GRAMMAR_CHARS, Grammar
from jaxmind.text.replies.formats import CallLayout
from jaxmind.tools import Function


def call_grammar(
    layout: CallLayout,
    tags: tuple[str, ...],
    functions: list[Function],
    parallel: bool,
    answer: Grammar | None,
    added_ids: Mapping[str, int],
) -> Grammar:
    """Calls of the functions, or else a value of the schema `answer`."""
    any_tag = "|".join(map(re.escape, tags))

    def literal(text: str) -> str:
        """A tag that the tokenizer has as one token must be drawn as that token."""
        return " ".join(
            f"<[{added_ids[part]}]>"
            if part in tags and part in added_ids
            else json.dumps(part, ensure_ascii=False)
            for part in re.split(f"({any_tag})", text)
            if part
        )

    schemas = [json.dumps(function.parameters, ensure_ascii=False) for function in functions]
    named = " | ".join(
        f"{literal(function.name + layout.before_arguments)} value_{number}"
        for number, function in enumerate(functions)
    )
    more = ""
    if parallel and layout.separator is not None:
        more = f"({literal(layout.separator)} call)*"
    start = f"{literal(layout.before_all)} call {more} {literal(layout.after_all)}"
    if answer:
        start += f" | {literal(layout.before_answer)} value_{len(schemas)}"
        schemas.append(answer.source)
    rules = (
        f"start: {start}\n"
        f"call: {literal(layout.before_name)} ({named}) {literal(layout.after_arguments)}"
    )
    if (size := sum(map(len, schemas))) > MAX_GRAMMAR_CHARS:
        raise ValueError(
            f"the schemas of the tools have {size} characters; the limit is {MAX_GRAMMAR_CHARS}"
        )
    return Grammar("calls", rules, tuple(schemas))
