"""Reads a JSON Schema of any draft into one form: the keywords of draft 2020-12, no annotations,
and every `$ref` pointing into the root's `$defs`. Nothing is ever fetched."""

import json
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from jaxmind.text.schema.formats import expand_format
from jaxmind.validation import brief

Node = dict[str, Any]
Schema = Node | bool

DEFS = "#/$defs/"

_ONE_SCHEMA = {"items", "contains", "additionalProperties", "propertyNames", "not", "if", "then"}
_ONE_SCHEMA |= {"else", "unevaluatedItems", "unevaluatedProperties"}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_COUNTS = [
    f"{end}{of}" for end in ("min", "max") for of in ("Length", "Items", "Contains", "Properties")
]
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# Every keyword that constrains a value, and the type of its own value.
_KEYWORDS: dict[str, Any] = {
    **dict.fromkeys(_ONE_SCHEMA, dict | bool),
    **dict.fromkeys([*_SCHEMA_LISTS, "enum", "required"], list),
    **dict.fromkeys([*_SCHEMA_MAPS, "dependentRequired", "discriminator"], dict),
    **dict.fromkeys([*_COUNTS, *BOUNDS, "multipleOf"], int | float),
    **dict.fromkeys(["$ref", "pattern", "format"], str),
    "type": str | list,
    "uniqueItems": bool,
    "const": object,
}
_DATA_KEYWORDS = ("const", "enum", "default", "examples")


def read_schema(source: str) -> Node:
    try:
        document = json.loads(source)
    except ValueError as error:
        raise ValueError(f"the schema is not JSON: {error}") from None
    root = _References(document).read()
    if isinstance(document, dict) and "x-guidance" in document:
        root["x-guidance"] = document["x-guidance"]
    return root


def map_subschemas(keyword: str, value: Any, change: Callable[[Any], Schema]) -> Any:
    """A keyword's value, with `change` applied to each schema directly in it."""
    if keyword in _SCHEMA_LISTS:
        return [change(schema) for schema in value]
    if keyword in _SCHEMA_MAPS:
        return {name: change(schema) for name, schema in value.items()}
    return change(value) if keyword in _ONE_SCHEMA else value


class _References:
    """Normalises a schema, and moves the target of every `$ref` into the root's `$defs`."""

    def __init__(self, document: Any) -> None:
        self._document = document
        self._named = {"": document}  # By $id or $anchor.
        self._bases: dict[int, str] = {}  # What each object's references are relative to.
        self._targets: list[Any] = []
        self._numbers: dict[int, int] = {}
        # "id" is a keyword only in draft 4. In later drafts people use it as a label.
        draft = str(document.get("$schema")) if isinstance(document, dict) else ""
        self._id_keyword = "id" if "draft-04" in draft else "$id"
        self._index(document, "")

    def read(self) -> Node:
        root = self._normalise(self._document)
        # `_normalise` appends to `_targets` during this loop. Recursion would overflow the stack on
        # a long chain of references.
        defs = {str(number): self._normalise(target) for number, target in enumerate(self._targets)}
        return (root if isinstance(root, dict) else {"allOf": [root]}) | {"$defs": defs}

    def _index(self, value: Any, base: str) -> None:
        if isinstance(value, list):
            for item in value:
                self._index(item, base)
        elif isinstance(value, dict):
            if isinstance(name := value.get("$id", value.get(self._id_keyword)), str):
                uri = urljoin(base, name).removesuffix("#")
                self._named.setdefault(uri, value)
                base = urldefrag(uri).url
            if isinstance(anchor := value.get("$anchor"), str):
                self._named.setdefault(f"{base}#{anchor}", value)
            self._bases[id(value)] = base
            for key, item in value.items():
                if key in (*_SCHEMA_MAPS, "$defs", "definitions") and isinstance(item, dict):
                    self._index(list(item.values()), base)
                elif key not in _DATA_KEYWORDS:
                    self._index(item, base)

    def _normalise(self, schema: Any) -> Schema:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise ValueError(f"{brief(schema)} is not a schema: use an object, true or false")
        node = {}
        for keyword, value in _modernise(schema).items():
            if keyword in ("$dynamicRef", "$recursiveRef"):
                raise ValueError(f"{keyword} is not supported: use $ref")
            if keyword not in _KEYWORDS:
                continue
            if not isinstance(value, _KEYWORDS[keyword]):
                raise ValueError(f"{keyword} is {brief(value)}, which is of the wrong type")
            node[keyword] = map_subschemas(keyword, value, self._normalise)
        if "$ref" in node:
            target = self._resolve(node["$ref"], self._bases.get(id(schema), ""))
            if id(target) not in self._numbers:
                self._numbers[id(target)] = len(self._targets)
                self._targets.append(target)
            node["$ref"] = f"{DEFS}{self._numbers[id(target)]}"
        expand_format(node)
        # zod writes "never" as {"not": {}}.
        return False if node.get("not") in (True, {}) else node

    def _resolve(self, reference: str, base: str) -> Any:
        # urljoin would drop a base such as urn:x.
        uri = base + reference if reference.startswith("#") else urljoin(base, reference)
        resource, fragment = urldefrag(uri)
        try:
            if fragment and not fragment.startswith("/"):
                return self._named[uri]
            target = self._named[resource]
            for step in unquote(fragment).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            raise ValueError(
                f"$ref {brief(reference)} is not in the schema, and nothing is fetched: "
                "put its target under $defs"
            ) from None
        return target


def _modernise(schema: Node) -> Node:
    """A copy with the keywords of older drafts translated to those of draft 2020-12."""
    node = dict(schema)
    if isinstance(node.get("required"), bool):  # Draft 3 marks the property itself.
        del node["required"]
    if marked := _marked_as_required(node.get("properties")):
        listed = node.get("required", [])
        node["required"] = list(dict.fromkeys(listed + marked))
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool):  # In draft 4 it is a flag on the bound.
            is_exclusive = node.pop(exclusive)
            if is_exclusive and bound in node:
                node[exclusive] = node.pop(bound)
    for name, needs in node.get("dependencies", {}).items():
        keyword = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
        node[keyword] = node.get(keyword, {}) | {name: needs}
    if isinstance(node.get("discriminator"), str):
        node["discriminator"] = {"propertyName": node["discriminator"]}
    return node


def _marked_as_required(properties: Any) -> list[str]:
    parts = properties.items() if isinstance(properties, dict) else ()
    return [name for name, part in parts if isinstance(part, dict) and part.get("required") is True]
