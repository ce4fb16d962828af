import json
import re

import pytest

from jaxmind import SamplingParams
from tests.support.checkpoints import random_prompts

LARK = 'start: "(" ITEM ("+" ITEM)~0..3 ")"\nITEM: /[0-9]/'


def schema(value):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": value}}


def regex(pattern):
    return {"type": "regex_schema", "regex_schema": pattern}


def guided(response_format, **fields):
    return SamplingParams(
        **{"max_tokens": 60, "seed": 0, **fields}, response_format=response_format
    )


@pytest.mark.parametrize(
    ("response_format", "pattern"),
    [
        (regex(r"^\d{3}/[a-f]{1,9}\n$"), r"[0-9]{3}/[a-f]{1,9}\n"),
        (regex("[0-9]+"), "[0-9]+"),
        ({"type": "choice", "choice": ["a", "ab", 'é "🦜"\n', "a.c", ""]}, 'a|ab|é "🦜"\n|a\\.c|'),
        ({"type": "lark", "lark": LARK}, r"\(\d(\+\d){0,3}\)"),
        (schema({"type": "boolean"}), "true|false"),
        (schema('{"enum": [1, null]}'), "1|null"),
    ],
)
def test_each_kind_of_grammar(llm, response_format, pattern):
    [output] = llm.generate([[1, 2]], guided(response_format, n=12, temperature=3))
    assert all(sample.finish_reason == "stop" for sample in output.samples)
    assert all(re.fullmatch(pattern, sample.text) for sample in output.samples)
    assert len({sample.text for sample in output.samples}) > 1


def test_any_json_object(llm):
    closers = {llm.tokenizer.convert_tokens_to_ids(c): 8 for c in '"}]'}
    [output] = llm.generate([[1]], guided({"type": "json_object"}, n=12, logit_bias=closers))
    finished = [json.loads(s.text) for s in output.samples if s.finish_reason == "stop"]
    assert any(finished) and all(isinstance(value, dict) for value in finished)


@pytest.mark.parametrize("patience", [-1, 1e9], ids=["masks on other threads", "masks on this one"])
def test_greedy_tokens_are_transformers_best_allowed_ones(
    llm, cramped_llm, tiny, monkeypatch, patience
):
    monkeypatch.setattr("jaxmind.text.masks._WAKING_SECONDS", patience)
    digits = llm.tokenizer.convert_tokens_to_ids(list("0123456789"))
    prompts = random_prompts(20, 30, 17)
    expected = [tiny().greedy(p, 20, prefix_allowed_tokens_fn=lambda *_: digits) for p in prompts]
    preemptions = cramped_llm.metrics().preemptions
    for engine in (llm, cramped_llm):
        outputs = engine.generate(prompts, guided(regex("[0-9]{20}"), temperature=0, logprobs=0))
        assert [output.token_ids for output in outputs] == expected
    assert cramped_llm.metrics().preemptions > preemptions
    raw = tiny().logprobs(prompts[0] + expected[0])[range(19, 39), expected[0]]
    assert outputs[0].logprobs == pytest.approx(raw, abs=1e-4)


def test_forty_schemas_and_some_bad_ones_among_unconstrained_requests(llm):
    import jsonschema

    schemas = [
        {
            "type": "object",
            "properties": {f"k{i}": {"enum": [i, -i]}},
            "required": [f"k{i}"],
            "additionalProperties": False,
        }
        for i in range(40)
    ]
    bad = {
        "nonsense": schema({"type": "nonsense"}),
        "unclosed group": regex("("),
        "missing": {"type": "lark", "lark": "start: missing"},
        "no output satisfies": regex("[a&&b]"),
        "not JSON": schema("{"),
        "Unsatisfiable": schema({"type": "integer", "minimum": 2, "maximum": 1}),
    }
    free = SamplingParams(max_tokens=9, seed=1)
    params = [p for each in schemas for p in (guided(schema(each)), free)]
    outputs = llm.generate([[1, 2]] * 86, params + [guided(each) for each in bad.values()])
    for each, output in zip(schemas, outputs[:80:2], strict=True):
        jsonschema.validate(json.loads(output.text), each)
    alone = llm.generate([[1, 2]] * 40, free)
    assert [o.token_ids for o in outputs[1:80:2]] == [o.token_ids for o in alone]
    for cause, output in zip(bad, outputs[80:], strict=True):
        assert output.finish_reason == "error" and cause in output.error


def test_the_end_waits_for_the_grammar_and_then_for_min_tokens(llm):
    eager = {100: 100, llm.tokenizer.eos_token_id: 100}

    def text(pattern, **fields):
        [output] = llm.generate([[1]], guided(regex(pattern), logit_bias=eager, **fields))
        return output.text, output.finish_reason

    assert text("a{3,}") == ("aaa", "stop")
    assert text("a{3,}", min_tokens=5) == ("aaaaa", "stop")
    assert text("a{3}", min_tokens=20) == text("a{3}", ignore_eos=True) == ("aaa", "stop")
    assert text("a{3,}", ignore_eos=True, max_tokens=7) == ("a" * 7, "length")
    assert text("a{3}", max_tokens=2) == ("aa", "length")
    assert text("a{3}", bad_words=["aa"])[1] == "error"


def test_long_chains_of_definitions_do_not_overflow_the_stack(llm):
    arrays = {f"{i}": {"type": "array", "items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(4000)}
    formats = [
        schema({"$ref": "#/$defs/0", "$defs": arrays | {"4000": {"type": "null"}}}),
        *(
            {
                "type": "lark",
                "lark": f'start: {x}0\n{x}9000: "b"\n'
                + "".join(f'{x}{i}: "a" {x}{i + 1}\n' for i in range(9000)),
            }
            for x in "rT"
        ),
    ]
    outputs = llm.generate([[1]] * 3, [guided(each, max_tokens=2) for each in formats])
    assert [output.text[0] for output in outputs] == ["[", "a", "a"]
