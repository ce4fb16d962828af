"""quant_policy, against transformers with its keys and values rounded by TurboMind's formulas."""

import jax
import numpy as np
import pytest

from jaxmind import LLM, Engine, SamplingParams, SessionParam
from pallas_kernels.paged_attention import cache_shapes
from tests.support.attention import quantize
from tests.support.checkpoints import SMALL, random_prompts
from tests.support.compiles import assert_pool_stays_in_place
from tests.support.turbomind import later, run, small

[PROMPT, MORE] = random_prompts(37, 6, seed=8)


def reference_logits(checkpoint, tokens, bits):
    import torch
    from transformers.models.llama import modeling_llama

    attend = modeling_llama.eager_attention_forward

    def rounding(module, queries, keys, values, *arguments, **keywords):
        rounded = (torch.tensor(quantize(x.numpy(), bits)[1]) for x in (keys, values))
        return attend(module, queries, *rounded, *arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(modeling_llama, "eager_attention_forward", rounding)
        return checkpoint.logits(tokens)


@pytest.mark.parametrize(("bits", "tp"), [(8, 1), (4, 4)])
def test_with_prefix_hits_sessions_and_tp(tiny, bits, tp, caplog):
    with Engine(
        tiny().folder, small(quant_policy=bits, tp=tp, enable_prefix_caching=True)
    ) as engine:
        for ids, session, cached in (
            (PROMPT, SessionParam(1), 0),
            (PROMPT, None, 32),
            (MORE, later(1, 39), 39),
        ):
            output = run(engine, ids, 4, session, output_logits="generation")
            assert output.metrics.cached_tokens == cached
            ours, seen = output.tensors["logits"], output.tokens[:-1]
            # A value on the edge between two codes may round either way, so this is relative.
            error = np.linalg.norm(ours - reference_logits(tiny(), seen, bits)[-4:])
            assert error < 0.1 * np.linalg.norm(ours - tiny().logits(seen)[-4:])
    assert ("compare with 8" in caplog.text) == (bits == 4)


@pytest.mark.optimised
def test_the_pool_is_never_copied(tiny):
    llm = LLM(
        tiny().folder, quant_policy=4, dtype="bfloat16", **SMALL | {"num_kvcache_blocks": 16384}
    )
    llm.generate([PROMPT], SamplingParams(n=2, max_tokens=3))
    assert_pool_stays_in_place(llm)


@pytest.mark.parametrize(("bits", "gain"), [(8, 1.9), (4, 3.6)])
def test_capacity_at_head_size_128(bits, gain):
    def size(bits):
        pools = jax.tree.leaves(cache_shapes(64, 8, 128, "bfloat16", "gpu", bits))
        return sum(pool.size * pool.dtype.itemsize for pool in pools)

    assert size(bits) == 8 * 2 * 64 * (128 * bits // 8 + 4)
    assert size(0) / size(bits) >= gain
