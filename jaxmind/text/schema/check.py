"""Checks a finished value against a schema, for the keywords that could not guide its decoding.

This runs on the engine's loop, so it has a time limit, and no keyword may outlast that by much.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from jaxmind.text.schema.formats import CHECKED_FORMATS
from jaxmind.text.schema.normal_form import Node, map_subschemas
from jaxmind.text.schema.patterns import python_pattern
from jaxmind.text.schema.unions import are_distinct
from jaxmind.validation import brief

if TYPE_CHECKING:
    from llguidance import LLMatcher

MAX_SECONDS = 0.5  # Of the thread's own time, so that a busy machine changes no verdict.
_MAX_MESSAGE = 200

KeywordCheck = Callable[[Any, Any, Any, Node], Any]  # Of a validator, a rule, a value and a schema.

_deadline: ContextVar[float] = ContextVar("deadline")


class SchemaCheck:
    def __init__(self, schema: Node) -> None:
        """`schema` is in normal form."""
        try:
            from referencing import Registry

            validator = _validator_class()
        except ImportError:
            raise ValueError("this schema needs jsonschema: pip install jsonschema") from None
        keywords: set[str] = set()
        for part in (schema, *schema["$defs"].values()):
            _collect_keywords(part, keywords)
        # jsonschema would match those patterns itself, with no limit on the time.
        if {"unevaluatedProperties", "patternProperties"} <= keywords:
            raise ValueError(
                "unevaluatedProperties cannot go with patternProperties: use additionalProperties"
            )
        self._validator = validator(schema, registry=Registry())  # An empty one fetches nothing.

    def fault(self, text: str) -> str | None:
        """What is wrong with a JSON text, if anything."""
        _deadline.set(time.thread_time() + MAX_SECONDS)
        try:
            error = next(self._validator.iter_errors(json.loads(text)), None)
        except TimeoutError:
            return f"checking it took over {MAX_SECONDS} seconds: simplify the schema"
        except RecursionError:
            return "it is nested too deeply to check"
        except Exception as failure:  # A keyword's value may be nonsense.
            return f"it cannot be checked: {failure!r:.{_MAX_MESSAGE}}"
        if error is None:
            return None
        return f"{error.json_path} breaks {error.validator}: {error.message:.{_MAX_MESSAGE}}"


def _collect_keywords(schema: Any, keywords: set[str]) -> Any:
    """Gather the keywords in use, and refuse now what could never be checked."""
    if isinstance(schema, dict):
        keywords.update(schema)
        for pattern in (schema.get("pattern", ""), *schema.get("patternProperties", ())):
            _compiled(pattern)
        for keyword, value in schema.items():
            map_subschemas(keyword, value, lambda inner: _collect_keywords(inner, keywords))


@cache
def _validator_class() -> Any:
    from jsonschema import Draft202012Validator, ValidationError, validators

    def rule_for(kind: str, holds: Callable[[Any, Any], bool]) -> KeywordCheck:
        def keyword(validator: Any, rule: Any, value: Any, _: Node) -> Iterator[Exception]:
            if validator.is_type(value, kind) and not holds(value, rule):
                yield ValidationError(f"{brief(value)} does not fit {brief(rule)}")

        return keyword

    ours = {
        "pattern": rule_for("string", _matches),
        "format": rule_for("string", _has_format),
        # jsonschema's compares every pair of objects.
        "uniqueItems": rule_for("array", lambda items, unique: not unique or are_distinct(items)),
        # In floats, 0.07 is no multiple of 0.01.
        "multipleOf": rule_for("number", _is_multiple),
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
    }
    keywords = {**Draft202012Validator.VALIDATORS, **ours}
    return validators.extend(Draft202012Validator, {k: _timed(v) for k, v in keywords.items()})


def _timed(keyword: KeywordCheck) -> KeywordCheck:
    def timed(validator: Any, rule: Any, value: Any, schema: Node) -> Any:
        _seconds_left()
        return keyword(validator, rule, value, schema)

    return timed


def _seconds_left() -> float:
    if (left := _deadline.get() - time.thread_time()) <= 0:
        raise TimeoutError
    return left


def _pattern_properties(validator: Any, rules: Node, value: Any, _: Node) -> Iterator[Exception]:
    for key in value if isinstance(value, dict) else ():
        for pattern, rule in rules.items():
            if _matches(key, pattern):
                yield from validator.descend(value[key], rule, path=key)


def _additional_properties(
    validator: Any, rule: Any, value: Any, node: Node
) -> Iterator[Exception]:
    listed, patterns = node.get("properties", ()), node.get("patternProperties", ())
    for key in value if isinstance(value, dict) else ():
        if key not in listed and not any(_matches(key, pattern) for pattern in patterns):
            yield from validator.descend(value[key], rule, path=key)


def _is_multiple(value: float, step: float) -> bool:
    return Fraction(str(value)) % Fraction(str(step)) == 0


def _matches(text: str, pattern: str) -> bool:
    return bool(_compiled(pattern).search(text, timeout=_seconds_left()))


@lru_cache(maxsize=1024)
def _compiled(pattern: str) -> Any:
    import regex  # Unlike re, it has \p{...} and a timeout.

    try:
        return regex.compile(python_pattern(pattern))
    except (regex.error, RecursionError) as error:
        raise ValueError(f"the pattern {brief(pattern)} cannot be read: {error}") from None


def _has_format(text: str, name: str) -> bool:
    if name not in CHECKED_FORMATS:
        matcher = _format_matcher(name).deep_copy()
        return matcher.consume_tokens(list(json.dumps(text).encode())) and matcher.is_accepting()
    try:
        CHECKED_FORMATS[name](text)
    except Exception:  # Each has errors of its own.
        return False
    return True


@cache
def _format_matcher(name: str) -> "LLMatcher":
    """So that a format means here just what it means while decoding."""
    from llguidance import LLMatcher, LLTokenizer

    grammar = LLMatcher.grammar_from_json_schema({"type": "string", "format": name})
    return LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
