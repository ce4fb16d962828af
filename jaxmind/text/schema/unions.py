"""Compares JSON values, and decides whether the branches of a `oneOf` exclude each other."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from jaxmind.text.schema.normal_form import Node, Schema

ResolveRef = Callable[[Schema], Node]  # Returns the target of a schema that has only a $ref.


def are_exclusive(branches: list[Schema], resolve_ref: ResolveRef, tag: str | None) -> bool:
    """True only if no value can match two branches. `tag` is the union's discriminator, which
    counts as required in every branch that lists it."""
    nodes = [resolve_ref(branch) for branch in branches]
    if _are_disjoint(map(literals, nodes)) or _are_disjoint(map(_types, nodes)):
        return True
    objects = [node for node in nodes if "object" in (_types(node) or ["object"])]
    others = [_types(node) for node in nodes if node.get("type") != "object"]
    if not objects or not _are_disjoint([["object"], *others]):
        return False
    # Objects are exclusive if they all require one property, and allow different values for it.
    required_by_all = set.intersection(*({tag, *node.get("required", ())} for node in objects))
    for name in required_by_all:
        schemas = (resolve_ref(node.get("properties", {}).get(name, True)) for node in objects)
        if _are_disjoint(map(literals, schemas)):
            return True
    return False


def literals(node: Node) -> list[Any] | None:
    """The values that a schema allows, if it lists them."""
    return [node["const"]] if "const" in node else node.get("enum")


def are_distinct(values: list[Any]) -> bool:
    return _are_disjoint([value] for value in values)


def _hashable(value: Any) -> Hashable:
    """A key that follows JSON's equality: 1 equals 1.0, but does not equal true."""
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return "array", *map(_hashable, value)
    return isinstance(value, bool), value


def _types(node: Node) -> list[str] | None:
    if "type" not in node:
        return None
    names = [node["type"]] if isinstance(node["type"], str) else node["type"]
    return ["number" if name == "integer" else name for name in names]


def _are_disjoint(groups: Iterable[list[Any] | None]) -> bool:
    """Whether no value is in two groups. A group of None means every value."""
    seen: set[Hashable] = set()
    for group in groups:
        if group is None or not seen.isdisjoint(values := set(map(_hashable, group))):
            return False
        seen |= values
    return True
