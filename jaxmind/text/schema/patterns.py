"""Adapts JSON Schema's regular expressions, which are JavaScript's, to llguidance and Python."""

import re

# An escape, a class of characters, the opening of a look-around, or any other character.
_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)


def guiding_pattern(pattern: str) -> str | None:
    """The pattern if llguidance can follow it, or else a looser one, or else None."""
    for candidate in (pattern, _without_assertions(pattern)):
        if _can_guide(candidate):
            return candidate
    return None


def python_pattern(pattern: str) -> str:
    """Keep JavaScript's meaning. In Python, $ also matches before a final newline, and \\d and \\w
    also match characters outside ASCII."""
    changes = {"$": r"\Z", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}
    return "".join(changes.get(part, part) for part in _PART.findall(pattern))


def _without_assertions(pattern: str) -> str:
    kept, depth = [], 0  # `depth` counts the open parentheses inside a look-around.
    for part in _PART.findall(pattern):
        if part.startswith("(?") or (depth and part == "("):
            depth += 1
        elif depth:
            if part == ")":
                depth -= 1
        elif part not in (r"\b", r"\B"):
            kept.append(part)
    return "".join(kept)


def _can_guide(pattern: str) -> bool:
    from llguidance import LLMatcher

    grammar = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
    is_error, _ = LLMatcher.validate_grammar_with_warnings(grammar)
    return not is_error
