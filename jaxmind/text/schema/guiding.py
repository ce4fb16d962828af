"""Rewrites a schema into one that llguidance can follow, and reports whether any rule was lost.

`closing.py` explains what a schema's partners are.
"""

import json
from collections.abc import Iterable
from itertools import permutations
from typing import NamedTuple

from jaxmind.text.schema.closing import (
    closing_keywords,
    inner_schemas,
    is_partner,
    own_inner_partners,
)
from jaxmind.text.schema.formats import CHECKED_FORMATS
from jaxmind.text.schema.normal_form import BOUNDS, DEFS, Node, Schema, map_subschemas
from jaxmind.text.schema.patterns import guiding_pattern
from jaxmind.text.schema.unions import are_distinct, are_exclusive, literals

# llguidance rejects these keywords, so they can only be checked on the finished value.
_UNGUIDED = {"not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems"}
_UNGUIDED |= {"dependentRequired", "dependentSchemas", "propertyNames"}
_UNGUIDED |= {"unevaluatedItems", "unevaluatedProperties"}
# These keywords' schemas apply to the value itself, not to its properties or items.
_IN_PLACE = ("$ref", "allOf", "anyOf", "oneOf")
_EXACT_INTEGERS = 2**53  # llguidance holds numbers as floats.
_MAX_BOUND = 10**18  # llguidance cannot compile a range whose bounds do not fit in 64 bits.
_MAX_ENUMERATED_ITEMS = 5  # Five values give 326 arrays without repeats.
# Partners can multiply at each level of nesting. This many steps take a second or two.
_MAX_STEPS = 1_000_000


class GuidingSchema(NamedTuple):
    schema: Node
    is_exact: bool  # Whether every value that `schema` allows is valid under the original.


class _Context(NamedTuple):
    """The constraints that other schemas put on the value that a schema describes."""

    partners: tuple[Node, ...] = ()
    tags: tuple[str, ...] = ()  # The discriminators of the unions that the schema is a branch of.


def guiding_schema(root: Node) -> GuidingSchema:
    """`root` must come from `normal_form.read_schema`."""
    return _Rewriter(root["$defs"]).run(root)


class _Rewriter:
    def __init__(self, defs: dict[str, Schema]) -> None:
        self._defs = defs
        self._is_exact, self._steps = True, 0
        # A definition is rewritten once for each distinct context that refers to it.
        self._uses: list[tuple[Schema, _Context]] = []
        self._numbers: dict[object, int] = {}

    def run(self, root: Node) -> GuidingSchema:
        top = self._rewrite_node({k: v for k, v in root.items() if k != "$defs"}, _Context())
        defs = {str(number): self._rewrite(*use) for number, use in enumerate(self._uses)}
        return GuidingSchema(top | {"$defs": defs}, self._is_exact)

    def _rewrite(self, schema: Schema, context: _Context) -> Schema:
        return schema if isinstance(schema, bool) else self._rewrite_node(schema, context)

    def _rewrite_node(self, node: Node, context: _Context) -> Node:
        self._count_steps(1 + len(context.partners))
        groups = self._groups_in_place(node)
        own = [node] if is_partner(node) else []
        # The partners that each group contributes. If there is only one group and the node adds no
        # structure, as with a bare $ref, no schema needs them.
        nested = [
            (key, partner)
            for key, group in groups.items()
            if own or len(groups) > 1
            for partner in self._partners_in(group)
        ]

        applied: Node = {}
        tag = node.get("discriminator", {}).get("propertyName")
        tags = (*context.tags, tag) if tag and tag not in context.tags else context.tags
        for key, group in groups.items():
            self._count_steps(len(nested))
            others = (partner for source, partner in nested if source != key)
            inner = _Context((*context.partners, *own, *others), tags)
            if key == "$ref":
                applied |= self._make_ref(group[0], inner)
            elif isinstance(key, int):
                applied.setdefault("allOf", []).append(self._rewrite(group[0], inner))
            elif key in ("anyOf", "oneOf"):
                union = {"anyOf": [self._rewrite(branch, inner) for branch in group]}
                if "anyOf" in applied:
                    applied.setdefault("allOf", []).append(union)
                else:
                    applied |= union
        if "oneOf" in node and not are_exclusive(node["oneOf"], self._resolve_ref, tag):
            self._is_exact = False

        partners = [*context.partners, *(partner for _, partner in nested)]
        rest = self._rewrite_own(node, partners, tags)
        # llguidance writes properties in the order of the keywords that list them, so keep it.
        first = next((key for key in node if key in (*_IN_PLACE, "properties")), None)
        return rest | applied if first == "properties" else applied | rest

    def _rewrite_own(self, node: Node, partners: list[Node], tags: tuple[str, ...]) -> Node:
        """Rewrite all of a node's keywords except those in `_IN_PLACE`."""

        def rewrite_part(schema: Schema, name: str | None = None) -> Schema:
            self._count_steps(len(partners))
            inner = [each for partner in partners for each in inner_schemas(partner, name)]
            inner += own_inner_partners(node)
            return self._rewrite(schema, _Context(tuple(self._partners_in(inner))))

        out: Node = {}
        for keyword, value in node.items():
            if keyword == "properties":
                out[keyword] = {name: rewrite_part(schema, name) for name, schema in value.items()}
            elif keyword not in (*_IN_PLACE, *_UNGUIDED, "discriminator"):
                out[keyword] = map_subschemas(keyword, value, rewrite_part)
        for keyword, value in closing_keywords(node, partners).items():
            self._count_steps(len(value or ()))
            out[keyword] = (value | out.get(keyword, {})) if value else value
        # Require a union's discriminator. pydantic needs it to parse the value, but lists it as
        # optional if it has a default.
        if present := [tag for tag in tags if tag in node.get("properties", ())]:
            out["required"] = list(dict.fromkeys([*out.get("required", ()), *present]))

        lost = _UNGUIDED & node.keys()
        if "propertyNames" in node and self._guide_property_names(node, out):
            lost.remove("propertyNames")
        if "uniqueItems" in node and self._guide_unique_items(node, out):
            lost.remove("uniqueItems")
        # A list, because the `_guide` functions change `out`, and so must all run.
        exact = [
            not lost,
            _guide_string(out),
            _guide_property_count(out, partners),
            _has_exact_numbers(out),
            _guide_range(out),
        ]
        self._is_exact &= all(exact)
        return out

    def _guide_property_names(self, node: Node, out: Node) -> bool:
        """Express `propertyNames` with other keywords in `out`. Returns whether that is exact."""
        keys = self._resolve_ref(node["propertyNames"])
        rules = {keyword: rule for keyword, rule in keys.items() if keyword != "type"}
        if not rules:
            return keys == {"type": "string"}
        if "patternProperties" in node:
            return False
        listed, value = out.get("properties", {}), out.get("additionalProperties", True)
        if (choices := literals(keys)) is not None:
            # pydantic lists an IntEnum's keys as numbers, but reads them from strings. The check
            # of the finished value must agree, so this changes the original too.
            names = [key if isinstance(key, str) else json.dumps(key) for key in choices]
            node["propertyNames"] = {"enum": names} if names != choices else keys
            self._count_steps(len(names) * len(json.dumps(value)) // 50)
            out["properties"] = {name: listed.get(name, value) for name in names}
            out["additionalProperties"] = False
            return len(rules) == 1
        if listed or "pattern" not in rules or not (pattern := guiding_pattern(rules["pattern"])):
            return False
        out["patternProperties"], out["additionalProperties"] = {pattern: value}, False
        return rules == {"pattern": pattern}

    def _guide_unique_items(self, node: Node, out: Node) -> bool:
        """Express `uniqueItems` as an enum of all valid arrays in `out`, if there are few. Returns
        whether that is exact."""
        if not node["uniqueItems"]:
            return True
        members = literals(self._resolve_ref(node.get("items", True)))
        if members is None or "prefixItems" in node:
            return False
        out["maxItems"] = min(len(members), out.get("maxItems", len(members)))
        if len(members) > _MAX_ENUMERATED_ITEMS or node.get("type") != "array" or literals(node):
            return False
        sizes = range(len(members) + 1)
        arrays = (list(each) for size in sizes for each in permutations(members, size))
        out["enum"] = [array for array in arrays if are_distinct(array)]
        self._count_steps(len(json.dumps(out["enum"])) // 5)
        return True

    def _make_ref(self, target: Schema, context: _Context) -> Node:
        key = id(target), frozenset(map(id, context.partners)), context.tags
        if key not in self._numbers:
            self._numbers[key] = len(self._uses)
            self._uses.append((target, context))
        return {"$ref": f"{DEFS}{self._numbers[key]}"}

    def _partners_in(self, schemas: Iterable[Schema]) -> list[Node]:
        """The schemas that constrain a value's properties or items, among `schemas` and all that
        they reach through $ref, allOf and the like."""
        found, seen, waiting = [], set(), list(schemas)
        for schema in waiting:
            self._count_steps(1)
            if isinstance(schema, dict) and id(schema) not in seen:
                seen.add(id(schema))
                if is_partner(schema):
                    found.append(schema)
                for group in self._groups_in_place(schema).values():
                    waiting += group
        return found

    def _groups_in_place(self, node: Node) -> dict[str | int, list[Schema]]:
        """The schemas that apply to the node's value itself, in groups of alternatives. The key is
        the keyword, except that each member of an allOf is its own group, keyed by its index."""
        groups: dict[str | int, list[Schema]] = {}
        for keyword, value in node.items():
            if keyword == "$ref":
                groups[keyword] = [self._target(node)]
            elif keyword == "allOf":
                groups |= {index: [schema] for index, schema in enumerate(value)}
            elif keyword in ("anyOf", "oneOf"):
                groups[keyword] = value
            elif keyword in ("if", "then", "else"):
                groups[keyword] = [value]
            elif keyword == "dependentSchemas":
                groups[keyword] = list(value.values())
        return groups

    def _target(self, node: Node) -> Schema:
        return self._defs[node["$ref"].removeprefix(DEFS)]

    def _resolve_ref(self, schema: Schema) -> Node:
        """The target of a schema that has only a $ref. The schemas true and false give {}."""
        while isinstance(schema, dict) and schema.keys() == {"$ref"}:
            self._count_steps(1)
            schema = self._target(schema)
        return schema if isinstance(schema, dict) else {}

    def _count_steps(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise ValueError("the schema is too complex: use fewer allOf and $ref with siblings")


def _guide_string(out: Node) -> bool:
    """Drop or loosen a format or pattern that llguidance lacks. Returns True if nothing changed."""
    is_exact = out.get("format") not in CHECKED_FORMATS
    if not is_exact:
        del out["format"]
    if "pattern" in out and (looser := guiding_pattern(out["pattern"])) != out["pattern"]:
        is_exact = False
        out["pattern"] = looser or ""
    return is_exact


def _guide_property_count(out: Node, partners: list[Node]) -> bool:
    """Drop minProperties and maxProperties if llguidance cannot enforce them. Returns True if
    decoding enforces them exactly."""
    counts = {key: out[key] for key in ("minProperties", "maxProperties") if key in out}
    if not counts:
        return True
    is_closed = out.get("additionalProperties") is False and not out.get("patternProperties")
    all_required = out.get("properties", {}).keys() <= set(out.get("required", ()))
    is_simple = all_required or (is_closed and max(counts.values()) <= 1)
    if is_simple and not any("properties" in partner for partner in partners):
        # In an open object a key may be repeated, and llguidance would count it twice.
        return is_closed or counts.get("minProperties", 0) <= 1
    for key in counts:
        del out[key]
    return False


def _guide_range(out: Node) -> bool:
    """Drop bounds that are too large, such as int64's or float32's. Returns True if none was."""
    far = [key for key in ("minimum", "exclusiveMinimum") if out.get(key, 0) < -_MAX_BOUND]
    # An integer's upper bound is kept: it does compile, and it limits the number of digits.
    if out.get("type") != "integer":
        far += [key for key in ("maximum", "exclusiveMaximum") if out.get(key, 0) > _MAX_BOUND]
    for key in far:
        del out[key]
    return not far


def _has_exact_numbers(out: Node) -> bool:
    numbers = [*(literals(out) or ()), *(out.get(bound) for bound in BOUNDS)]
    return all(abs(number) <= _EXACT_INTEGERS for number in numbers if isinstance(number, int))
