"""gpt-oss's kernels together: sinks, and MXFP4 experts with biases at an odd multiple of 64."""

import copy
from dataclasses import replace

import numpy as np
import pytest

from jaxmind import LLM, SamplingParams
from jaxmind.runtime.devices import start_backend
from tests.support import mxfp4
from tests.support.checkpoints import GPT_OSS, random_prompts
from tests.support.speculation import ALWAYS

pytestmark = pytest.mark.gpu

SHAPE = {"hidden_size": 320, "intermediate_size": 320, "head_dim": 64, "num_attention_heads": 16}
SHAPE |= {"num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128}
SHAPE |= {"max_position_embeddings": 2048, "spread": 0.05}
SETTINGS = {"max_num_batched_tokens": 256, "max_num_seqs": 8, "num_kvcache_blocks": 256}


@pytest.fixture(scope="module")
def packed(tiny, tmp_path_factory):
    dense = copy.deepcopy(tiny(GPT_OSS[0], **GPT_OSS[1] | SHAPE))
    for name, weight in dense.model.named_parameters():
        if name.endswith(("sinks", "gate_up_proj_bias")):  # Undo the small spread, to clamp.
            weight.data *= 4
    return mxfp4.pack_checkpoint(dense, tmp_path_factory.mktemp("gpt_oss"))


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel_backend": "hopper"},
        {"kernel_backend": "portable"},
        {"kernel_backend": "hopper", "speculative_config": ALWAYS},
    ],
    ids=["hopper", "portable", "speculation"],
)
def test_as_close_to_float32_as_transformers_own_bfloat16(packed, settings):
    import torch

    start_backend(0.9)
    narrow = copy.deepcopy(packed)
    narrow.model.to(torch.bfloat16)
    long, short = random_prompts(700, 47)
    with LLM(packed.folder, dtype="bfloat16", **SETTINGS | settings) as llm:
        assert not llm._client.cores[0].runner.model.layers_without_kernels()
        params = SamplingParams(1, 150, logprobs=0, seed=0, n=3)
        # A lone row splits its keys among thread blocks, and only one of those may add the sink.
        outputs = llm.generate([long, short], params) + llm.generate([long], replace(params, n=1))
    for output in outputs:
        prompt = output.prompt_token_ids
        for sample in output.samples:
            tokens = prompt + sample.token_ids
            at = range(len(prompt) - 1, len(tokens) - 1), sample.token_ids
            exact, theirs = (model.logprobs(tokens)[at] for model in (packed, narrow))
            assert np.abs(sample.logprobs - exact).mean() < 1.5 * np.abs(theirs - exact).mean()
