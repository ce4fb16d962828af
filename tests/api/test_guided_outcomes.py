"""A guided request succeeds only with a whole, valid answer, and a failure names its cause."""

import json

import pytest
from tokenizers import AddedToken

from jaxmind import LLM, GenerationConfig, SamplingParams
from jaxmind.protocol.errors import ApiError, check_outcome
from tests.support import tokenizers
from tests.support.checkpoints import SMALL


def schema(value):
    return {"type": "json_schema", "json_schema": {"schema": value}}


def choice(*texts):
    return {"type": "choice", "choice": list(texts)}


def run(llm, response_format, prompt="a", likes=(), **fields):
    """The model prefers the tokens that it `likes`, the first one most."""
    ids = llm.tokenizer.convert_tokens_to_ids(list(likes))
    bias = {token: 100 - 30 * rank for rank, token in enumerate(ids)}
    params = SamplingParams(
        temperature=0, response_format=response_format, logit_bias=bias, **fields
    )
    [output] = llm.generate([prompt], params)
    deltas = list(llm.stream([prompt], params))
    assert "".join(delta.text for delta in deltas) == output.text
    assert (deltas[-1].finish_reason, deltas[-1].error) == (output.finish_reason, output.error)
    return output


def assert_refused(output, cause):
    with pytest.raises(ApiError, match=cause) as refusal:
        check_outcome(output)
    assert refusal.value.status == 400 and "float16" not in output.error


def test_the_answer_follows_the_thought(llm):
    output = run(llm, schema({"const": 7}), "<think>\nSo.</think", likes=["</s>", ">", "Ċ"])
    assert (output.text, output.finish_reason) == (">\n\n\n\n7", "stop")


def test_a_thought_that_never_ends_is_no_success(llm):
    output = run(llm, choice(""), "<think>", likes=["</s>", "a"], max_tokens=5)
    assert (output.text, output.finish_reason) == ("aaaaa", "length")
    assert_refused(run(llm, choice(""), "<think>", likes="a", stop="aa"), "the stop 'aa'")


def test_a_special_end_tag_shows_so_that_the_answer_can_be_found(tiny, tmp_path):
    hf = tokenizers.byte_level()
    hf.add_tokens([AddedToken(tag, special=True) for tag in ("[THINK]", "[/THINK]")])
    hf.save_pretrained(tiny().copy(tmp_path))
    with LLM(tmp_path, decode_burst=3, **SMALL) as llm:
        pair = schema({"const": [1, 2], "not": {"const": 3}})
        output = run(llm, pair, "[THINK]", likes=["[/THINK]", "["])
        assert json.loads(output.text.partition("[/THINK]")[2]) == [1, 2]
        assert run(llm, None, "[THINK]", likes=["[/THINK]"], max_tokens=2).text == ""


def test_a_value_that_fails_the_final_check_is_an_error(llm):
    twins = {"type": "array", "items": {"type": "null"}, "uniqueItems": True, "maxItems": 2}
    output = run(llm, schema(twins), likes="n,")
    assert json.loads(output.text) == [None, None]
    assert_refused(output, r"^response_format .* \$ breaks uniqueItems")
    assert run(llm, schema(twins), likes="n]").finish_reason == "stop"
    assert_refused(
        run(llm, schema({"type": "integer", "not": {"const": 7}}), likes=["</s>", "7"]), "not"
    )


def test_a_stop_is_an_error_unless_what_it_leaves_satisfies_the_grammar(llm):
    b = llm.tokenizer.convert_tokens_to_ids("b")
    for stop in ({"stop": "b"}, {"stop_token_ids": [b]}):
        for whole in ("abc", "ab"):
            assert_refused(run(llm, choice(whole), **stop), "^response_format .* cut the output")
        output = run(llm, choice("abc", "a"), likes="b", **stop)
        assert (output.text, output.finish_reason) == ("a", "stop")
    named = {"type": "lark", "lark": 'start: "a" <s>'}
    assert run(llm, named, stop="<s>").finish_reason == "stop"


def test_a_stop_of_whitespace_may_complete_the_grammar(llm):
    output = run(llm, choice("ab\n"), stop="\n")
    assert (output.text, output.finish_reason) == ("ab", "stop")
    for whole in ("a\nb", "a\n\n"):
        assert_refused(run(llm, choice(whole), stop="\n"), "cut the output")


def test_bans_that_leave_no_token_are_the_requests_fault(llm):
    assert_refused(run(llm, choice("a"), bad_words=["a"]), "^response_format .* banned")
    assert_refused(run(llm, choice("ab"), bad_words=["ab"]), "^response_format .* banned")
    assert_refused(run(llm, {"type": "lark", "lark": 'start: "a" </s>'}), "demands EOS")
    assert_refused(run(llm, None, stop_token_ids=range(260), min_tokens=1), "^bans leave no token")


def nested(levels):
    value = {"type": "null"}
    for _ in range(levels - 1):
        value = {"type": "array", "items": value}
    return value


@pytest.mark.parametrize("settings", [SamplingParams, GenerationConfig])
def test_a_schema_that_is_too_deep_is_refused_with_the_limit(settings):
    for deep in (nested(121), nested(900), nested(5000), '{"items":' * 900 + "{}" + "}" * 900):
        with pytest.raises(ValueError, match="the limit is 120 levels"):
            settings(response_format=schema(deep))
    settings(response_format=schema({"const": '\\"' + "[" * 900}))


def test_the_deepest_schema_runs(llm):
    assert run(llm, schema(nested(120) | {"not": {"const": 1}}), likes="]").text == "[]"
