"""What sets DeepSeek V3 and GLM-4.7-Flash apart from GLM-4.5: their attention is latent."""

import math
from dataclasses import replace

from jaxmind.layers.decoder_layer import LayerSpec
from jaxmind.layers.experts import ExpertsSpec
from jaxmind.layers.latent_attention import LatentAttentionSpec
from jaxmind.layers.rope import Rope
from jaxmind.models.hf_config import HFConfig
from jaxmind.models.spec import ModelSpec
from jaxmind.validation import check_choice

DEFAULTS = {
    "max_position_embeddings": 4096,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 2048,
}
GLM4_MOE_LITE_DEFAULTS = {
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
    "moe_intermediate_size": 1536,
}
# transformers assumes these values, and DeepSeek's own code obeys others.
_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
_MLP_TYPES = _DENSE, _SPARSE = "dense", "sparse"


def as_llama(hf: HFConfig) -> HFConfig:
    """The config of a Llama that has the same RoPE and dense MLPs."""
    rope_dim = hf.size("qk_rope_head_dim")
    return HFConfig(hf, head_dim=rope_dim, num_key_value_heads=None, mlp_bias=False)


def with_latent_layers(spec: ModelSpec, hf: HFConfig, experts: ExpertsSpec) -> ModelSpec:
    """`spec` is that Llama."""
    for key, value in _FIXED.items():
        check_choice(f"config.json's {key}", hf.get(key) or value, (value,))
    rope, nope_dim = spec.layers[0].rope, hf.size("qk_nope_head_dim")
    assert rope
    attention = LatentAttentionSpec(
        rope,
        heads=hf.size("num_attention_heads"),
        rank=hf.size("kv_lora_rank"),
        # Here a null does not mean absent: the queries have no latent.
        query_rank=None if hf["q_lora_rank"] is None else hf.size("q_lora_rank"),
        nope_dim=nope_dim,
        value_dim=hf.size("v_head_dim"),
        scale=(nope_dim + rope.dim) ** -0.5 * _mscale(hf, rope) ** 2,
        interleaved=hf.flag("rope_interleave"),
        bias=hf.flag("attention_bias"),
    )
    spec = spec.with_layers(
        LayerSpec(attention, experts if kind == _SPARSE else layer.mlp)
        for layer, kind in zip(spec.layers, _mlp_types(hf, len(spec.layers)), strict=True)
    )
    drafts = hf.count("num_nextn_predict_layers", hf.count("num_mtp_layers", 1))
    return replace(spec, draft_layers=drafts)


def _mscale(hf: HFConfig, rope: Rope) -> float:
    """YaRN's gain on whole queries and keys. The RoPE's own reaches only the part that rotates."""
    keys = HFConfig(hf.table("rope_parameters") | hf.table("rope_scaling"))
    if type(rope) is Rope or not keys.get("mscale_all_dim"):
        return 1.0
    factor = keys.number("factor", getattr(rope, "factor", None))
    return 1 + 0.1 * keys.number("mscale_all_dim") * math.log(max(factor, 1))


def _mlp_types(hf: HFConfig, layers: int) -> list[str]:
    first = hf.count("first_k_dense_replace", 0)
    types = hf.get("mlp_layer_types") or [_DENSE if i < first else _SPARSE for i in range(layers)]
    is_complete = isinstance(types, list) and len(types) == layers
    if not is_complete or any(kind not in _MLP_TYPES for kind in types):
        raise ValueError(
            f"config.json's mlp_layer_types must name one of {_MLP_TYPES} for {layers} layers"
        )
    return types
