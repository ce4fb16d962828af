"""Gemma 4's published shapes, with random weights, on each backend and with quantized KV."""

import json

import numpy as np
import pytest

from jaxmind import LLM, SamplingParams
from jaxmind.runtime.devices import start_backend
from tests.support.checkpoints import random_prompts
from tests.support.gemma4 import one_layer_of_each_kind

pytestmark = pytest.mark.gpu

SETTINGS = {"max_num_batched_tokens": 512, "max_num_seqs": 2, "max_model_len": 2048}
SETTINGS |= {"num_kvcache_blocks": 64, "load_format": "dummy", "enforce_eager": True}


def scores(folder, backend, prompts, **settings):
    """The logprobs of the prompts' tokens, which do not depend on what a backend would sample."""
    with LLM(folder, kernel_backend=backend, dtype="bfloat16", **SETTINGS | settings) as llm:
        outputs = llm.generate(prompts, SamplingParams(0, 2, prompt_logprobs=0))
    return np.concatenate([output.prompt_logprobs for output in outputs])


@pytest.mark.parametrize(("size", "bits"), [("E2B", 0), ("12B", 8), ("26B-A4B", 0)])
def test_the_kernels_agree_with_xla_past_the_window(tmp_path, size, bits):
    start_backend(0.9)
    (tmp_path / "config.json").write_text(json.dumps(one_layer_of_each_kind(size)))
    prompts = random_prompts(1300, 45, vocab=1024)
    expected = scores(tmp_path, "xla", prompts, quant_policy=bits)
    for backend in ("hopper", "portable"):
        # Rounding alone moves a logprob by a small part of what tells one token from another.
        error = scores(tmp_path, backend, prompts, quant_policy=bits) - expected
        assert np.abs(error).mean() < 0.1 * expected.std(), backend
