"""A real checkpoint through the pipeline: sampling under JSON schemas."""

import json

import pytest

from jaxmind import GenerationConfig, TurbomindEngineConfig, pipeline
from tests.support.checkpoints import SMOLLM

pytestmark = [pytest.mark.optimised, pytest.mark.cpu_defaults]


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


WORD = {"type": "string", "maxLength": 12}
AGE = {"type": "integer", "minimum": 0, "maximum": 120}
SCHEMAS = [
    {"type": "boolean"},
    {"enum": ["red", "green", None, 3]},
    record(name=WORD, age=AGE),
    record(price={"type": "number", "exclusiveMinimum": 0, "maximum": 10}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}),
    {"type": "array", "items": AGE, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [WORD, {"const": "é"}], "items": False, "minItems": 2},
    {"anyOf": [record(ok={"const": True}), record(error=WORD)]},
    {
        "$defs": {"node": record(next={"anyOf": [{"$ref": "#/$defs/node"}, AGE]})},
        "$ref": "#/$defs/node",
    },
]


@pytest.fixture(scope="module")
def pipe():
    sizes = {"session_len": 256, "max_batch_size": 64, "max_prefill_token_num": 0}
    with pipeline(SMOLLM, TurbomindEngineConfig(cache_max_entry_count=80, **sizes)) as pipe:
        yield pipe


@pytest.mark.integration
def test_200_samples_over_10_schemas_validate(pipe):
    import jsonschema

    configs = [
        GenerationConfig(
            max_new_tokens=32,
            do_sample=True,
            temperature=1.0,
            random_seed=i,
            response_format={"type": "json_schema", "json_schema": {"schema": SCHEMAS[i // 20]}},
        )
        for i in range(200)
    ]
    responses = pipe(["JSON:"] * 200, configs, do_preprocess=False)
    assert {response.finish_reason for response in responses} <= {"stop", "length"}
    for i, schema in enumerate(SCHEMAS):
        finished = [r.text for r in responses[20 * i : 20 * i + 20] if r.finish_reason == "stop"]
        assert len(finished) >= 10 and len(set(finished)) > 1
        for text in finished:
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
