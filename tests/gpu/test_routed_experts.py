"""The experts that the routing kernels choose, as the engine reports them."""

import numpy as np
import pytest

from jaxmind import LLM, SamplingParams, token_logprobs
from jaxmind.runtime.devices import start_backend
from tests.gpu.test_families import SETTINGS, SHAPE
from tests.support.checkpoints import QWEN3_MOE, random_prompts
from tests.support.routers import chosen_experts

pytestmark = pytest.mark.gpu


def test_replay_brings_the_scorer_closer_to_the_sampler(tiny):
    start_backend(0.9)
    experts = {"num_experts": 32, "moe_intermediate_size": 128}
    checkpoint = tiny(QWEN3_MOE[0], **QWEN3_MOE[1] | SHAPE | experts)
    config, params, [prompt] = checkpoint.config, checkpoint.params(), random_prompts(150)
    settings = SETTINGS | {"dtype": "bfloat16", "num_kvcache_blocks": 256}
    with LLM.from_params(config, params, enable_return_routed_experts=True, **settings) as llm:
        assert llm.metrics().kernel_backend == "hopper"
        [output] = llm.generate([prompt], SamplingParams(1, 300, n=3, logprobs=0, seed=0))

    gaps = {"own": [], "replayed": []}
    for sample in output.samples:
        tokens = prompt + sample.token_ids
        agrees = np.sort(sample.routed_experts) == chosen_experts(checkpoint, tokens[:-1])
        assert agrees.mean() > 0.9  # Rounding settles near ties.
        for name, table in (("own", None), ("replayed", sample.routed_experts)):
            scores = token_logprobs(config, params, tokens, routed_experts=table)
            gaps[name].append(np.abs(np.asarray(scores)[len(prompt) - 1 :] - sample.logprobs))
    assert np.mean(gaps["replayed"]) < np.mean(gaps["own"])
