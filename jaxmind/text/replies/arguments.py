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


def typed_argument(text: str, key: str, parameters: dict[str, Any]) -> Any:
    """The value of an argument that XML has written without quotes. Only the function's schema can
    tell the string "7" from the number."""
    properties = parameters.get("properties")
    schema = properties.get(key) if isinstance(properties, dict) else None
    types = set(_declared_types(schema, parameters))
    with suppress(NotACallError):
        value = load_json(PYTHON_CONSTANTS.get(text.strip(), text))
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
        for keyword in {"enum", "const"} & node.keys():
            yield from (_JSON_TYPES[type(value)] for value in _listed(node[keyword]))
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
