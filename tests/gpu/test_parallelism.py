"""Sliced and whole experts, and sampling from sharded logits, on two GPUs."""

import jax
import numpy as np
import pytest

from jaxmind import LLM, SamplingParams
from jaxmind.runtime.devices import start_backend
from tests.gpu.test_families import SETTINGS, SHAPE
from tests.support.checkpoints import QWEN2_MOE, random_prompts

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("whole", [False, True], ids=["sliced experts", "whole experts"])
def test_two_gpus_are_as_close_to_float32_as_one(tiny, whole):
    start_backend(0.9)
    if jax.local_device_count() < 2:
        pytest.skip("needs two GPUs")
    experts = {"num_experts": 32, "moe_intermediate_size": 128}
    checkpoint, prompts = (
        tiny(QWEN2_MOE[0], **QWEN2_MOE[1] | SHAPE | experts),
        random_prompts(150, 9),
    )
    settings = SETTINGS | {"num_kvcache_blocks": 256, "enable_expert_parallel": whole}

    def mean_error(tp):
        errors = []
        with LLM(checkpoint.folder, tensor_parallel_size=tp, **settings) as llm:
            assert llm.metrics().kernel_backend == "hopper"
            for batch, top_k in ((prompts, 0), (prompts[:1], 0), (prompts[:1], 50)):
                params = SamplingParams(1, 100, top_k=top_k, logprobs=0, seed=0)
                for prompt, output in zip(batch, llm.generate(batch, params), strict=True):
                    exact = checkpoint.logprobs(prompt + output.token_ids[:-1])[len(prompt) - 1 :]
                    errors.append(exact[np.arange(100), output.token_ids] - output.logprobs)
        return np.abs(errors).mean()

    assert mean_error(2) < 2 * mean_error(1)
