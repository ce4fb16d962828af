"""DeepSeek V3 and the GLM models that share its sigmoid-routed experts."""

import math
from dataclasses import replace

from jaxmind.layers.decoder_layer import LayerSpec
from jaxmind.layers.experts import ExpertsSpec
from jaxmind.layers.latent_attention import LatentAttentionSpec
from jaxmind.layers.mlp import GatedMLPSpec
from jaxmind.layers.rope import Rope
from jaxmind.layers.sigmoid_routing import SigmoidRouting
from jaxmind.models.hf_config import HFConfig
from jaxmind.models.llama import llama, read_expert_counts, read_head_dim
from jaxmind.models.rope_config import NO_SCALING, read_partial_rope, rope_settings
from jaxmind.models.spec import ModelSpec
from jaxmind.validation import check_choice

_DEEPSEEK_V3_DEFAULTS = {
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
_GLM4_MOE_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
}
_GLM4_MOE_LITE_DEFAULTS = {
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


def glm4_moe(hf: HFConfig) -> ModelSpec:
    """Llama with RoPE on part of each head, and after its first layers, sigmoid-routed experts."""
    hf = HFConfig(_GLM4_MOE_DEFAULTS | hf)
    spec = llama(HFConfig(hf | NO_SCALING))
    rope, max_len = read_partial_rope(hf, read_head_dim(hf), spec.trained_len, default_share=0.5)
    spec = spec.with_mixers(rope=rope, out_bias=False, qk_norm=hf.flag("use_qk_norm"))
    experts, first = _sigmoid_experts(hf), hf.count("first_k_dense_replace", 1)
    spec = spec.with_layers(
        layer if i < first else replace(layer, mlp=experts) for i, layer in enumerate(spec.layers)
    )
    return replace(spec, max_len=max_len, draft_layers=_draft_layers(hf))


def deepseek_v3(hf: HFConfig) -> ModelSpec:
    """GLM-4.5's experts, with latent attention."""
    hf = HFConfig(_DEEPSEEK_V3_DEFAULTS | hf)
    # A Llama that has the same RoPE and dense MLPs.
    rope_dim = hf.size("qk_rope_head_dim")
    spec = llama(HFConfig(hf, head_dim=rope_dim, num_key_value_heads=None, mlp_bias=False))
    experts = _sigmoid_experts(hf)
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
    return replace(spec, draft_layers=_draft_layers(hf))


def glm4_moe_lite(hf: HFConfig) -> ModelSpec:
    """DeepSeek V3 with other defaults."""
    return deepseek_v3(HFConfig(_GLM4_MOE_LITE_DEFAULTS | hf))


def _sigmoid_experts(hf: HFConfig) -> ExpertsSpec:
    count, top_k = read_expert_counts(HFConfig(hf, num_experts=hf.size("n_routed_experts")))
    groups, top_groups = hf.size("n_group", 1), hf.size("topk_group", 1)
    group_size, rest = divmod(count, groups)
    if rest or group_size < 2 or top_groups > groups or top_groups * group_size < top_k:
        raise ValueError(
            f"config.json chooses {top_k} of {count} experts from topk_group={top_groups} of "
            f"n_group={groups}: the groups must be equal, of two or more, and hold enough experts"
        )
    width, shared = hf.size("moe_intermediate_size"), hf.count("n_shared_experts", 1)
    return ExpertsSpec(
        count,
        top_k,
        width,
        normalised=hf.flag("norm_topk_prob", True),
        shared=GatedMLPSpec(shared * width) if shared else None,
        shared_gate=False,
        shared_source="shared_experts",
        sigmoid=SigmoidRouting(hf.number("routed_scaling_factor", 1), groups, top_groups),
    )


def _mscale(hf: HFConfig, rope: Rope) -> float:
    """YaRN's gain on whole queries and keys. The RoPE's own reaches only the part that rotates."""
    keys = rope_settings(hf)
    if type(rope) is Rope or not keys.get("mscale_all_dim"):
        return 1.0
    factor = keys.number("factor", getattr(rope, "factor", None))
    return 1 + 0.1 * keys.number("mscale_all_dim") * math.log(max(factor, 1))


def _mlp_types(hf: HFConfig, layers: int) -> list[str]:
    first = hf.count("first_k_dense_replace", 0)
    usual = [_DENSE if i < first else _SPARSE for i in range(layers)]
    return hf.layer_types("mlp_layer_types", _MLP_TYPES, usual)


def _draft_layers(hf: HFConfig) -> int:
    return hf.count("num_nextn_predict_layers", hf.count("num_mtp_layers", 1))
