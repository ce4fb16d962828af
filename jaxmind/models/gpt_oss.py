"""gpt-oss: attention sinks, and experts with biases and a clamp."""

from dataclasses import replace

from jaxmind.layers.experts import ExpertsSpec
from jaxmind.models.hf_config import HFConfig
from jaxmind.models.llama import llama, read_expert_counts, with_windows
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


def gpt_oss(hf: HFConfig) -> ModelSpec:
    """Llama with attention sinks, a window in every other layer, and experts with biases."""
    hf = HFConfig(_DEFAULTS | hf)
    if not (hf.get("rope_parameters") or hf.get("rope_scaling")):
        hf["rope_parameters"] = _DEFAULT_ROPE
    spec = with_windows(llama(hf), hf, lambda layer: layer % 2 == 0)
    experts = ExpertsSpec(
        *read_expert_counts(hf),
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
