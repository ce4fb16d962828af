"""Stops and bad words that spell special tokens."""

import pytest

from jaxmind import SamplingParams

BOS, EOS = 258, 259  # <s> and </s>


def eager(token, **fields):
    return SamplingParams(temperature=0, max_tokens=6, logit_bias={token: 100}, **fields)


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({"stop": "<s>"}, 1),
        ({"stop": "<s><s>"}, 2),
        ({"stop": "<s>", "min_tokens": 3}, 4),
    ],
)
def test_a_special_token_is_seen_by_stops(llm, fields, count):
    [output] = llm.generate([[1]], eager(BOS, **fields))
    assert (output.token_ids, output.text, output.finish_reason) == ([BOS] * count, "", "stop")


def test_eos_is_a_stop_if_it_is_named_under_ignore_eos(llm):
    [output] = llm.generate([[1]], eager(EOS, stop="</s>", ignore_eos=True))
    assert (output.token_ids, output.finish_reason) == ([EOS], "stop")


@pytest.mark.parametrize(
    ("stop", "text", "count"),
    [("\n<s>user", "a", 7), ("<s>u", "a\n", 4), ("\nus", "a", 5), ("r</s>", "a\nuse", 8)],
)
def test_stops_that_mix_text_and_special_tokens(llm, stop, text, count):
    # The model says all of "a\n<s>user" and then </s>, though the grammar would let it end sooner.
    lark = {"type": "lark", "lark": 'start: "a" ("\\n" (<s> /user?/ "!"?)?)?'}
    bias = {EOS: -50, 100: -100, 101: -100, llm.tokenizer.convert_tokens_to_ids("!"): -100}
    params = SamplingParams(temperature=0, stop=stop, response_format=lark, logit_bias=bias)
    [output] = llm.generate([[1]], params)
    assert (output.text, len(output.token_ids), output.finish_reason) == (text, count, "stop")
    assert "".join(delta.text for delta in llm.stream([[1]], params)) == text


@pytest.mark.parametrize(("word", "banned"), [("<s>", [BOS]), ("<s><s>", [BOS, BOS])])
def test_bad_words_ban_special_tokens(llm, tiny, word, banned):
    [output] = llm.generate([[1]], eager(BOS, bad_words=[word], ignore_eos=True))
    options = {"sequence_bias": [[[BOS], 100.0]], "suppress_tokens": list(range(260, 331))}
    assert output.token_ids == tiny().greedy([1], 6, bad_words_ids=[banned], **options)
