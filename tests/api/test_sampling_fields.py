"""Each field of SamplingParams, through the whole engine."""

from collections import Counter

import numpy as np
import pytest

from jaxmind import SamplingParams
from tests.support.checkpoints import VOCAB, random_prompts

PROMPTS = random_prompts(20, 25, 9, 30, seed=5)
PROMPT = PROMPTS[0]
UNSPELLABLE = list(range(260, VOCAB))


def run(llm, prompt=PROMPT, **params):
    [output] = llm.generate(
        [prompt], SamplingParams(**{"ignore_eos": True, "max_tokens": 24} | params)
    )
    return output


def test_a_seed_fixes_the_draws_on_any_schedule(llm, cramped_llm):
    params = SamplingParams(
        1.2, 30, True, seed=7, top_p=0.95, repetition_penalty=1.3, frequency_penalty=0.5
    )
    alone = [llm.generate([prompt], params)[0].token_ids for prompt in PROMPTS]
    before = cramped_llm.metrics().preemptions
    for engine in (llm, cramped_llm):
        assert [output.token_ids for output in engine.generate(PROMPTS, params)] == alone
    assert cramped_llm.metrics().preemptions > before


def test_other_seeds_samples_and_unseeded_requests_all_differ(llm):
    seeded = [run(llm, seed=seed).token_ids for seed in (1, 2**32 + 1, 2**64 + 1, -1)]
    unseeded = [
        output.token_ids for output in llm.generate([PROMPT] * 2, SamplingParams(1, 24, True))
    ]
    several = run(llm, seed=1, n=6)
    assert several.token_ids == several.samples[0].token_ids == seeded[0]
    others = [sample.token_ids for sample in several.samples[1:]]
    assert len({tuple(ids) for ids in seeded + unseeded + others}) == 4 + 2 + 5


def test_samples_share_one_prefill_and_each_is_right(llm, tiny):
    [prompt] = random_prompts(23, seed=77)
    before = llm.metrics().prefix_hit_tokens
    output = run(llm, prompt, n=4, logprobs=0)
    assert llm.metrics().prefix_hit_tokens - before == 3 * 22
    for sample in output.samples:
        exact = tiny().logprobs(prompt + sample.token_ids)[22:-1]
        np.testing.assert_allclose(sample.logprobs, exact[range(24), sample.token_ids], atol=1e-4)


def test_extreme_settings_side_by_side(llm, tiny):
    sharp = [
        {"temperature": 0},
        {"temperature": 1e-6},
        {"temperature": 1e-45},
        {"top_p": 1e-9},
        {"top_p": 1e-300},
        {"top_k": 1},
        {"min_p": 1},
    ]
    disabled = [{"top_k": k, "seed": 3} for k in (-1, 0, VOCAB + 1, 2**40)]
    params = [SamplingParams(max_tokens=12, ignore_eos=True, **p) for p in sharp + disabled]
    tokens = [output.token_ids for output in llm.generate([PROMPT] * len(params), params)]
    greedy = tiny().greedy(PROMPT, 12, suppress_tokens=UNSPELLABLE)
    assert tokens[:7] == [greedy] * 7
    assert tokens[7:] == [tokens[7]] * 4 != [greedy] * 4


def test_tokens_past_the_tokenizer_are_never_sampled(llm):
    assert max(run(llm, temperature=100, max_tokens=100).token_ids) < 260


def test_repetition_penalty_equals_transformers(llm, tiny):
    expected = tiny().greedy(PROMPT, 40, repetition_penalty=1.5, suppress_tokens=UNSPELLABLE)
    assert run(llm, temperature=0, repetition_penalty=1.5, max_tokens=40).token_ids == expected
    assert run(llm, temperature=0, max_tokens=40).token_ids != expected


def test_bias_frequency_and_presence(llm, tiny):
    bias, tokens = {"5": 6.0, PROMPT[0]: 4.0, 9: -100}, []
    for _ in range(24):
        logits = tiny().logits(PROMPT + tokens)[-1, :].copy()
        for token, value in bias.items():
            logits[int(token)] += value
        for token, count in Counter(tokens).items():
            logits[token] -= 0.4 * count + 0.9
        tokens.append(int(logits[:260].argmax()))
    assert tokens.count(5) > 1
    assert (
        run(
            llm, temperature=0, logit_bias=bias, frequency_penalty=0.4, presence_penalty=0.9
        ).token_ids
        == tokens
    )


@pytest.mark.parametrize("eos", [100, 101, 259])
def test_every_eos_stops_unless_ignored_or_too_early(llm, eos):
    forced = {"temperature": 0, "logit_bias": {eos: 100}, "max_tokens": 9}
    stopped = run(llm, ignore_eos=False, **forced)
    assert (stopped.token_ids, stopped.text, stopped.finish_reason) == ([eos], "", "stop")
    assert run(llm, **forced).token_ids == [eos] * 9
    late = run(llm, ignore_eos=False, min_tokens=5, **forced)
    assert (len(late.token_ids), late.token_ids.index(eos)) == (6, 5)


def test_stop_token_ids(llm):
    free = run(llm, seed=2).token_ids
    stopped = run(llm, seed=2, stop_token_ids=[free[7]])
    assert (stopped.token_ids, stopped.finish_reason) == (free[: free.index(free[7]) + 1], "stop")


def spell(llm, *pieces, **params):
    """Makes the model say these tokens in turn: each is favoured until it has been said."""
    ids = llm.tokenizer.convert_tokens_to_ids(list(pieces))
    bias = {token: 100 - 15 * i for i, token in enumerate(ids)}
    params = SamplingParams(0, len(ids), True, logit_bias=bias, repetition_penalty=1e3, **params)
    [output], deltas = llm.generate("?", params), list(llm.stream("?", params))
    assert "".join(delta.text for delta in deltas) == output.text
    return output.text, len(output.token_ids), output.finish_reason


def test_stop_strings(llm):
    assert spell(llm, "a", "EN", "D!", "b", stop=["END", "b"]) == ("a", 3, "stop")
    assert spell(llm, "a", "EN", "x", "E", stop="END") == ("aENxE", 4, "length")
    assert spell(llm, "a", "EN", "D!", "b", stop=["END", "b"], min_tokens=3) == ("aEND!", 4, "stop")


def test_bad_words(llm):
    assert spell(llm, "a", "b", "c", "d")[0] == "abcd"
    assert spell(llm, "a", "b", "c", "d", bad_words=["abc"])[0] == "abdc"
    assert spell(llm, "a", "b", "c", "d", bad_words=[" b"])[0][:3] == "acd"


@pytest.mark.parametrize("top", [0, 3, 40])
def test_logprobs_of_prompt_and_output(llm, cramped_llm, tiny, top):
    engine = cramped_llm if top == 3 else llm
    prompts = [*PROMPTS, PROMPT, [4]]
    outputs = engine.generate(
        prompts, SamplingParams(0.7, 20, True, n=2, seed=0, logprobs=top, prompt_logprobs=top)
    )
    for prompt, output in zip(prompts, outputs, strict=True):
        tokens = prompt + output.token_ids
        exact = tiny().logprobs(tokens)[:-1]
        np.testing.assert_allclose(
            output.prompt_logprobs + output.logprobs,
            exact[range(len(exact)), tokens[1:]],
            atol=1e-4,
        )
        tops = output.prompt_top_logprobs + output.top_logprobs
        for row, token, alternatives in zip(exact, tokens[1:], tops, strict=True):
            assert alternatives == pytest.approx(
                {t: row[t] for t in [*np.argsort(-row)[:top], token]}, abs=1e-4
            )


def test_sampled_logprobs_are_finite_and_sum_to_one(llm):
    output = run(llm, top_k=2, logprobs=5, logprobs_mode="sampled")
    assert [len(top) for top in output.top_logprobs] == [2] * 24
    assert [np.exp(list(top.values())).sum() for top in output.top_logprobs] == pytest.approx(
        [1] * 24
    )
    assert run(llm).logprobs is None
