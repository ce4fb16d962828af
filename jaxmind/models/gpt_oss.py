"""What sets gpt-oss apart from Llama: attention sinks, and experts with biases and a clamp."""

from dataclasses import replace

from jaxmind.layers.experts import ExpertsSpec
from jaxmind.models.hf_config import HFConfig
from jaxmind.models.spec import ModelSpec
from pallas_kernels.gates import ClampedGate

_DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rope_theta": 150000.0,
    "rms_norm_eps": 1e-5,
    "num_experts": 128,
    "num_experts_per_tok": 4,
}
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def with_gpt_oss_defaults(hf: HFConfig) -> HFConfig:
    has_rope = hf.get("rope_parameters") or hf.get("rope_scaling")
    return HFConfig(_DEFAULTS | hf | ({} if has_rope else {"rope_parameters": _DEFAULT_ROPE}))


def with_sinks_and_experts(spec: ModelSpec, hf: HFConfig, count: int, top_k: int) -> ModelSpec:
    experts = ExpertsSpec(
        count,
        top_k,
        hf.size("intermediate_size"),
        normalised=True,
        gate=ClampedGate(hf.number("swiglu_limit", 7.0), hf.number("swiglu_alpha", 1.702)),
        bias=True,
        router_source="router",
        interleaved=True,
    )
    return spec.with_layers(
        replace(layer, mlp=experts).with_mixer(sinks=True) for layer in spec.layers
    )
