"""An FP8 engine's error, against transformers in float32 on the dequantized weights.

Rounding the activations costs several per cent in a random model. The engine may not lose much
more than transformers does when its activations are rounded in the same way.
"""

import numpy as np
import pytest

from jaxmind import LLM, Engine, SamplingParams, TurbomindEngineConfig
from tests.support.checkpoints import GPU_SHAPE, random_prompts
from tests.support.fp8_checkpoints import (
    SCHEMES,
    logits_with_rounded_activations,
    pack_checkpoint,
    rounded,
)
from tests.support.turbomind import run

pytestmark = pytest.mark.gpu

# Every token uses every expert, since a changed choice would outweigh any rounding.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
[PROMPT] = random_prompts(274)  # A large chunk, and then a small one.


def errors(logits, expected):
    return np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize(
    ("family", "scheme", "backend"),
    [
        ("qwen3", None, "hopper"),
        ("qwen3", "block", "hopper"),
        ("qwen3_moe", None, "hopper"),
        ("qwen3_moe", "block", "hopper"),
        ("qwen3", "block", "portable"),
    ],
)
def test_logits_in_bfloat16(tiny, tmp_path, family, scheme, backend):
    if backend == "portable":
        pytest.importorskip("jax_triton")
    dense = tiny(family, **GPU_SHAPE, **EXPERTS if family == "qwen3_moe" else {})
    reference = pack_checkpoint(dense, tmp_path, SCHEMES[scheme]) if scheme else rounded(dense)
    config = TurbomindEngineConfig(
        max_batch_size=1, max_prefill_token_num=263, cache_max_entry_count=16
    )
    settings = {"quantization": "fp8", "kernel_backend": backend, "enforce_eager": True}
    with Engine(reference.folder, config, **settings) as engine:
        output = run(engine, PROMPT, 3, output_logits="all")
    tokens = output.tokens[:-1]
    expected = reference.logits(tokens)
    ours = errors(output.tensors["logits"].astype(float), expected)
    theirs = errors(logits_with_rounded_activations(reference, tokens, scheme and 128), expected)
    print(f"Mean error {ours.mean():.4f}, and {theirs.mean():.4f} for transformers")
    if backend == "hopper":
        assert ours.mean() < 1.4 * theirs.mean()
        assert ours.max() < 2 * theirs.max()
    else:  # Activations stay in bfloat16.
        assert ours.max() < 0.05


def test_an_update_gives_the_weights_of_a_fresh_start(tiny):
    dense = tiny("qwen3_moe", **GPU_SHAPE, **EXPERTS)
    settings = {"max_num_seqs": 1, "max_num_batched_tokens": 64, "num_kvcache_blocks": 4}
    with LLM(dense.folder, quantization="fp8", enforce_eager=True, **settings) as llm:

        def state():
            [output] = llm.generate([PROMPT[:40]], SamplingParams(0, 1, logprobs=0))
            return llm.fingerprint(), output.logprobs

        first = state()
        llm.update_weights({name: 0.7 * x[::-1] for name, x in dense.params().items()})
        assert all(now != before for now, before in zip(state(), first, strict=True))
        llm.update_weights(dense.params())
        assert state() == first
