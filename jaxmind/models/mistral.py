"""Mistral, Mixtral and Ministral 3."""

from dataclasses import replace

from jaxmind.layers.experts import ExpertsSpec
from jaxmind.models.hf_config import HFConfig
from jaxmind.models.llama import NO_LAYER_TYPES, llama, read_expert_counts, with_windows
from jaxmind.models.rope_config import read_query_scaling
from jaxmind.models.spec import ModelSpec

_MIXTRAL_DEFAULTS = {
    "sliding_window": None,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}
_MIXTRAL_NAMES = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_MINISTRAL3_DEFAULTS = {
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}
_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def mistral(hf: HFConfig) -> ModelSpec:
    """Llama with an optional sliding window."""
    spec = llama(HFConfig({"max_position_embeddings": 131072, "num_key_value_heads": 8, **hf}))
    return with_windows(spec, hf)


def mixtral(hf: HFConfig) -> ModelSpec:
    """Mistral with experts."""
    hf = HFConfig(_MIXTRAL_DEFAULTS | hf | NO_LAYER_TYPES)
    spec = mistral(hf)
    experts = ExpertsSpec(*read_expert_counts(hf), hf.size("intermediate_size"), normalised=True)
    spec = spec.with_layers(replace(layer, mlp=experts) for layer in spec.layers)
    return replace(spec, renames=tuple(_MIXTRAL_NAMES.items()))


def ministral3(hf: HFConfig) -> ModelSpec:
    """Mistral with queries that grow with their position."""
    hf = HFConfig(_MINISTRAL3_DEFAULTS | hf | NO_LAYER_TYPES)
    if not (hf.get("rope_parameters") or hf.get("rope_scaling")):
        hf["rope_parameters"] = _MINISTRAL3_ROPE
    return mistral(hf).with_mixers(query_scaling=read_query_scaling(hf))
