"""The kernels take every layer of the published models, in the formats that they ship in."""

import jax
import jax.numpy as jnp
import pytest

from jaxmind.checkpoint.dummy import declared_decoder
from jaxmind.layers.formats import own_config
from jaxmind.layers.sharding import Placement
from jaxmind.models.families import read_spec
from tests.support.fp8_checkpoints import SCHEMES
from tests.support.gemma4 import PUBLISHED, one_layer_of_each_kind
from tests.support.quantized import awq, declaration

FORMATS = {"bfloat16": None, "int4": declaration(awq, 128, False, False)}
FORMATS |= {name: SCHEMES[name].config for name in ("tensor", "FP8_DYNAMIC", "block")}


def config(family, hidden, heads, kv_heads, width, **others):
    return {
        "model_type": family,
        "vocab_size": 1024,
        "num_hidden_layers": 2,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
        "intermediate_size": width,
        **others,
    }


_GLM = {"n_routed_experts": 160, "moe_intermediate_size": 1536, "routed_scaling_factor": 2.5}
_QWEN = {"head_dim": 256, "full_attention_interval": 2}
SHAPES = {
    "SmolLM3-3B": config("smollm3", 2048, 16, 4, 11008, no_rope_layer_interval=2),
    "Olmo-3-7B": config("olmo3", 4096, 32, 32, 11008),
    "Olmo-3-32B": config("olmo3", 5120, 40, 8, 27648),
    "Ministral-3-8B": config("ministral3", 4096, 32, 8, 14336),
    "GLM-4.5-Air": config("glm4_moe", 4096, 96, 8, 10944, attention_bias=True),
    "GLM-4.5": config("glm4_moe", 5120, 96, 8, 12288, use_qk_norm=True, **_GLM),
    "Qwen3.5-0.8B": config("qwen3_5_text", 1024, 8, 2, 3584, **_QWEN, linear_num_value_heads=16),
    "Qwen3.5-27B": config("qwen3_5_text", 5120, 24, 4, 17408, **_QWEN, linear_num_value_heads=48),
    "Qwen3.5-35B-A3B": config("qwen3_5_moe_text", 2048, 16, 2, 512, **_QWEN),
    "gemma-3-27b": config("gemma3_text", 5376, 32, 16, 21504, sliding_window_pattern=2),
    **{f"gemma-4-{size}": one_layer_of_each_kind(size) for size in PUBLISHED},
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_no_layer_falls_back_to_xla(shape):
    for tp in (1, 8):
        placement = Placement(jax.make_mesh((tp,), ("tp",)), jnp.dtype("bfloat16"), "hopper")
        for name, declared in FORMATS.items():
            spec = read_spec(shape | {"quantization_config": declared})
            assert not declared_decoder(spec, placement).layers_without_kernels(), (tp, name)


_MOONLIGHT = {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 6}
_MOONLIGHT |= {"n_routed_experts": 64, "n_shared_experts": 2, "moe_intermediate_size": 1408}
LATENT_SHAPES = {
    "GLM-4.7-Flash": config("glm4_moe_lite", 2048, 20, 20, 10240),
    "Moonlight": config("deepseek_v3", 2048, 16, 16, 11264, first_k_dense_replace=1, **_MOONLIGHT),
    "DeepSeek-V3": config("deepseek_v3", 7168, 128, 128, 18432, first_k_dense_replace=1),
}


@pytest.mark.parametrize("shape", LATENT_SHAPES.values(), ids=LATENT_SHAPES)
def test_no_latent_model_falls_back_to_xla(shape):
    for tp, backend in [*((tp, "hopper") for tp in range(1, 9)), (1, "portable"), (8, "portable")]:
        placement = Placement(jax.make_mesh((tp,), ("tp",)), jnp.dtype("bfloat16"), backend)
        for name in ("bfloat16", "int4", "block"):
            spec = read_spec(shape | {"quantization_config": FORMATS[name]})
            without = declared_decoder(spec, placement).layers_without_kernels()
            assert not without, (tp, backend, name)


@pytest.mark.parametrize("size", PUBLISHED)
def test_gemma4_has_portable_kernels_and_may_be_quantized_at_load(size):
    at_load = {"quantization_config": own_config("fp8", None)}
    for tp, backend, changes in (
        (1, "portable", {}),
        (2, "portable", at_load),
        (1, "hopper", at_load),
        (2, "hopper", at_load),
    ):
        placement = Placement(jax.make_mesh((tp,), ("tp",)), jnp.dtype("bfloat16"), backend)
        spec = read_spec(one_layer_of_each_kind(size) | changes)
        assert not declared_decoder(spec, placement).layers_without_kernels(), (tp, backend)


@pytest.mark.parametrize("name", ["int4", "block"])
def test_exclusions_are_matched_against_one_expert_of_a_layer(monkeypatch, name):
    """Published lists have hundreds of entries, and such a model has 30,720 expert matrices."""
    spared = {"modules_to_not_convert": ["layers.1.mlp.experts"]}
    spec = read_spec(SHAPES["Qwen3.5-35B-A3B"] | {"quantization_config": FORMATS[name] | spared})
    kind, seen = type(spec.weight_format.config), []
    leaves_dense = kind.leaves_dense
    monkeypatch.setattr(kind, "leaves_dense", lambda *x: seen.append(x) or leaves_dense(*x))
    placement = Placement(jax.make_mesh((1,), ("tp",)), jnp.dtype("bfloat16"), "hopper")
    layers = declared_decoder(spec, placement).blocks
    assert [layer.feed_forward.down.format_name == "dense" for layer in layers] == [False, True]
    assert len(seen) < 30
