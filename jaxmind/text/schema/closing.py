"""Closes objects: one that lists properties gets no others, unless its schema allows them.

Several schemas may describe one object, through `allOf` or a `$ref` with siblings. Each must leave
room for the properties that the others, its *partners*, name.
"""

from collections.abc import Iterator, Sequence

from jaxmind.text.schema.normal_form import Node, Schema
from jaxmind.text.schema.unions import literals

_MORE = ("additionalProperties", "unevaluatedProperties", "propertyNames")
_INSIDE = ("items", "unevaluatedItems", "additionalProperties", "unevaluatedProperties")
_SHAPING = {*_MORE, *_INSIDE, "prefixItems", "properties", "patternProperties", "required"}
_SHAPING |= {"contains", "dependentRequired", "minProperties"}
_WHOLE_VALUE: Node = {"const": {}}  # Stands for any part of a const or an enum.


def closure(node: Node, partners: Sequence[Node]) -> Node:
    """The keywords to lay over a schema, so that it allows only what it or a partner names."""
    lists = "properties" in node or any(node.get("patternProperties", {}).values())
    if not lists or "additionalProperties" in node:
        return {}
    names: Node = {}
    patterns: Node = {}
    for part in (node, *partners):
        if _has_whole_values(part) or any(part.get(key, False) is not False for key in _MORE):
            return {}
        needed = [name for each in part.get("dependentRequired", {}).values() for name in each]
        listed = [*part.get("properties", ()), *part.get("required", ()), *needed]
        names |= dict.fromkeys(listed, True)
        patterns |= dict.fromkeys(part.get("patternProperties", ()), True)
    if not patterns and any(p.get("minProperties", 0) > len(names) for p in (node, *partners)):
        return {}
    return {"properties": names, "patternProperties": patterns, "additionalProperties": False}


def is_partner(node: Node) -> bool:
    """Whether a schema's own keywords say anything about the parts of a value."""
    return not _SHAPING.isdisjoint(node) or _has_whole_values(node)


def inner_schemas(partner: Node, name: str | None) -> Iterator[Schema]:
    """Those that may apply to the property `name` of the partner's value, or to any other part."""
    if name in partner.get("properties", ()):
        yield partner["properties"][name]
    else:
        yield from (partner[keyword] for keyword in _INSIDE if keyword in partner)
        yield from partner.get("prefixItems", ())
    yield from partner.get("patternProperties", {}).values()
    yield from own_inner_partners(partner)


def own_inner_partners(node: Node) -> Iterator[Schema]:
    """Those that a schema applies to a part of its value beside that part's own schema."""
    if "contains" in node:
        yield node["contains"]
    if _has_whole_values(node):
        yield _WHOLE_VALUE


def _has_whole_values(node: Node) -> bool:
    """A const or an enum already says which keys there are."""
    return any(isinstance(value, dict | list) for value in literals(node) or ())
