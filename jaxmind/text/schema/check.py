"""Checks a finished value against a schema, for the keywords that could not guide its decoding.

The check blocks the engine's loop, so it has a time limit. The limit is tested between keywords, so
no single keyword may run for long.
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

MAX_SECONDS = 0.5  # In the thread's CPU time, so that load on the machine does not change results.
_MAX_MESSAGE = 200

# jsonschema calls this with the validator, the keyword's value, the value to check and the schema.
KeywordCheck = Callable[[Any, Any, Any, Node], Any]

_deadline: ContextVar[float] = ContextVar("deadline")


class SchemaCheck:
    def __init__(self, schema: Node) -> None:
        """`schema` must come from `normal_form.read_schema`."""
        try:
            from referencing import Registry

            validator = _validator_class()
        except ImportError:
            raise ValueError("this schema needs jsonschema: pip install jsonschema") from None
        keywords: set[str] = set()
        for part in (schema, *schema["$defs"].values()):
            _collect_keywords(part, keywords)
        # For this pair jsonschema would match the patterns itself, with no time limit.
        if {"unevaluatedProperties", "patternProperties"} <= keywords:
            raise ValueError(
                "unevaluatedProperties cannot go with patternProperties: use additionalProperties"
            )
        # An empty registry stops jsonschema from fetching remote references.
        self._validator = validator(schema, registry=Registry())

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
    """Add the schema's keywords to `keywords`. Raises now for a pattern that does not compile."""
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
        # jsonschema's own check compares every pair of objects, which takes quadratic time.
        "uniqueItems": rule_for("array", lambda items, unique: not unique or are_distinct(items)),
        # jsonschema's own check uses floats, in which 0.07 is not a multiple of 0.01.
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
    except Exception:  # Each format's parser raises its own types of error.
        return False
    return True


@cache
def _format_matcher(name: str) -> "LLMatcher":
    """llguidance's matcher for a format, so that the check accepts exactly what decoding allows."""
    from llguidance import LLMatcher, LLTokenizer

    grammar = LLMatcher.grammar_from_json_schema({"type": "string", "format": name})
    return LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
