"""Reads the arguments of a call that is written as in Python: `(city="Oslo", days=2)`.

Python's own parser would refuse names such as `from` and `get-weather`, so it gets only the values.
"""

import ast
import re
from contextlib import suppress
from typing import Any

from jaxmind.text.replies.arguments import load_json
from jaxmind.text.replies.reader import NotACallError, Reader, Reading

_KEY = re.compile(r"""[^=,()<>"'\n]*""")
_UNQUOTED = re.compile(r"[\s\w:.+\-]*")
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


def read_keywords(reader: Reader) -> Reading[dict[str, Any]]:
    """Starts after the opening parenthesis, and reads the closing one."""
    arguments = {}
    yield from reader.space()
    while not (yield from reader.accept(")")):
        if not (key := (yield from reader.run_of(_KEY)).strip()):
            raise NotACallError
        yield from reader.expect("=")
        arguments[key] = _value_of((yield from _read_literal(reader)).strip())
        yield from reader.accept(",")
        yield from reader.space()
    return arguments


def _read_literal(reader: Reader) -> Reading[str]:
    """As far as the comma or parenthesis that ends the value, which stays unread."""
    parts, depth = [], 0
    while True:
        parts.append((yield from reader.run_of(_UNQUOTED)))
        if not depth and (yield from reader.peek()) in (",", ")"):
            return "".join(parts)
        if not (mark := (yield from reader.accept(*"\"'([{}]),"))):
            raise NotACallError
        parts.append(mark)
        if mark in "\"'":
            parts.append((yield from reader.rest_of_string(mark)))
        depth += (mark in "([{") - (mark in ")]}")


def _value_of(literal: str) -> Any:
    """Templates write values in JSON, and models also in Python, or in a mixture of the two."""
    with suppress(NotACallError):
        return load_json(literal)
    try:
        return ast.literal_eval(_JsonConstants().visit(ast.parse(literal, mode="eval")))
    except (SyntaxError, ValueError, TypeError, OverflowError, MemoryError, RecursionError):
        raise NotACallError from None


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node
