"""The families that have kernels or cache layouts of their own, in bfloat16, from live weights."""

import copy

import numpy as np
import pytest

from jaxmind import LLM, SamplingParams
from jaxmind.runtime.devices import start_backend
from tests.support.checkpoints import (
    DEEPSEEK_V3,
    GEMMA3,
    GEMMA4_E,
    GEMMA4_MOE,
    GLM4_MOE,
    GPT_OSS,
    MINISTRAL3,
    MOONLIGHT,
    OLMO3,
    PHI3,
    QWEN2_MOE,
    QWEN3_5,
    SMOLLM3,
    random_prompts,
)
from tests.support.compiles import assert_pool_stays_in_place, compilations

pytestmark = [pytest.mark.gpu, pytest.mark.warm_up]

SHAPE = {"hidden_size": 256, "head_dim": 128, "max_position_embeddings": 1024, "spread": 0.05}
SETTINGS = {"max_num_batched_tokens": 64, "max_num_seqs": 2, "kvcache_block_size": 16}
DELTA_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
LATENT = SHAPE | {"head_dim": 64, "qk_rope_head_dim": 64, "kv_lora_rank": 512, "v_head_dim": 128}
LATENT |= {"num_attention_heads": 20, "num_key_value_heads": 20, "qk_nope_head_dim": 128}
GEMMA4_HEADS = {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 16}
MODELS = {
    "deepseek_v3": (DEEPSEEK_V3[0], DEEPSEEK_V3[1] | LATENT | {"q_lora_rank": 128}),
    "moonlight": (MOONLIGHT[0], MOONLIGHT[1] | LATENT),
    "experts": (QWEN2_MOE[0], QWEN2_MOE[1] | SHAPE | {"num_hidden_layers": 1}),
    "gemma3": (GEMMA3[0], GEMMA3[1] | SHAPE | {"head_dim": 256, "num_attention_heads": 4}),
    "gemma4 E": (
        GEMMA4_E[0],
        GEMMA4_E[1] | SHAPE | GEMMA4_HEADS | {"hidden_size_per_layer_input": 256},
    ),
    "gemma4 MoE": (GEMMA4_MOE[0], GEMMA4_MOE[1] | SHAPE | GEMMA4_HEADS | {"num_experts": 128}),
    "phi3": (PHI3[0], PHI3[1] | {"spread": 0.05}),
    "qwen3_5": (QWEN3_5[0], QWEN3_5[1] | SHAPE | DELTA_HEADS | {"head_dim": 256}),
    "smollm3": (SMOLLM3[0], SMOLLM3[1] | SHAPE),
    "olmo3": (OLMO3[0], OLMO3[1] | SHAPE),
    "ministral3": (MINISTRAL3[0], MINISTRAL3[1] | SHAPE),
    "glm4_moe": (GLM4_MOE[0], GLM4_MOE[1] | SHAPE | {"n_routed_experts": 96}),
    "gpt_oss": (GPT_OSS[0], GPT_OSS[1] | SHAPE | {"num_local_experts": 32}),
}


@pytest.mark.parametrize(("family", "shape"), MODELS.values(), ids=MODELS)
def test_as_close_to_float32_as_transformers_own_bfloat16(tiny, family, shape):
    import torch

    start_backend(0.9)
    checkpoint = tiny(family, **shape)
    narrow = copy.deepcopy(checkpoint)
    narrow.model.to(torch.bfloat16)
    params, prompts = checkpoint.params(), random_prompts(150, 47)
    halved = {name: array / 2 for name, array in params.items()}
    with LLM.from_params(
        checkpoint.config,
        halved,
        logits_processor=lambda logits, state: logits.at[state.tokens[state.length - 1]].add(-1e9),
        num_kvcache_blocks=32768,
        **SETTINGS,
    ) as llm:
        assert llm.metrics().kernel_backend == "hopper"
        with compilations() as seen:
            llm.sleep()
            llm.update_weights(params)
            llm.wake()
            runs = [
                llm.generate(prompts, [SamplingParams(1, n, logprobs=0, seed=s) for n in (60, 25)])
                for s in range(4)  # Over 25 tokens alone, equal errors can differ by half.
            ]
        assert not seen
        assert_pool_stays_in_place(llm)
    for prompt, *outputs in zip(prompts, *runs, strict=True):
        our_errors, their_errors = [], []
        for output in outputs:
            tokens = prompt + output.token_ids
            assert np.diff(tokens[len(prompt) - 1 :]).all()
            at = range(len(prompt) - 1, len(tokens) - 1), output.token_ids
            exact, theirs = (model.logprobs(tokens)[at] for model in (checkpoint, narrow))
            our_errors += list(np.abs(output.logprobs - exact))
            their_errors += list(np.abs(theirs - exact))
        assert np.mean(our_errors) < 1.5 * np.mean(their_errors)
