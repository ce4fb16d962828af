"""Turns the text of a call's arguments into values."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from jaxmind.text.replies.reader import NotACallError

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # Templates print these.
_JSON_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}


def load_json(text: str) -> Any:
    """Not strictly, because models put real line breaks into strings."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        raise NotACallError from None


def dump_json(value: object) -> str:
    """Raises for what `load_json` reads but no client could, such as NaN."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()  # Fails for a mark, or for half of an escaped surrogate pair.
    except (ValueError, TypeError, RecursionError):
        raise NotACallError from None
    return text


def typed_argument(text: str, key: str, parameters: dict[str, Any]) -> Any:
    """The value of an argument that XML has written without quotes. Only the function's schema can
    tell the string "7" from the number."""
    properties = parameters.get("properties")
    schema = properties.get(key) if isinstance(properties, dict) else None
    types = set(_declared_types(schema, parameters))
    if "number" in types:
        types.add("integer")
    with suppress(NotACallError):
        value = load_json(PYTHON_CONSTANTS.get(text.strip(), text))
        dump_json(value)  # Words such as Infinity stay text.
        kind = _JSON_TYPES[type(value)]
        if kind != "string" and ("string" not in types or kind in types):
            return value
    return text


def _declared_types(schema: object, root: dict[str, Any]) -> Iterator[str]:
    """The types that the schema names, through its unions and references."""
    unread, followed = [schema], set()
    while unread:
        if not isinstance(node := unread.pop(), dict):
            continue
        yield from (kind for kind in _listed(node.get("type")) if isinstance(kind, str))
        if node.get("nullable"):
            yield "null"
        if "const" in node:
            yield _JSON_TYPES[type(node["const"])]
        yield from (_JSON_TYPES[type(value)] for value in _listed(node.get("enum", [])))
        for keyword in ("anyOf", "oneOf", "allOf"):
            unread += _listed(node.get(keyword))
        if isinstance(reference := node.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            unread.append(target)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
