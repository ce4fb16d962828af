"""quant_policy, against transformers with its keys and values rounded by TurboMind's formulas."""

import inspect

import jax
import numpy as np
import pytest

from jaxmind import LLM, Engine, SamplingParams, SessionParam
from pallas_kernels.paged_attention import cache_shapes
from tests.support.attention import quantize
from tests.support.checkpoints import GEMMA4_DENSE, SMALL, random_prompts
from tests.support.compiles import assert_pool_stays_in_place
from tests.support.turbomind import later, run, small

[PROMPT, MORE] = random_prompts(37, 6, seed=8)


def reference_logits(checkpoint, tokens, bits):
    """First as NumPy rounds. A value on the edge between two codes rounds either way, depending
    on the processor, so then with each of those in turn rounded the other way."""
    import torch

    modeling = inspect.getmodule(checkpoint.model)
    attend, edges = modeling.eager_attention_forward, []

    def logits(flipped=None):
        def rounding(module, queries, keys, values, *arguments, **keywords):
            exact = np.stack([keys.numpy(), values.numpy()])
            stored, rounded = quantize(exact, bits)
            to_the_edge = 2 * (exact - rounded)
            if flipped is None:
                on_edge = np.abs(to_the_edge) > 0.999 * stored.ranges[..., :1]
                edges.extend((module, tuple(at)) for at in np.argwhere(on_edge))
            elif flipped[0] is module:
                rounded[flipped[1]] += to_the_edge[flipped[1]]
            return attend(module, queries, *torch.tensor(rounded), *arguments, **keywords)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(modeling, "eager_attention_forward", rounding)
            return checkpoint.logits(tokens)

    yield logits()
    yield from map(logits, edges)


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
            references = reference_logits(tiny(), seen, bits)
            error = min(np.linalg.norm(ours - reference[-4:]) for reference in references)
            assert error < 0.1 * np.linalg.norm(ours - tiny().logits(seen)[-4:])
    assert ("compare with 8" in caplog.text) == (bits == 4)


@pytest.mark.cpu_defaults
@pytest.mark.integration
def test_layers_of_two_shapes_share_the_codes_and_not_the_scales(tiny):
    checkpoint = tiny(GEMMA4_DENSE[0], **GEMMA4_DENSE[1])
    with Engine(checkpoint.folder, small(quant_policy=8)) as engine:
        ours = run(engine, PROMPT, 1, output_logits="generation").tensors["logits"]
    references = reference_logits(checkpoint, PROMPT, 8)
    error = min(np.linalg.norm(ours - reference[-1:]) for reference in references)
    assert error < 0.1 * np.linalg.norm(ours - checkpoint.logits(PROMPT)[-1:])


@pytest.mark.fused
@pytest.mark.integration
def test_the_pool_is_never_copied(tiny):
    settings = SMALL | {"num_kvcache_blocks": 16384, "decode_burst": 2}
    llm = LLM(tiny().folder, quant_policy=4, dtype="bfloat16", **settings)
    llm.generate([PROMPT], SamplingParams(n=2, max_tokens=3))
    assert_pool_stays_in_place(llm)


@pytest.mark.parametrize(("bits", "gain"), [(8, 1.9), (4, 3.6)])
def test_capacity_at_head_size_128(bits, gain):
    def size(bits):
        pools = jax.tree.leaves(cache_shapes(64, 8, 128, "bfloat16", "gpu", bits))
        return sum(pool.size * pool.dtype.itemsize for pool in pools)

    assert size(bits) == 8 * 2 * 64 * (128 * bits // 8 + 4)
    assert size(0) / size(bits) >= gain
