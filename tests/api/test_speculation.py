"""Speculation changes how many tokens a pass yields, and never which."""

import itertools

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxmind import LLM, SamplingParams
from jaxmind.runtime.programs import Key
from tests.support.checkpoints import QWEN2_MOE, SMALL, VOCAB, random_prompts
from tests.support.compiles import compilations
from tests.support.routers import chosen_experts
from tests.support.speculation import ALWAYS, assert_equal_outputs, drafts_of, run_staggered

# With so few tokens to choose from, a random model repeats itself, but not for long.
FEW = {"allowed_token_ids": [97, 98, 99]}


@pytest.fixture(scope="module")
def always(talker):
    with LLM(talker, decode_burst=3, speculative_config=ALWAYS, **SMALL) as llm:
        yield llm
        assert (llm.metrics().total_seqs, llm.metrics().active_blocks) == (0, 0)


@pytest.fixture(scope="module")
def adaptive(talker):
    with LLM(talker, decode_burst=3, speculative_config={"method": "suffix"}, **SMALL) as llm:
        yield llm


def test_greedy_tokens_equal_those_of_transformers_and_nothing_compiles(always, tiny):
    prompts, params = random_prompts(1, 20, 37, 5, 9), SamplingParams(0, 70, ignore_eos=True)
    with compilations() as seen, drafts_of(always) as drafts:
        outputs = always.generate(prompts, params)
    unspelled = list(range(len(always.get_tokenizer()), VOCAB))
    expected = [tiny().greedy(prompt, 70, suppress_tokens=unspelled) for prompt in prompts]
    assert [output.token_ids for output in outputs] == expected
    assert drafts.proposed > drafts.accepted > 0 and not seen


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": 0},
        {"temperature": 0.3, "top_k": 4, "top_p": 0.9, "logprobs": 3, "logprobs_mode": "sampled"},
        FEW | {"frequency_penalty": 0.7, "logprobs": 3, "logprobs_mode": "sampled"},
        {"temperature": 0.2, "repetition_penalty": 1.3, "presence_penalty": -2, "logprobs": 1},
        FEW | {"bad_words": ["aba", "cc"]},
        FEW | {"stop": ["abc", "bbb", "cac"], "min_tokens": 14},
        FEW | {"stop_token_ids": [97], "min_tokens": 18},
    ],
    ids=lambda fields: ", ".join(fields),
)
def test_every_kind_of_sampling_gives_the_same_output(always, llm, fields):
    """The second request copies the first, which is ahead. The third soon departs from both."""
    params = SamplingParams(**{"max_tokens": 40, "seed": 3, "ignore_eos": True} | fields)
    requests = [params, params, SamplingParams(**vars(params) | {"seed": 4})]
    [prompt] = random_prompts(21)
    with drafts_of(always) as drafts:
        outputs = run_staggered(always, prompt, requests)
    assert_equal_outputs(outputs, [llm.generate([prompt], each)[0] for each in requests])
    assert drafts.proposed > drafts.accepted > 10


def test_a_grammar_holds_beside_rows_that_speculate(always, llm):
    pattern = {"type": "regex_schema", "regex_schema": "[ab]{6}"}
    free = SamplingParams(0, 90, **FEW)
    requests, [prompt] = [free, SamplingParams(seed=0, response_format=pattern)], random_prompts(9)
    with drafts_of(always) as drafts:
        outputs = run_staggered(always, prompt, requests)
    assert_equal_outputs(outputs, [llm.generate([prompt], each)[0] for each in requests])
    assert len(outputs[1].text) == 6 and drafts.accepted > 10


def test_a_sequence_runs_to_the_end_of_the_context(always, llm):
    params = SamplingParams(0, None, ignore_eos=True, allowed_token_ids=[97])
    prompts = random_prompts(100, 103, 126, 127)
    with drafts_of(always) as drafts:
        outputs = [always.generate([prompt], params)[0] for prompt in prompts]
    assert [len(output.token_ids) for output in outputs] == [28, 25, 2, 1]
    assert_equal_outputs(outputs, llm.generate(prompts, params))
    assert drafts.accepted > 30


def test_cached_output_holds_no_rejected_draft(always, tiny):
    [prompt] = random_prompts(13, seed=7)
    with drafts_of(always) as drafts:
        [first] = always.generate([prompt], SamplingParams(5.0, 70, seed=1, **FEW))
    assert drafts.proposed > 2 * drafts.accepted > 0
    longer, hits = prompt + first.token_ids, always.metrics().prefix_hit_tokens
    [second] = always.generate([longer], SamplingParams(0, 1, logprobs=0))
    assert always.metrics().prefix_hit_tokens == hits + 80
    np.testing.assert_allclose(
        second.logprobs, tiny().logprobs(longer)[-1, second.token_ids], atol=1e-4
    )


def test_a_prefix_hit_still_drafts_from_its_whole_prompt(always):
    prompt = [96, *[97] * 6, *range(150, 191), 96]
    for each in ([prompt], [[1] * 60] * 4):  # The second call leaves its tokens in every slot.
        always.generate(each, SamplingParams(0, 2))
    hits = always.metrics().prefix_hit_tokens
    with drafts_of(always) as drafts:
        always.generate([prompt], SamplingParams(0, 5, allowed_token_ids=[97]))
    assert always.metrics().prefix_hit_tokens == hits + 48
    assert (drafts.proposed, drafts.accepted) == (4, 4)


def test_it_backs_off_while_drafts_fail_and_resumes_when_the_text_repeats(adaptive, llm):
    runner, steps = adaptive._client.cores[0].runner, []
    execute = runner.execute
    params = SamplingParams(50.0, 60, seed=0, ignore_eos=True)
    [prompt] = random_prompts(9)
    with pytest.MonkeyPatch.context() as patch, compilations() as seen:
        patch.setattr(runner, "execute", lambda step: (steps.append(step), execute(step))[1])
        adaptive.generate([prompt], params)
        failing, steps[:] = list(steps), []
        # Under a negative penalty, some token takes over in the end.
        params = SamplingParams(1.5, 110, seed=0, ignore_eos=True, frequency_penalty=-2)
        outputs = adaptive.generate([prompt], params)
    assert not seen
    assert_equal_outputs(outputs, llm.generate([prompt], params))
    assert runs_of(failing) == [True, False] and sum(step.speculates for step in failing) <= 5
    assert runs_of(steps) == [True, False, True], str(outputs[0].token_ids)


def test_plain_steps_run_the_programs_of_an_engine_without_speculation(adaptive, llm):
    ours, theirs = (each._client.cores[0].runner.programs for each in (adaptive, llm))
    for key in (Key("decode", 4), Key("forward", 16)):
        assert ours.lower(key).as_text() == theirs.lower(key).as_text()


def test_a_failed_speculative_step_costs_nobody_a_token(always, llm, monkeypatch):
    runner, calls = always._client.cores[0].runner, itertools.count()
    speculate = runner._speculate

    def fail_once(*arguments):
        result = speculate(*arguments)
        if next(calls) == 3:
            raise RuntimeError("the device is lost")
        return result

    prompts, params = random_prompts(5, 9), SamplingParams(1, 60, seed=0, **FEW)
    monkeypatch.setattr(runner, "_speculate", fail_once)
    assert_equal_outputs(always.generate(prompts, params), llm.generate(prompts, params))
    assert next(calls) > 10


@pytest.mark.parametrize("has_experts", [False, pytest.param(True, marks=pytest.mark.integration)])
def test_a_draft_that_is_nan_fails_only_a_sequence_that_samples_it(tiny, tmp_path, has_experts):
    """Attention gives later tokens a weight of zero, which does not hide their NaN."""
    checkpoint, bad = tiny(QWEN2_MOE[0], **QWEN2_MOE[1]) if has_experts else tiny(), 5
    file = checkpoint.copy(tmp_path) / "model.safetensors"
    weights = load_file(file)
    weights["model.embed_tokens.weight"][bad] = np.nan
    save_file(weights, file)

    def sevens(count, then, **fields):
        fields |= {"min_tokens": count, "logit_bias": {then: 100}, "logprobs": 0}
        return SamplingParams(0, 30, allowed_token_ids=[7, then], stop_token_ids=[then], **fields)

    settings = SMALL | {"decode_burst": 3, "enable_return_routed_experts": has_experts}
    with LLM(tmp_path, speculative_config=ALWAYS, **settings) as llm:
        # The second request drafts the token at which the first has stopped.
        prompt = list(range(10, 19))
        _, output = run_staggered(llm, prompt, [sevens(6, bad), sevens(20, 8)], head_start=1)
        assert (output.token_ids, output.finish_reason) == ([7] * 20 + [8], "stop")
        tokens = prompt + output.token_ids
        exact = checkpoint.logprobs(tokens)[range(8, 29), output.token_ids]
        np.testing.assert_allclose(output.logprobs, exact, atol=1e-4)
        if has_experts:
            expected = chosen_experts(checkpoint, tokens[:-1])
            np.testing.assert_array_equal(np.sort(output.routed_experts), expected)

        [output] = llm.generate([prompt], SamplingParams(0, 30, logit_bias={bad: 100}))
        assert (output.token_ids, output.finish_reason) == ([bad], "error")


@pytest.mark.integration
@pytest.mark.cpu_defaults
@pytest.mark.optimised
def test_ngram_on_a_users_cpu_with_a_quantized_cache_that_stays_in_place(tiny):
    settings = SMALL | {"quant_policy": 8, "num_kvcache_blocks": 4096}
    ngram = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    prompts, params = (
        random_prompts(20),
        SamplingParams(0, 60, logprobs=0, allowed_token_ids=[7, 8]),
    )
    with LLM(tiny().folder, **settings) as llm:
        expected = llm.generate(prompts, params)
    with LLM(tiny().folder, speculative_config=ngram, **settings) as llm:
        assert_equal_outputs(llm.generate(prompts, params), expected)
        assert llm.metrics().accepted_draft_tokens > 0
        runner = llm._client.cores[0].runner
        memory = runner.programs[Key("speculate", 4)].memory_analysis()
        assert memory.temp_size_in_bytes < runner.caches[0].codes.nbytes


def runs_of(steps):
    bursts = (step.speculates for step in steps if step.is_burst and step.max_samples.max() > 2)
    return [speculates for speculates, _ in itertools.groupby(bursts)]
