"""Closes objects: one that lists properties gets no others, unless its schema allows them.

Several schemas may describe one object, through `allOf` or a `$ref` with siblings. Each must leave
room for the properties that the others, its *partners*, name.
"""

from collections.abc import Iterator, Sequence

from jaxmind.text.schema.normal_form import Node, Schema
from jaxmind.text.schema.unions import literals

_EXTRA_KEY_KEYWORDS = ("additionalProperties", "unevaluatedProperties", "propertyNames")
_CHILD_KEYWORDS = ("items", "unevaluatedItems", "additionalProperties", "unevaluatedProperties")
_STRUCTURE_KEYWORDS = {
    *_EXTRA_KEY_KEYWORDS,
    *_CHILD_KEYWORDS,
    "prefixItems",
    "properties",
    "patternProperties",
    "required",
}
_STRUCTURE_KEYWORDS |= {"contains", "dependentRequired", "minProperties"}
_COMPOUND_LITERAL: Node = {"const": {}}  # Stands for any part of a const or an enum.


def closing_keywords(node: Node, partners: Sequence[Node]) -> Node:
    """The keywords to lay over a schema, so that it allows only what it or a partner names."""
    lists_keys = "properties" in node or any(node.get("patternProperties", {}).values())
    if not lists_keys or "additionalProperties" in node:
        return {}
    names: Node = {}
    patterns: Node = {}
    for part in (node, *partners):
        allows_extra = any(part.get(key, False) is not False for key in _EXTRA_KEY_KEYWORDS)
        if allows_extra or _has_compound_literals(part):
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
    return not _STRUCTURE_KEYWORDS.isdisjoint(node) or _has_compound_literals(node)


def inner_schemas(partner: Node, name: str | None) -> Iterator[Schema]:
    """Those that may apply to the property `name` of the partner's value, or to any other part."""
    if name in partner.get("properties", ()):
        yield partner["properties"][name]
    else:
        yield from (partner[keyword] for keyword in _CHILD_KEYWORDS if keyword in partner)
        yield from partner.get("prefixItems", ())
    yield from partner.get("patternProperties", {}).values()
    yield from own_inner_partners(partner)


def own_inner_partners(node: Node) -> Iterator[Schema]:
    """Those that a schema applies to a part of its value beside that part's own schema."""
    if "contains" in node:
        yield node["contains"]
    if _has_compound_literals(node):
        yield _COMPOUND_LITERAL


def _has_compound_literals(node: Node) -> bool:
    """A const or an enum already says which keys there are."""
    return any(isinstance(value, dict | list) for value in literals(node) or ())
