"""Qwen3.5, most of whose mixers are Gated DeltaNet."""

from dataclasses import replace

from jaxmind.layers.delta_net import DeltaNetSpec
from jaxmind.layers.experts import ExpertsSpec
from jaxmind.layers.mlp import GatedMLPSpec
from jaxmind.models.hf_config import HFConfig
from jaxmind.models.llama import llama, read_expert_counts
from jaxmind.models.rope_config import NO_SCALING, read_partial_rope
from jaxmind.models.spec import ModelSpec
from jaxmind.validation import check_choice
from pallas_kernels.gated_delta import DeltaShape

_DEFAULTS = {"num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768}
_MOE_DEFAULTS = {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_LAYER_TYPES = _LINEAR, _FULL = "linear_attention", "full_attention"


def qwen3_5_text(hf: HFConfig) -> ModelSpec:
    """Qwen3 with gated attention and a partial RoPE, between layers of Gated DeltaNet.

    M-RoPE's sections are not read: they share out the frequencies among three positions, which for
    text are equal.
    """
    hf = HFConfig(_DEFAULTS | hf)
    spec = llama(HFConfig(hf | NO_SCALING))
    # The published configs have these keys, and transformers assumes their values.
    check_choice("config.json's attn_output_gate", hf.flag("attn_output_gate", True), (True,))
    gate = hf.get("output_gate_type") or "silu"
    check_choice("config.json's output_gate_type", gate, ("silu", "swish"))

    rope, max_len = read_partial_rope(hf, hf.size("head_dim"), spec.trained_len, default_share=0.25)
    spec = spec.with_mixers(rope=rope, qk_norm=True, output_gate=True).with_mlps(bias=False)
    delta_net = DeltaNetSpec(_delta_shape(hf))
    spec = spec.with_layers(
        replace(layer, mixer=delta_net) if kind == _LINEAR else layer
        for layer, kind in zip(spec.layers, _layer_types(hf, len(spec.layers)), strict=True)
    )
    return replace(spec, max_len=max_len, norm=spec.norm._replace(offset=1.0))


def qwen3_5_moe_text(hf: HFConfig) -> ModelSpec:
    """Qwen3.5 with Qwen2's experts in every layer."""
    hf = HFConfig(_MOE_DEFAULTS | hf)
    width, shared = hf.size("moe_intermediate_size"), hf.size("shared_expert_intermediate_size")
    experts = ExpertsSpec(
        *read_expert_counts(hf), width, normalised=True, shared=GatedMLPSpec(shared)
    )
    spec = qwen3_5_text(HFConfig(hf, intermediate_size=width))
    return spec.with_layers(replace(layer, mlp=experts) for layer in spec.layers)


def _delta_shape(hf: HFConfig) -> DeltaShape:
    shape = DeltaShape(
        key_heads=hf.size("linear_num_key_heads", 16),
        value_heads=hf.size("linear_num_value_heads", 32),
        key_dim=hf.size("linear_key_head_dim", 128),
        value_dim=hf.size("linear_value_head_dim", 128),
        conv_width=hf.size("linear_conv_kernel_dim", 4),
    )
    if shape.value_heads % shape.key_heads:
        raise ValueError(
            f"config.json's linear_num_key_heads={shape.key_heads} must divide "
            f"linear_num_value_heads={shape.value_heads}"
        )
    return shape


def _layer_types(hf: HFConfig, layers: int) -> list[str]:
    period = hf.size("full_attention_interval", 4)
    usual = [_LINEAR if (i + 1) % period else _FULL for i in range(layers)]
    return hf.layer_types("layer_types", _LAYER_TYPES, usual)
