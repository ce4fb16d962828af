import copy

import jax
import numpy as np
import pytest

from jaxmind import LLM, SamplingParams
from jaxmind._package import CONFIGS
from tests.support.checkpoints import GPU_SHAPE, random_prompts
from tests.support.compiles import assert_pool_stays_in_place, compilations

pytestmark = pytest.mark.gpu

SETTINGS = {
    "max_num_batched_tokens": 64,
    "max_num_seqs": 4,
    "max_model_len": 1024,
    # Large enough to tell a copy of the pool from ordinary scratch.
    "num_kvcache_blocks": 2048,
}


@pytest.fixture(scope="module")
def checkpoint(tiny):
    return tiny("qwen3", **GPU_SHAPE)


@pytest.fixture(scope="module")
def llm(checkpoint):
    with LLM(checkpoint.folder, **SETTINGS) as llm:
        yield llm


def test_nothing_compiles_after_warm_up(llm):
    variety = [
        SamplingParams(0, 40),
        SamplingParams(0.7, 3, n=3, top_k=5, top_p=0.9, min_p=0.01),
        SamplingParams(1, 21, repetition_penalty=1.2, logit_bias={3: 1}, logprobs=20),
    ]
    with compilations() as seen:
        for lengths in [(1,), (17, 300), (5, 64, 65, 200, 3, 90)]:
            prompts = random_prompts(*lengths)
            outputs = llm.generate(prompts, (variety * 2)[: len(prompts)])
            assert all(output.finish_reason == "length" for output in outputs)
    assert not seen
    assert llm.metrics().kernel_backend == "hopper"


def test_no_program_copies_the_pool(llm):
    assert_pool_stays_in_place(llm)


def test_bfloat16_logits_are_as_close_to_float32_as_transformers_own(llm, checkpoint):
    import torch

    narrow = copy.copy(checkpoint)
    narrow.model = copy.deepcopy(checkpoint.model).to(torch.bfloat16)
    prompts = random_prompts(300, 1, 77, seed=1)
    outputs = llm.generate(prompts, SamplingParams(1, 30, logprobs=20, seed=0))
    for prompt, output in zip(prompts, outputs, strict=True):
        tokens = prompt + output.token_ids[:-1]
        exact, theirs = (
            model.logprobs(tokens)[len(prompt) - 1 :] for model in (checkpoint, narrow)
        )
        at = tuple(
            zip(*[(i, t) for i, top in enumerate(output.top_logprobs) for t in top], strict=True)
        )
        ours = np.array([value for top in output.top_logprobs for value in top.values()])
        assert np.abs(ours - theirs[at]).max() < 0.15
        assert np.abs(ours - exact[at]).mean() < 1.5 * np.abs(theirs[at] - exact[at]).mean()


def test_scores_of_forked_contexts(llm, checkpoint):
    context, *choices = random_prompts(300, 1, 9, 140, seed=3)
    for some in (choices, choices[1:2]):
        for choice, score in zip(some, llm.score(context, some), strict=True):
            expected = checkpoint.logprobs(context + choice)[range(299, 299 + len(choice)), choice]
            assert np.abs(score.token_logprobs - expected).max() < 0.15


def test_filters_and_penalties_inside_a_burst(llm):
    [prompt] = random_prompts(20, seed=2)
    params = SamplingParams(
        1,
        40,
        top_k=3,
        top_p=0.99,
        repetition_penalty=1e6,
        logprobs=9,
        logprobs_mode="sampled",
        seed=0,
    )
    [output] = llm.generate([prompt], params)
    assert all(1 <= len(top) <= 3 for top in output.top_logprobs)
    assert [np.exp(list(top.values())).sum() for top in output.top_logprobs] == pytest.approx(
        [1] * 40, abs=1e-4
    )
    assert len(set(prompt + output.token_ids)) == len(set(prompt)) + 40


def test_float32_without_graphs_equals_transformers(checkpoint):
    prompts = random_prompts(150, 9)
    with LLM(
        checkpoint.folder, dtype="float32", enforce_eager=True, decode_burst=1, **SETTINGS
    ) as llm:
        assert llm.metrics().compilations == 0
        outputs = llm.generate(prompts, SamplingParams(0, 12))
    assert [output.token_ids for output in outputs] == [checkpoint.greedy(p, 12) for p in prompts]


def test_the_pool_fills_the_share_of_memory_it_is_given():
    import torch

    settings = {"load_format": "dummy", "enforce_eager": True, "gpu_memory_utilization": 0.85}
    with LLM(CONFIGS / "models" / "0.6b", **settings):
        used = jax.devices()[0].memory_stats()["bytes_in_use"]
        total = torch.cuda.get_device_properties(0).total_memory
    assert 0.78 < used / total <= 0.85  # Above JAX's default cap of 0.75.


def test_shared_prefixes_leave_the_error_as_it_is(checkpoint):
    instruction, *questions = random_prompts(700, 200, 200, seed=2)
    prompts = [instruction + question for question in questions]
    settings = SETTINGS | {"max_num_seqs": 32, "max_num_batched_tokens": 1024}
    params = SamplingParams(1, 12, n=16, logprobs=0, seed=0, ignore_eos=True)

    def mean_error(samples):
        errors = []
        for prompt, output in samples:
            exact = checkpoint.logprobs(prompt + output.token_ids)[len(prompt) - 1 : -1]
            errors.append(np.abs(output.logprobs - exact[range(12), output.token_ids]))
        return np.mean(errors)

    with LLM(checkpoint.folder, enforce_eager=True, **settings) as llm:
        compiled = llm._client.cores[0].runner.programs.compiled
        apart = [(p, llm.generate([p], params)[0].samples) for p in prompts]
        assert not any(key.shares for key in compiled if key.kind == "decode")
        together = zip(prompts, (o.samples for o in llm.generate(prompts, params)), strict=True)
        assert any(key.shares for key in compiled if key.kind == "decode")
    errors = [mean_error((p, s) for p, some in run for s in some) for run in (together, apart)]
    assert errors[0] < 1.2 * errors[1]
