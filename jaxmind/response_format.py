"""Reads a `response_format`. What the schema or grammar inside says is judged later, and fails
only the request that brought it."""

import copy
import json
import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Literal, NamedTuple, TypeVar

from jaxmind.validation import brief, check_choice

MAX_GRAMMAR_CHARS = 1 << 18  # Some grammars take time and memory by the square of their size.
MAX_SCHEMA_DEPTH = 120  # Of objects and arrays. llguidance reads no JSON deeper than 128.
_TOO_DEEP = (
    f"response_format is nested too deeply; the limit is {MAX_SCHEMA_DEPTH} levels of objects and "
    "arrays: move the inner schemas to $defs"
)
_NOT_A_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[^"{}\[\]]+')
_GBNF_START = re.compile(r"(?:\s|#[^\n]*+)*+[\w-]++\s*+::=")  # A first rule, after any comments.
_TYPES = ("json_schema", "json_object", "regex_schema", "choice", "lark", "grammar", "text")

T = TypeVar("T")


class Grammar(NamedTuple):
    language: Literal["json_schema", "regex", "lark", "gbnf", "calls"]
    source: str
    # Tool calls are described in Lark, where the rule `value_N` follows the Nth of these schemas.
    schemas: tuple[str, ...] = ()

    @property
    def field(self) -> str:
        """The request's field that an error should name."""
        return "tool_choice" if self.language == "calls" else "response_format"


def read_response_format(response_format: object) -> Grammar | None:
    """What has been read passes as it is, so that a large schema is serialised only once."""
    if response_format is None or isinstance(response_format, Grammar):
        return response_format
    try:
        return _read(response_format)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def copy_response_format(response_format: T) -> T:
    try:
        return copy.deepcopy(response_format)
    except RecursionError:  # In a part that is not read, such as a schema's description.
        raise ValueError(_TOO_DEEP) from None


def _read(response_format: object) -> Grammar | None:
    if not isinstance(response_format, Mapping):
        raise ValueError(
            f"response_format={brief(response_format)} is invalid: "
            "use a dict such as {'type': 'json_object'}"
        )
    check_choice("response_format's type", kind := response_format.get("type"), _TYPES)
    if kind == "text":
        return None
    grammar = _grammar(kind, response_format.get(kind))
    if (size := len(grammar.source)) > MAX_GRAMMAR_CHARS:
        raise ValueError(f"response_format has {size} characters; the limit is {MAX_GRAMMAR_CHARS}")
    if grammar.language == "json_schema" and is_too_deep(grammar.source):
        raise ValueError(_TOO_DEEP)
    return grammar


def is_too_deep(source: str) -> bool:
    if source.count("{") + source.count("[") <= MAX_SCHEMA_DEPTH:
        return False
    steps = (1 if bracket in "{[" else -1 for bracket in _NOT_A_BRACKET.sub("", source))
    return max(accumulate(steps), default=0) > MAX_SCHEMA_DEPTH


def _grammar(kind: object, body: object) -> Grammar:
    match kind, body:
        case "json_object", _:
            return Grammar("json_schema", '{"type": "object"}')
        case "json_schema", {"schema": schema}:
            return Grammar("json_schema", schema if isinstance(schema, str) else _as_json(schema))
        case "regex_schema", str(pattern):
            return Grammar("regex", pattern)
        case "lark", str(source):
            return Grammar("lark", source)
        case "grammar", str(source):
            return Grammar("gbnf" if _GBNF_START.match(source) else "lark", source)
        case "choice", [*choices] if choices and all(isinstance(c, str) for c in choices):
            return Grammar("lark", f"start: CHOICE\nCHOICE: {' | '.join(map(_as_json, choices))}")
    shapes = {"json_schema": "{'schema': ...}", "choice": "a list of strings"}
    raise ValueError(
        f"response_format[{kind!r}] is {brief(body)}: use {shapes.get(str(kind), 'a string')}"
    )


def _as_json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"response_format's schema is not JSON: {error}") from None
