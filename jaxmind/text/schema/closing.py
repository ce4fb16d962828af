"""Closes objects: if a schema lists properties, the output gets no others unless it allows them.

Several schemas may describe one object, through `allOf` or a `$ref` with sibling keywords. They are
called each other's *partners*. Each must also allow the properties that its partners name.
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
# A placeholder partner for values inside a const or an enum. It stops them from being closed.
_COMPOUND_LITERAL: Node = {"const": {}}


def closing_keywords(node: Node, partners: Sequence[Node]) -> Node:
    """The keywords to add to `node`, so that it allows only the properties that it or a partner
    names. Empty if the object must stay open."""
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
    """Whether a schema's own keywords constrain the properties or items of a value."""
    return not _STRUCTURE_KEYWORDS.isdisjoint(node) or _has_compound_literals(node)


def inner_schemas(partner: Node, name: str | None) -> Iterator[Schema]:
    """The subschemas of `partner` that may apply to the property `name`. With `name=None`, those
    that may apply to an item or to an unlisted property."""
    if name in partner.get("properties", ()):
        yield partner["properties"][name]
    else:
        yield from (partner[keyword] for keyword in _CHILD_KEYWORDS if keyword in partner)
        yield from partner.get("prefixItems", ())
    yield from partner.get("patternProperties", {}).values()
    yield from own_inner_partners(partner)


def own_inner_partners(node: Node) -> Iterator[Schema]:
    """The schemas that `node` applies to its items or properties in addition to their own."""
    if "contains" in node:
        yield node["contains"]
    if _has_compound_literals(node):
        yield _COMPOUND_LITERAL


def _has_compound_literals(node: Node) -> bool:
    """Whether a const or an enum lists objects or arrays, and so already fixes their keys."""
    return any(isinstance(value, dict | list) for value in literals(node) or ())
