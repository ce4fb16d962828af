"""In 16 bits a near tie may fall either way, so tokens are judged by the reference's logprobs."""

import numpy as np
import pytest

from jaxmind import LLM, SamplingParams
from tests.support.checkpoints import GPU_SHAPE, random_prompts
from tests.support.compiles import assert_pool_stays_in_place, compilations
from tests.support.speculation import ALWAYS, assert_equal_outputs, drafts_of, run_staggered

pytestmark = pytest.mark.gpu

SETTINGS = {
    "max_num_batched_tokens": 256,
    "max_num_seqs": 8,
    "max_model_len": 1024,
    "num_kvcache_blocks": 2048,  # Large enough to tell a copy of the pool from ordinary scratch.
}
FEW = {"allowed_token_ids": range(97, 101)}  # So that a random model repeats itself.


@pytest.fixture(scope="module")
def checkpoint(tiny):
    return tiny("qwen3", **GPU_SHAPE)


def mean_error(checkpoint, outputs):
    errors = []
    for output in outputs:
        prompt, tokens = output.prompt_token_ids, output.token_ids
        expected = checkpoint.logprobs(prompt + tokens)[len(prompt) - 1 : -1]
        errors += list(expected[np.arange(len(tokens)), tokens] - output.logprobs)
    return np.abs(errors).mean()


@pytest.mark.warm_up
@pytest.mark.parametrize("quant_policy", [0, 8])
def test_logprobs_are_as_accurate_as_without_speculation(checkpoint, quant_policy):
    """A draft's KV that stayed, or a token that saw a later one, would show as a large error."""
    settings = SETTINGS | {"quant_policy": quant_policy}
    batches = [random_prompts(*lengths) for lengths in [(700,), (1, 90, 300), (31,) * 8]]
    params, errors = SamplingParams(1, 150, seed=0, logprobs=0, **FEW), []
    for config in (None, ALWAYS):
        with LLM(checkpoint.folder, speculative_config=config, **settings) as llm:
            with compilations() as seen, drafts_of(llm) as drafts:
                outputs = [output for batch in batches for output in llm.generate(batch, params)]
            assert not seen and llm.metrics().kernel_backend == "hopper"
            assert_pool_stays_in_place(llm)
        errors.append(mean_error(checkpoint, outputs))
    assert drafts.proposed > drafts.accepted > 100
    assert errors[1] < 1.5 * errors[0]


def test_float32_output_is_the_same(checkpoint):
    settings = SETTINGS | {"dtype": "float32", "kernel_backend": "xla", "enforce_eager": True}
    penalised = SamplingParams(0.8, 90, seed=1, logprobs=2, frequency_penalty=0.3, **FEW)
    requests, [prompt] = [SamplingParams(1, 200, seed=0), penalised] * 2, random_prompts(130)
    with LLM(checkpoint.folder, **settings) as llm:
        expected = [llm.generate([prompt], params)[0] for params in requests]
    with LLM(checkpoint.folder, speculative_config=ALWAYS, **settings) as llm:
        assert_equal_outputs(run_staggered(llm, prompt, requests), expected)
        assert llm.metrics().accepted_draft_tokens > 20


@pytest.mark.warm_up
def test_it_backs_off_and_resumes_without_compiling(checkpoint):
    with LLM(checkpoint.folder, speculative_config={"method": "suffix"}, **SETTINGS) as llm:
        with compilations() as seen, drafts_of(llm) as failing:
            llm.generate(random_prompts(9), SamplingParams(50, 200, seed=0))
        with compilations() as seen_later, drafts_of(llm) as repeating:
            llm.generate(random_prompts(9), SamplingParams(2, 400, seed=0, frequency_penalty=-2))
    assert failing.proposed < 100 < repeating.accepted and not seen and not seen_later
