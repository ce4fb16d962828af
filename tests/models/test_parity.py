"""In float32, tokens and logprobs equal transformers', whatever the family or the schedule."""

import jax
import numpy as np
import pytest

from jaxmind import LLM, SamplingParams
from tests.support.checkpoints import (
    DEEPSEEK_V3,
    GEMMA3,
    GEMMA4_DENSE,
    GEMMA4_E,
    GEMMA4_MOE,
    GEMMA4_UNIFIED,
    GLM4_MOE,
    GLM4_MOE_LITE,
    GPT_OSS,
    MINISTRAL3,
    MIXTRAL,
    MOONLIGHT,
    OLMO3,
    PHI3,
    QWEN2_MOE,
    QWEN3_5,
    QWEN3_5_MOE,
    QWEN3_MOE,
    SMALL,
    SMOLLM3,
    random_prompts,
)

PROMPTS = random_prompts(37, 1, 16, 50, 9)
SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
MODELS = {
    "llama": ("llama", {}),
    "llama with biases, tied": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "mistral": ("mistral", {"sliding_window": 21}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "linear": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}},
    ),
    "llama3": (
        "llama",
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **SCALED,
            }
        },
    ),
    "yarn": ("qwen3", {"rope_parameters": {"rope_type": "yarn", **SCALED}}),
    "qwen3_moe": QWEN3_MOE,
    "qwen2_moe": QWEN2_MOE,
    "mixtral": MIXTRAL,
    "gemma3": GEMMA3,
    "phi3": PHI3,
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5_MOE,
}
# Its norms must count neither the repeats of a KV head, nor heads and elements of zeros.
PADDED_OLMO3 = OLMO3[0], OLMO3[1] | {"head_dim": 72}
SLOW_VARIANT = [pytest.mark.cpu_defaults, pytest.mark.integration]
# The marks of the models that decode in bursts. The main suite runs the slow ones at tp 2.
IN_BURSTS = {
    "llama": (),
    "qwen3": (),
    "qwen3_5": (),
    "qwen2_moe": pytest.mark.integration,
    "gemma3": pytest.mark.integration,
    "phi3": pytest.mark.integration,
}


def assert_matches(llm, checkpoint, prompts=PROMPTS, count=14):
    outputs = llm.generate(prompts, SamplingParams(0, count, logprobs=0))
    for prompt, output in zip(prompts, outputs, strict=True):
        assert output.token_ids == checkpoint.greedy(prompt, count)
        tokens = prompt + output.token_ids[:-1]
        exact = checkpoint.logprobs(tokens)
        # LongRoPE gives early positions other results once the sequence is long.
        switch = getattr(checkpoint.model.config, "original_max_position_embeddings", 0)
        if len(prompt) <= switch:
            exact[:switch] = checkpoint.logprobs(tokens[:switch])
        np.testing.assert_allclose(output.logprobs, exact[len(prompt) - 1 :].max(axis=1), atol=1e-4)


def without_bursts(*values, **keywords):
    """For a model whose decoding needs nothing that another's bursts have not shown."""
    return pytest.param(*values, marks=pytest.mark.cpu_defaults, **keywords)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        pytest.param(*model, id=name, marks=IN_BURSTS.get(name, pytest.mark.cpu_defaults))
        for name, model in MODELS.items()
    ],
)
def test_families(tiny, family, config):
    checkpoint = tiny(family, **config)
    assert_matches(LLM(checkpoint.folder, **SMALL), checkpoint)


@pytest.mark.parametrize(
    ("tp", "family", "config"),
    [
        (2, *MODELS["qwen3"]),
        *(without_bursts(2, *model) for model in (QWEN2_MOE, GEMMA3, PHI3, QWEN3_5_MOE)),
        *(pytest.param(2, *model, marks=SLOW_VARIANT) for model in (QWEN3_MOE, MIXTRAL)),
        pytest.param(2, *QWEN3_5, marks=pytest.mark.integration),
        without_bursts(4, *MODELS["qwen2"]),
        without_bursts(8, *MODELS["llama with biases, tied"]),
        without_bursts(
            2, "mistral", {"num_attention_heads": 9, "num_key_value_heads": 3, "sliding_window": 21}
        ),
        without_bursts(7, "qwen3", {"num_attention_heads": 9, "num_key_value_heads": 3}),
    ],
)
def test_tensor_parallelism(tiny, tp, family, config):
    checkpoint = tiny(family, **config)
    llm = LLM(checkpoint.folder, tensor_parallel_size=tp, **SMALL)
    assert_matches(llm, checkpoint, [*PROMPTS, PROMPTS[-1]])
    for cache in jax.tree.leaves(llm._client.cores[0].runner.caches):
        assert cache.addressable_shards[0].data.size * tp == cache.size


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(
            {"max_num_batched_tokens": 128},
            marks=[pytest.mark.all_buckets, pytest.mark.integration],
        ),
        {"max_num_batched_tokens": 3},
        pytest.param({"async_scheduling": False}, marks=pytest.mark.warm_up),
        pytest.param({"enforce_eager": True}, marks=pytest.mark.warm_up),
        pytest.param({"enable_prefix_caching": False}, marks=pytest.mark.warm_up),
        pytest.param({}, marks=pytest.mark.cpu_defaults),
        {"decode_burst": 4},
        {"kvcache_block_size": 48},
    ],
    ids=str,
)
def test_schedules(tiny, settings):
    assert_matches(LLM(tiny().folder, **SMALL | settings), tiny())


@pytest.mark.parametrize("overlap", [True, False])
def test_forced_preemption(tiny, overlap):
    llm = LLM(
        tiny().folder,
        **SMALL | {"num_kvcache_blocks": 6, "async_scheduling": overlap, "decode_burst": 3},
    )
    assert_matches(llm, tiny(), count=40)
    assert llm.metrics().preemptions > 0


@pytest.mark.cpu_defaults
def test_mistral_with_alternating_windows(tiny, tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    checkpoint = tiny("ministral", sliding_window=5, layer_types=kinds)
    assert_matches(LLM(checkpoint.copy(tmp_path, model_type="mistral"), **SMALL), checkpoint)


def test_pages_that_leave_the_window_make_room(tiny):
    """The pool has 5 pages across all layers, and the long request spans 8."""
    checkpoint = tiny(GEMMA3[0], **GEMMA3[1])
    llm = LLM(checkpoint.folder, **SMALL | {"num_kvcache_blocks": 5, "decode_burst": 3})
    assert llm.max_model_len == 128
    long, short = random_prompts(90, 20)
    assert_matches(llm, checkpoint, [long, short, long], count=30)
    metrics = llm.metrics()
    assert (metrics.total_blocks, metrics.active_blocks) == (5, 0)
    hits = metrics.prefix_hit_tokens
    assert_matches(llm, checkpoint, [long[:50]] * 2, count=3)
    assert llm.metrics().prefix_hit_tokens >= hits + 49


@pytest.mark.parametrize(
    ("tp", "family", "config"),
    [
        *(without_bursts(1, *model) for model in (SMOLLM3, MINISTRAL3, GLM4_MOE)),
        without_bursts(2, *OLMO3),
        without_bursts(2, *GPT_OSS),
        pytest.param(1, *GPT_OSS, marks=pytest.mark.integration),
        without_bursts(1, *DEEPSEEK_V3),
        without_bursts(2, *GLM4_MOE_LITE),
        *(
            pytest.param(tp, *model, marks=[pytest.mark.cpu_defaults, pytest.mark.integration])
            for tp, model in [(2, DEEPSEEK_V3), (1, MOONLIGHT), (2, MOONLIGHT), (1, GLM4_MOE_LITE)]
        ),
        without_bursts(2, *GEMMA4_E, id="gemma4 E, tp 2"),
        *(
            pytest.param(tp, *model, id=f"gemma4 {name}, tp {tp}", marks=SLOW_VARIANT)
            for name, model, tp in [
                ("E", GEMMA4_E, 1),
                ("MoE", GEMMA4_MOE, 1),
                ("MoE", GEMMA4_MOE, 2),
                ("dense", GEMMA4_DENSE, 1),
                ("dense", GEMMA4_DENSE, 2),
                ("unified", GEMMA4_UNIFIED, 1),
                ("unified", GEMMA4_UNIFIED, 2),
            ]
        ),
        pytest.param(2, *GLM4_MOE, marks=pytest.mark.integration),
        *(
            pytest.param(tp, *model, marks=SLOW_VARIANT)
            for tp, model in [(2, SMOLLM3), (2, MINISTRAL3), (1, OLMO3), (5, PADDED_OLMO3)]
        ),
    ],
)
def test_families_under_every_schedule(tiny, tp, family, config):
    """Chunks, decoding, a fork, preemption and a prefix hit, in one small pool."""
    checkpoint = tiny(family, **config)
    with LLM(
        checkpoint.folder, tensor_parallel_size=tp, **SMALL | {"num_kvcache_blocks": 6}
    ) as llm:
        assert_matches(llm, checkpoint, [PROMPTS[0], *PROMPTS], count=30)
        assert llm.metrics().preemptions > 0
        assert_matches(llm, checkpoint, PROMPTS[:1], count=3)
        hits = llm.metrics().prefix_hit_tokens
        assert_matches(llm, checkpoint, PROMPTS[:1], count=3)
        assert llm.metrics().prefix_hit_tokens == hits + 32


def test_prefix_hits_and_forks(tiny):
    llm = LLM(tiny().folder, **SMALL)
    [prompt] = random_prompts(32, seed=3)
    assert_matches(llm, tiny(), [prompt])
    assert_matches(llm, tiny(), [prompt])
    assert llm.metrics().prefix_hit_tokens == 16
    assert_matches(llm, tiny(), [prompt[:20] + [5] * 9] * 3)
    assert llm.metrics().prefix_hit_tokens == 16 + 16 + 2 * 28


@pytest.mark.cpu_defaults
def test_dynamic_ntk_fixes_its_base_at_admission(tiny):
    rope = {"rope_type": "dynamic", "rope_theta": 500.0, "factor": 4.0}
    dynamic = tiny(rope_parameters=rope, max_position_embeddings=32)
    llm = LLM(dynamic.folder, **SMALL)
    [prompt] = random_prompts(70)
    assert_matches(llm, dynamic, [prompt[:18]], count=10)
    # Past the trained length it is plain RoPE with a larger base, and shares no cached page.
    base = 500 * (4 * 70 / 32 - 3) ** (16 / 14)
    assert_matches(
        llm, tiny(rope_parameters={"rope_type": "default", "rope_theta": base}), [prompt]
    )
    assert llm.metrics().prefix_hit_tokens == 0


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("bfloat16", 0.25), pytest.param("float16", 0.03, marks=pytest.mark.integration)],
)
@pytest.mark.optimised
@pytest.mark.cpu_defaults
def test_half_precision_past_position_256(tiny, dtype, tolerance):
    checkpoint = tiny("qwen3", max_position_embeddings=512)
    settings = SMALL | {"max_model_len": 400, "max_num_batched_tokens": 64}
    [prompt] = random_prompts(300)
    [output] = LLM(checkpoint.folder, dtype=dtype, **settings).generate(
        [prompt], SamplingParams(0, 20, logprobs=0)
    )
    exact = checkpoint.logprobs(prompt + output.token_ids)[299:-1]
    np.testing.assert_allclose(output.logprobs, exact[range(20), output.token_ids], atol=tolerance)
