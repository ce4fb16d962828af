"""The verify kernels inside an engine's CUDA graphs, in bfloat16."""

import copy

import jax
import numpy as np
import pytest

from jaxmind import LLM, SamplingParams
from jaxmind.runtime.devices import start_backend
from jaxmind.runtime.programs import Key
from tests.gpu.test_families import MODELS, SETTINGS
from tests.support.checkpoints import random_prompts
from tests.support.speculation import ALWAYS, drafts_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("backend", ["hopper", "portable"])
def test_as_close_to_float32_as_transformers_own_bfloat16(tiny, backend):
    import torch

    if backend == "portable":
        pytest.importorskip("jax_triton")
    start_backend(0.9)
    family, shape = MODELS["qwen3_5"]
    checkpoint = tiny(family, **shape)
    narrow = copy.deepcopy(checkpoint)
    narrow.model.to(torch.bfloat16)
    # With so few tokens to choose from, a draft fails at any of its positions.
    params = SamplingParams(5.0, 120, logprobs=0, seed=0, allowed_token_ids=[97, 98])
    prompts, settings = random_prompts(1, 47), SETTINGS | {"num_kvcache_blocks": 4096}
    settings |= {"dtype": "bfloat16", "kernel_backend": backend, "speculative_config": ALWAYS}
    with LLM(checkpoint.folder, **settings) as llm, drafts_of(llm) as drafts:
        outputs = llm.generate(prompts, params)
        runner = llm._client.cores[0].runner
        memory = runner.programs[Key("speculate", 2)].memory_analysis()
        assert memory.alias_size_in_bytes >= sum(x.nbytes for x in jax.tree.leaves(runner.caches))
    assert drafts.proposed > drafts.accepted > 20
    for prompt, output in zip(prompts, outputs, strict=True):
        tokens = prompt + output.token_ids
        at = range(len(prompt) - 1, len(tokens) - 1), output.token_ids
        exact, theirs = (model.logprobs(tokens)[at] for model in (checkpoint, narrow))
        assert np.abs(output.logprobs - exact).mean() < 1.5 * np.abs(theirs - exact).mean()
