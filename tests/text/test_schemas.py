"""What a JSON Schema lets through, without a model. pydantic and jsonschema are the references."""

import datetime
import enum
import ipaddress
import json
import random
import re
import sys
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import jsonschema
import numpy as np
import pydantic
import pytest
import regex
from pydantic import BaseModel, Field, TypeAdapter

from jaxmind.response_format import Grammar
from jaxmind.text.grammar import GrammarCompiler
from jaxmind.text.guide import GrammarError
from jaxmind.text.masks import allowed_tokens
from jaxmind.text.tokenizer import Tokenizer
from tests.support import tokenizers

# Written by zod 4.6's toJSONSchema, and for v3 by zod-to-json-schema 3.25.
ZOD = json.loads((Path(__file__).parents[1] / "data" / "zod-schemas.json").read_text())
HF = tokenizers.byte_level()
COMPILER = GrammarCompiler(Tokenizer(HF), len(HF), {HF.eos_token_id})


def guide_for(schema):
    return COMPILER.guide(Grammar("json_schema", json.dumps(schema)), 0)


def verdict(schema, value):
    """Whether a value is "fine", is "masked" while decoding, or "fails" at the end."""
    guide, text = guide_for(schema), json.dumps(value, ensure_ascii=False)
    for token in HF.encode(text, add_special_tokens=False):
        if not guide.matcher.validate_tokens([token]):
            return "masked"
        guide.advance(token)
    if not guide.matcher.is_accepting():
        return "masked"
    return "fails" if guide.schema_fault() else "fine"


def successes(schema, tries=12):
    """Texts of random tokens that the masks allow and the check passes."""
    rng, texts = random.Random(0), []
    weights = np.ones(len(HF))
    weights[HF.convert_tokens_to_ids(list('"]},z'))] = 12
    for _ in range(tries):
        guide, tokens = guide_for(schema), []
        while len(tokens) < 400:
            tokens += rng.choices(range(len(HF)), weights * allowed_tokens(guide))
            if guide.advance(tokens[-1]):
                texts += [] if guide.schema_fault() else [HF.decode(tokens, True)]
                break
    return texts


class City(BaseModel):
    city: str


class Open(BaseModel, extra="allow"):
    city: str


class Colour(enum.Enum):
    RED = "r"
    GREEN = "g"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    purrs: bool = True


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Pet | None" = None


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


class Trip(BaseModel):
    properties: City
    stops: list[City | None] = Field(default=[], max_length=2, description="In order")
    by_name: dict[Colour, City] = {}


GUIDED_TYPES = [
    *(City, Trip, Pet, Pet | None, dict[Colour, bool], dict[Level, bool], set[Colour]),
    *(dict[UUID, bool], dict[datetime.date, bool], dict[pydantic.constr(pattern="^a+$"), bool]),
    *(Path, bytes, pydantic.SecretStr, pydantic.UUID4, pydantic.UUID1, pydantic.Base64Bytes),
    *(datetime.date, datetime.time, datetime.datetime, pydantic.IPvAnyAddress),
    *(ipaddress.IPv4Interface, tuple[bool, Colour], pydantic.conint(gt=3, lt=90, multiple_of=7)),
]
CHECKED_TYPES = [
    *(set[bool], frozenset[pydantic.conint(ge=0, le=3)], re.Pattern),
    *(dict[pydantic.constr(max_length=3), bool], ipaddress.IPv4Network),
    pydantic.constr(pattern=re.compile(r"^(?=.*[a-m])(?!a)[a-z]{3}$")),
]


@pytest.mark.filterwarnings("ignore::FutureWarning")  # re's, about random patterns.
@pytest.mark.parametrize("kind", GUIDED_TYPES + CHECKED_TYPES, ids=lambda kind: str(kind)[:50])
def test_pydantic_accepts_every_success(kind):
    adapter = TypeAdapter(kind)
    texts = successes(adapter.json_schema(), 40 if kind is ipaddress.IPv4Network else 12)
    assert len(texts) == 12 if kind in GUIDED_TYPES else texts
    for text in texts:
        adapter.validate_json(text)


@pytest.mark.parametrize(
    "value",
    [
        Decimal("-1.50"),
        datetime.timedelta(days=2, hours=3),
        Fraction(1, 3),
        datetime.date(2000, 2, 29),
    ],
)
def test_what_pydantic_writes_can_be_generated(value):
    adapter = TypeAdapter(type(value))
    assert verdict(adapter.json_schema(), adapter.dump_python(value, mode="json")) == "fine"


@pytest.mark.parametrize("name", ZOD)
def test_zods_schemas_give_valid_values(name):
    schema, texts = ZOD[name], successes(ZOD[name])
    assert texts
    for text in texts:
        if name == "emoji":  # jsonschema's patterns lack \p.
            assert regex.search(schema["pattern"], json.loads(text))
        else:
            exact = json.loads(json.dumps(schema), parse_float=Decimal)
            jsonschema.validate(json.loads(text, parse_float=Decimal), exact)


def listing(*names, **keywords):
    return {"properties": {name: {"type": "integer"} for name in names}, **keywords}


A, AB, ABZ = {"a": 1}, {"a": 1, "b": 1}, {"a": 1, "b": 1, "z": 1}
CITY = {"city": ""}
BASE = {"$defs": {"base": listing("a")}}
REF = {"$ref": "#/$defs/base"}


@pytest.mark.parametrize(
    ("schema", "listed", "invented"),
    [
        (City.model_json_schema(), CITY, CITY | A),
        (Trip.model_json_schema(), {"properties": CITY}, {"properties": CITY | A}),
        ({"properties": {}}, {}, A),
        ({"items": {"anyOf": [listing("a"), listing("b")]}}, [A, {"b": 1}], [AB]),
        ({"allOf": [listing("a"), listing("b")]}, AB, ABZ),
        (BASE | REF | listing("b"), AB, ABZ),
        (BASE | {"prefixItems": [REF | listing("b"), REF]}, [AB, A], [AB, AB]),
        (listing("a", anyOf=[listing("b"), listing("z")]), AB, ABZ),
        (listing("a", required=["b"]), AB, ABZ),
        (listing("a", patternProperties={"^b": {}}), AB, ABZ),
        (listing("a", anyOf=[{}], patternProperties={"^b": {}}), AB, ABZ),
        ({"allOf": [listing("a"), {"patternProperties": {"^b": {}}}]}, AB, ABZ),
        (listing("a", dependentRequired={"a": ["b"]}), AB, ABZ),
        (listing("a", **{"if": {"required": ["a"]}, "then": listing("b")}), AB, ABZ),
        ({"allOf": [{"properties": {"x": listing(k)}} for k in "ab"]}, {"x": AB}, {"x": ABZ}),
        ({"allOf": [{"items": listing(k)} for k in "ab"]}, [AB], [ABZ]),
    ],
)  # fmt: skip
def test_an_object_that_lists_properties_gets_no_others(schema, listed, invented):
    jsonschema.validate(listed, schema)
    assert (verdict(schema, listed), verdict(schema, invented)) == ("fine", "masked")


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (Open.model_json_schema(), {"city": "", "z": 1}),
        ({"type": "object"}, AB),
        (listing("a", additionalProperties={"type": "integer"}), AB),
        (listing("a", unevaluatedProperties=True), AB),
        (listing("a", minProperties=2), AB),
        ({"allOf": [listing("a"), {"additionalProperties": True}]}, AB),
        (listing("a", const=AB), AB),
        ({"properties": {"x": listing("a")}, "enum": [{"x": AB}]}, {"x": AB}),
        ({"const": listing("a")}, listing("a")),
        ({"enum": [REF, {"format": "path"}], "default": REF}, REF),
        ({"properties": {"not": {}, "$ref": {}, "format": {}}}, {"not": 1, "$ref": 1, "format": 1}),
        ({"$ref": "#a", "$defs": {"x": {"$anchor": "a", "const": 1}}}, 1),
        ({"$id": "urn:x", "$ref": "#/$defs/a~1b%20", "$defs": {"a/b ": {"const": 1}}}, 1),
        ({"$id": "https://a.test/x", "$ref": "y", "$defs": {"y": {"$id": "y", "const": 1}}}, 1),
        ({"type": "array", "items": {"$ref": "#"}}, [[[]], []]),
        ({"items": {"id": "label", "$ref": "#/$defs/x"}, "$defs": {"x": {"const": 1}}}, [1]),
    ],
)  # fmt: skip
def test_what_a_schema_allows_expressly_stays_allowed(schema, value):
    jsonschema.validate(value, schema)
    assert verdict(schema, value) == "fine"


OLD = {"$schema": "http://json-schema.org/draft-04/schema#"}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"uniqueItems": True}, [1, True, A], [A, A]),
        ({"contains": {"const": 1}, "minContains": 2}, [1, 2, 1], [1, 2]),
        ({"not": {"const": 1}}, 2, 1),
        ({"not": {"type": "string", "format": "ipv4"}}, "1.2.3", "1.2.3.4"),
        ({"if": {"minimum": 5}, "then": {"multipleOf": 2}}, 3, 7),
        ({"oneOf": [{"minimum": 2}, {"maximum": 4}]}, 5, 3),
        ({"oneOf": [listing("a", required=["a"]), listing("b")]}, {"b": 1}, A),
        (listing("a", "b", dependentRequired={"b": ["a"]}), AB, {"b": 1}),
        (listing("a", "b", dependentSchemas={"b": {"required": ["a"]}}), AB, {"b": 1}),
        (listing("a", "b", "z", maxProperties=2), AB, ABZ),
        (listing("a", "b", minProperties=1), A, {}),
        (listing("a", "b", maxProperties=1), A, AB),
        ({"propertyNames": {"maxLength": 1}}, A, {"aa": 1}),
        ({"prefixItems": [{}], "unevaluatedItems": False}, [1], [1, 2]),
        ({"pattern": r"^(?!ab)[a-c]+(?<!c)$"}, "ba", "aba"),
        ({"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "-1.5", "-."),  # pydantic 2.12's Decimal.
        ({"pattern": r"^(a|b)\1$"}, "aa", "ab"),
        ({"pattern": r"\bcat\b"}, "a cat", "cats"),
        ({"format": "date"}, "2024-02-29", "2023-02-29"),
        ({"maximum": 2**59 - 1, "type": "integer"}, 5, 2**59),
        ({"maximum": 2**60 - 1, "type": "integer"}, 5, 2**60),
        ({"minimum": -(2**63), "maximum": 2**63 - 1, "type": "integer"}, -5, 2**63),
        ({"minimum": -3.4e38, "exclusiveMaximum": 3.4e38, "type": "number"}, 0.5, -1e39),
        (
            OLD | {"items": {"$ref": "#x"}, "definitions": {"x": {"id": "#x", "enum": [1]}}},
            [1],
            [2],
        ),
        (OLD | {"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        (OLD | listing("a", "b", dependencies={"b": ["a"]}), AB, {"b": 1}),
        ({"not": {"const": 1}, "x-guidance": {"lenient": True}}, 2, 1),
    ],
)
def test_no_keyword_is_ignored(schema, good, bad):
    kind = jsonschema.validators.validator_for(schema)
    reference = kind(schema, format_checker=kind.FORMAT_CHECKER)
    assert reference.is_valid(good) and not reference.is_valid(bad)
    assert verdict(schema, good) == "fine" != verdict(schema, bad)


@pytest.mark.parametrize("value", [{}, A, {"b": 1}, AB])
def test_a_property_may_say_itself_that_it_is_required(value):
    marked = {name: {"type": "integer", "required": name == "a"} for name in "ab"}
    schema = {"type": "object", "properties": marked}
    assert (verdict(schema, value) == "fine") == jsonschema.Draft3Validator(schema).is_valid(value)


def test_the_digits_of_an_int64_come_to_an_end():
    int64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
    assert [verdict(int64, value) for value in (9 * 10**18, 10**19)] == ["fine", "masked"]


def test_keywords_newer_than_the_declared_draft_count_too():
    assert verdict(OLD | {"const": 1}, 2) == "masked"


def test_multiples_are_exact_in_the_check():
    assert verdict({"uniqueItems": True, "items": {"multipleOf": 0.01}}, [0.07]) == "fine"


def test_only_schemas_that_need_the_check_need_jsonschema(monkeypatch):
    for module in ("jsonschema", "referencing"):
        monkeypatch.setitem(sys.modules, module, None)
    for kind in GUIDED_TYPES:
        guide_for(TypeAdapter(kind).json_schema() | {"title": "compiled afresh"})
    guide_for(ZOD["discriminatedUnion"] | {"title": "compiled afresh"})
    with pytest.raises(GrammarError, match="pip install jsonschema"):
        guide_for({"not": {"const": "compiled afresh"}})


def test_a_check_that_takes_too_long_is_a_failure(monkeypatch):
    monkeypatch.setattr("jaxmind.text.schema.check.MAX_SECONDS", 0.02)
    assert verdict({"pattern": r"^(?=(a|a?)+\1$)"}, "a" * 60 + "!") == "fails"
    doubling = {str(i): {"anyOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(40)}
    assert verdict({"not": {"$ref": "#/$defs/0"}, "$defs": doubling | {"40": False}}, 1) == "fails"


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"not": {"$ref": "https://example.invalid/a"}}, "nothing is fetched"),
        ({"$ref": "#/$defs/missing"}, "is not in the schema"),
        ({"pattern": "("}, "cannot be read"),
        ({"properties": {"a": 1}}, "1 is not a schema"),
        ({"required": "a"}, "required is 'a'"),
        ({"not": {"$dynamicRef": "#a"}}, r"\$dynamicRef"),
        ({"allOf": [listing(f"k{i}") for i in range(50)]}, "too complex"),
        (False, "nsatisfiable"),
    ],
)
def test_a_bad_schema_is_explained(schema, cause, monkeypatch):
    monkeypatch.setattr("jaxmind.text.schema.guiding._MAX_STEPS", 1000)
    with pytest.raises(GrammarError, match=f"^response_format is invalid: .*{cause}"):
        guide_for(schema)


def test_an_unknown_format_is_reported(caplog):
    assert verdict({"type": "string", "format": "colour"}, "any") == "fine"
    assert "'colour' is unknown" in caplog.text
