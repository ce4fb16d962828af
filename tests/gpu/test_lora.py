"""Adapters around the kernels, against transformers in float32 with PEFT's merge of each."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmind import LLM, SamplingParams
from tests.support import quantized
from tests.support.adapters import save_adapter
from tests.support.checkpoints import GPU_SHAPE, random_prompts
from tests.support.compiles import compilations
from tests.support.fp8_checkpoints import SCHEMES, pack_checkpoint

pytestmark = [pytest.mark.gpu, pytest.mark.warm_up]

[PROMPT] = random_prompts(274)
PARAMS = SamplingParams(0, 24, True, logprobs=0, prompt_logprobs=0)


def error(output, reference):
    tokens = PROMPT + output.token_ids
    exact = reference.logprobs(tokens)[np.arange(len(tokens) - 1), tokens[1:]]
    return np.abs(exact - (output.prompt_logprobs + output.logprobs)).mean()


@pytest.mark.parametrize("weights", ["dense", "fp8", "int4"])
def test_adapters_add_little_to_the_bases_rounding(tiny, tmp_path, weights):
    base = tiny("qwen3", **GPU_SHAPE)
    if weights == "fp8":
        base = pack_checkpoint(base, tmp_path / "base", SCHEMES["block"])
    elif weights == "int4":
        base = quantized.pack_checkpoint(base, tmp_path / "base", quantized.gptq, 128)
    saved, live = (save_adapter(base, tmp_path / str(i), i, r=16, lora_alpha=4) for i in (0, 1))
    factors = jax.tree.map(jnp.asarray, live.factors())
    settings = {"max_num_seqs": 8, "max_num_batched_tokens": 512, "num_kvcache_blocks": 32}
    with LLM(base.folder, dtype="bfloat16", enable_lora=True, max_loras=2, **settings) as llm:
        llm.update_adapter("live", factors, live.lora_config)
        outputs = llm.generate([PROMPT] * 3, PARAMS, lora_request=[None, saved.request, "live"])
        with compilations() as seen:
            llm.update_adapter("live", factors, live.lora_config)
            # A single row takes other kernels.
            outputs += llm.generate([PROMPT], PARAMS, lora_request="live")
    for output, reference in zip(outputs[1:], [saved, live, live], strict=True):
        assert error(output, reference) < 3 * error(outputs[0], base)
        assert error(output, reference) < error(output, base) / 2
    assert not seen
