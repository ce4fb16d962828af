"""Reads a config.json into a ModelSpec. Keys that are absent take transformers' defaults."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from jaxmind.layers.attention import AttentionSpec
from jaxmind.layers.decoder_layer import LayerSpec
from jaxmind.layers.experts import ExpertsSpec
from jaxmind.layers.formats import read_format
from jaxmind.layers.mlp import GatedMLPSpec
from jaxmind.layers.norm import NormSpec
from jaxmind.layers.rope import NO_ROPE
from jaxmind.layers.sigmoid_routing import SigmoidRouting
from jaxmind.models import deepseek, gemma4, qwen3_5
from jaxmind.models.gpt_oss import with_gpt_oss_defaults, with_sinks_and_experts
from jaxmind.models.hf_config import HFConfig
from jaxmind.models.multimodal import TEXT_TYPES, TIES_MISSING_HEAD, text_config, towers
from jaxmind.models.rope_config import (
    NO_SCALING,
    read_gemma3_ropes,
    read_olmo3_ropes,
    read_partial_rope,
    read_phi3_rope,
    read_query_scaling,
    read_rope,
)
from jaxmind.models.spec import ModelSpec
from jaxmind.validation import check_choice, check_ids, check_int

_LENGTH_KEYS = (
    *("max_position_embeddings", "n_positions", "model_max_length"),
    *("seq_length", "seq_len", "max_seq_len", "max_seq_length", "max_sequence_length"),
)
_GEMMA3_DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_MIXTRAL_DEFAULTS = {
    "sliding_window": None,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}
_QWEN2_MOE_DEFAULTS = {
    "num_key_value_heads": 16,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
}
_QWEN3_MOE_DEFAULTS = {
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
_PHI3_DEFAULTS = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "sliding_window": None}
_SMOLLM3_DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "sliding_window": None,
    "tie_word_embeddings": True,
}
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
_GLM4_MOE_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
}
_INTERNLM2_NAMES = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "self_attn": "attention",
    "qkv_proj": "wqkv",
    "o_proj": "wo",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}
_MIXTRAL_NAMES = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
# For the families in which transformers applies a window to every layer, whatever layer_types says.
_NO_LAYER_TYPES = {"layer_types": None}


def read_spec(config: Mapping[str, Any]) -> ModelSpec:
    config = text_config(config)
    family = config.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        why = " (it is multimodal)" if "text_config" in config else ""
        raise ValueError(
            f"model_type {family!r} is not supported{why}; jaxmind has {', '.join(FAMILIES)}, "
            f"and the text models of {', '.join(TEXT_TYPES)}"
        )
    _refuse_other_networks(HFConfig(config))
    weight_format = read_format(config.get("quantization_config"))
    spec = FAMILIES[family](HFConfig(config))
    if weight_format.experts_only and not spec.has_experts:
        raise ValueError(f"{weight_format} quantizes only experts, and this {family} has none")
    return replace(spec, weight_format=weight_format, towers=towers(config))


def overflows_float16(config: Mapping[str, Any]) -> bool:
    """Whether the family's activations outgrow float16, whatever type its weights are saved in."""
    return config.get("model_type") in ("gemma3_text", *gemma4.FAMILIES)


def default_context(config: Mapping[str, Any]) -> int:
    """The scaled length if RoPE is scaled, and otherwise the shortest that the config names."""
    spec, hf = read_spec(config), HFConfig(config)
    if spec.max_len > spec.trained_len:
        return spec.max_len
    return min((hf.size(key) for key in _LENGTH_KEYS if hf.get(key)), default=2048)


def llama(hf: HFConfig) -> ModelSpec:
    hidden, heads = hf.size("hidden_size"), hf.size("num_attention_heads")
    kv_heads, head_dim = hf.size("num_key_value_heads", heads), _head_dim(hf)
    if heads % kv_heads or head_dim % 2:
        raise ValueError(
            f"config.json has {heads} heads of size {head_dim} over {kv_heads} KV heads; "
            "KV heads must divide heads, and the size must be even"
        )
    check_choice("config.json's hidden_act", hf.get("hidden_act", "silu"), ("silu", "swish"))
    trained_len = hf.size("max_position_embeddings", 2048)
    rope, max_len = read_rope(hf, head_dim, trained_len)
    bias = hf.flag("attention_bias")
    layer = LayerSpec(
        AttentionSpec(rope, heads, kv_heads, head_dim, qkv_bias=bias, out_bias=bias),
        GatedMLPSpec(hf.size("intermediate_size"), bias=hf.flag("mlp_bias")),
    )
    return ModelSpec(
        vocab=hf.size("vocab_size"),
        hidden=hidden,
        layers=(layer,) * hf.size("num_hidden_layers"),
        trained_len=trained_len,
        max_len=max_len,
        norm=NormSpec(hf.number("rms_norm_eps", 1e-6)),
        tied_head=hf.flag("tie_word_embeddings"),
        ties_missing_head=hf.flag(TIES_MISSING_HEAD),
    )


def mistral(hf: HFConfig) -> ModelSpec:
    """Llama with an optional sliding window."""
    spec = llama(HFConfig({"max_position_embeddings": 131072, "num_key_value_heads": 8, **hf}))
    return _with_windows(spec, hf)


def qwen2(hf: HFConfig) -> ModelSpec:
    """Llama with biases on Q, K and V."""
    return _qwen(hf).with_mixers(qkv_bias=True, out_bias=False)


def qwen3(hf: HFConfig) -> ModelSpec:
    """Llama with normalised queries and keys."""
    return _qwen(HFConfig({"head_dim": 128, **hf})).with_mixers(qk_norm=True)


def internlm2(hf: HFConfig) -> ModelSpec:
    """Llama under other names, with one switch for the attention's biases."""
    spec = llama(HFConfig(hf, attention_bias=hf.flag("bias", True)))
    spec = spec.with_mixers(qkv_storage="by_kv_head")
    return replace(spec, renames=tuple(_INTERNLM2_NAMES.items()), native_tokenizer=True)


def mixtral(hf: HFConfig) -> ModelSpec:
    """Mistral with experts."""
    hf = HFConfig(_MIXTRAL_DEFAULTS | hf | _NO_LAYER_TYPES)
    spec = mistral(hf)
    experts = ExpertsSpec(*_expert_counts(hf), hf.size("intermediate_size"), normalised=True)
    spec = spec.with_layers(replace(layer, mlp=experts) for layer in spec.layers)
    return replace(spec, renames=tuple(_MIXTRAL_NAMES.items()))


def qwen2_moe(hf: HFConfig) -> ModelSpec:
    """Qwen2 with experts, and one more that every token uses."""
    hf = HFConfig(_QWEN2_MOE_DEFAULTS | hf)
    spec = _qwen(hf, lambda layer, limit: layer < limit and layer % 2 == 0)
    spec = spec.with_mixers(qkv_bias=hf.flag("qkv_bias", True), out_bias=False)
    shared = GatedMLPSpec(hf.size("shared_expert_intermediate_size", 5632))
    return _with_qwen_experts(spec, hf, shared)


def qwen3_moe(hf: HFConfig) -> ModelSpec:
    """Qwen3 with experts."""
    hf = HFConfig(_QWEN3_MOE_DEFAULTS | hf | _NO_LAYER_TYPES)
    spec = _qwen(hf, lambda *_: True)
    return _with_qwen_experts(spec.with_mixers(qk_norm=True), hf)


def gemma3_text(hf: HFConfig) -> ModelSpec:
    """Llama with GELU, more norms, and sliding layers that have a RoPE of their own."""
    hf = HFConfig(_GEMMA3_DEFAULTS | hf)
    hf.size("sliding_window")  # A layer's RoPE follows its window, so null cannot turn that off.
    tanh_gelu = "gelu_pytorch_tanh", "gelu_new"
    check_choice("config.json's hidden_activation", hf["hidden_activation"], tanh_gelu)
    for key in ("attn_logit_softcapping", "use_bidirectional_attention"):
        if hf.get(key):
            raise ValueError(f"config.json's {key} is not supported")
    spec = llama(HFConfig(hf | NO_SCALING, hidden_act="silu"))
    rope, sliding_rope, max_len = read_gemma3_ropes(hf, _head_dim(hf), spec.trained_len)
    period, scalar = hf.size("sliding_window_pattern", 6), hf.number("query_pre_attn_scalar", 256)
    spec = _with_windows(spec, hf, lambda layer: (layer + 1) % period > 0)
    spec = spec.with_mixers(qk_norm=True, scale=scalar**-0.5).with_mlps(gate="gelu")
    spec = spec.with_layers(
        replace(layer, post_norms=True).with_mixer(
            rope=sliding_rope if layer.cache.window else rope
        )
        for layer in spec.layers
    )
    return replace(
        spec,
        max_len=max_len,
        norm=spec.norm._replace(offset=1.0),
        embedding_gain=spec.hidden**0.5,
        logit_cap=hf.get("final_logit_softcapping") and hf.number("final_logit_softcapping"),
    )


def phi3(hf: HFConfig) -> ModelSpec:
    """Llama with fused tensors, an optional window, and LongRoPE on all or part of each head."""
    hf = HFConfig(_PHI3_DEFAULTS | hf | _NO_LAYER_TYPES)
    spec = llama(HFConfig(hf | NO_SCALING))
    rope, max_len = read_phi3_rope(hf, _head_dim(hf), spec.trained_len)
    spec = spec.with_mixers(rope=rope, qkv_storage="concatenated").with_mlps(fused_gate_up=True)
    return replace(_with_windows(spec, hf), max_len=max_len)


def smollm3(hf: HFConfig) -> ModelSpec:
    """Llama with no RoPE in some layers, which may slide."""
    hf = HFConfig(_SMOLLM3_DEFAULTS | hf)
    spec, period = llama(hf), hf.size("no_rope_layer_interval", 4)
    layers = len(spec.layers)
    # Despite the key's name, 1 means that a layer has RoPE.
    rotates = hf.get("no_rope_layers") or [(i + 1) % period > 0 for i in range(layers)]
    if (
        not isinstance(rotates, list)
        or len(rotates) < layers
        or any(x not in (0, 1) for x in rotates)
    ):
        raise ValueError(f"config.json's no_rope_layers must list 0 or 1 for {layers} layers")
    spec = _with_windows(spec, hf, lambda i: hf.flag("use_sliding_window") and not rotates[i])
    return spec.with_layers(
        layer if rotates[i] else layer.with_mixer(rope=NO_ROPE)
        for i, layer in enumerate(spec.layers)
    )


def olmo3(hf: HFConfig) -> ModelSpec:
    """Llama with its norms after the sublayers, a norm over all queries and one over all keys, and
    sliding layers whose RoPE is not scaled."""
    hf = HFConfig({"rms_norm_eps": 1e-5, "sliding_window": 4096} | hf)
    hf.size("sliding_window")  # A layer's RoPE follows its window, so null cannot turn that off.
    spec = llama(HFConfig(hf | NO_SCALING))
    rope, sliding_rope, max_len = read_olmo3_ropes(hf, _head_dim(hf), spec.trained_len)
    spec = _with_windows(spec, hf, lambda layer: (layer + 1) % 4 > 0)
    spec = spec.with_layers(
        replace(layer, pre_norms=False, post_norms=True).with_mixer(
            joint_qk_norm=True, rope=sliding_rope if layer.cache.window else rope
        )
        for layer in spec.layers
    )
    return replace(spec, max_len=max_len)


def ministral3(hf: HFConfig) -> ModelSpec:
    """Mistral with queries that grow with their position."""
    hf = HFConfig(_MINISTRAL3_DEFAULTS | hf | _NO_LAYER_TYPES)
    if not (hf.get("rope_parameters") or hf.get("rope_scaling")):
        hf["rope_parameters"] = _MINISTRAL3_ROPE
    return mistral(hf).with_mixers(query_scaling=read_query_scaling(hf))


def glm4_moe(hf: HFConfig) -> ModelSpec:
    """Llama with RoPE on part of each head, and after its first layers, sigmoid-routed experts."""
    hf = HFConfig(_GLM4_MOE_DEFAULTS | hf)
    spec = llama(HFConfig(hf | NO_SCALING))
    rope, max_len = read_partial_rope(hf, _head_dim(hf), spec.trained_len, default_share=0.5)
    spec = spec.with_mixers(rope=rope, out_bias=False, qk_norm=hf.flag("use_qk_norm"))
    experts, first = _sigmoid_experts(hf), hf.count("first_k_dense_replace", 1)
    spec = spec.with_layers(
        layer if i < first else replace(layer, mlp=experts) for i, layer in enumerate(spec.layers)
    )
    drafts = hf.count("num_nextn_predict_layers", hf.count("num_mtp_layers", 1))
    return replace(spec, max_len=max_len, draft_layers=drafts)


def deepseek_v3(hf: HFConfig) -> ModelSpec:
    """GLM-4.5's experts, with latent attention."""
    hf = HFConfig(deepseek.DEFAULTS | hf)
    return deepseek.with_latent_layers(llama(deepseek.as_llama(hf)), hf, _sigmoid_experts(hf))


def glm4_moe_lite(hf: HFConfig) -> ModelSpec:
    """DeepSeek V3 with other defaults."""
    return deepseek_v3(HFConfig(deepseek.GLM4_MOE_LITE_DEFAULTS | hf))


def qwen3_5_text(hf: HFConfig) -> ModelSpec:
    """Qwen3 with gated attention and a partial RoPE, between layers of Gated DeltaNet."""
    hf = HFConfig(qwen3_5.DEFAULTS | hf)
    return qwen3_5.with_hybrid_layers(llama(HFConfig(hf | NO_SCALING)), hf)


def qwen3_5_moe_text(hf: HFConfig) -> ModelSpec:
    """Qwen3.5 with Qwen2's experts in every layer."""
    hf = HFConfig(qwen3_5.MOE_DEFAULTS | hf)
    width, shared = hf.size("moe_intermediate_size"), hf.size("shared_expert_intermediate_size")
    experts = ExpertsSpec(*_expert_counts(hf), width, normalised=True, shared=GatedMLPSpec(shared))
    spec = qwen3_5_text(HFConfig(hf, intermediate_size=width))
    return spec.with_layers(replace(layer, mlp=experts) for layer in spec.layers)


def gpt_oss(hf: HFConfig) -> ModelSpec:
    """Llama with attention sinks, a window in every other layer, and experts with biases."""
    hf = with_gpt_oss_defaults(hf)
    spec = _with_windows(llama(hf), hf, lambda layer: layer % 2 == 0)
    return with_sinks_and_experts(spec, hf, *_expert_counts(hf))


def _refuse_other_networks(hf: HFConfig) -> None:
    """transformers obeys these keys in every family."""
    if not hf.flag("is_causal", True):
        raise ValueError(
            "config.json's is_causal=False asks for bidirectional attention, which is not "
            "supported: use a causal model"
        )
    if hf.get("per_layer_config") and hf["model_type"] not in gemma4.FAMILIES:
        raise ValueError(
            "config.json's per_layer_config gives layers settings of their own, which is not "
            "supported: use a model whose layers share theirs"
        )


def _head_dim(hf: HFConfig) -> int:
    return hf.size("head_dim", hf.size("hidden_size") // hf.size("num_attention_heads"))


def _expert_counts(hf: HFConfig) -> tuple[int, int]:
    count = hf.size("num_local_experts", hf.get("num_experts"))
    top_k = hf.size("num_experts_per_tok")
    return count, check_int("config.json's num_experts_per_tok", top_k, 1, count)


def _sigmoid_experts(hf: HFConfig) -> ExpertsSpec:
    count, top_k = _expert_counts(HFConfig(hf, num_experts=hf.size("n_routed_experts")))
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


def _with_qwen_experts(
    spec: ModelSpec, hf: HFConfig, shared: GatedMLPSpec | None = None
) -> ModelSpec:
    width, normalised = hf.size("moe_intermediate_size"), hf.flag("norm_topk_prob")
    experts = ExpertsSpec(*_expert_counts(hf), width, normalised, shared)
    dense_layers = check_ids("config.json's mlp_only_layers", hf.get("mlp_only_layers"))
    step = hf.size("decoder_sparse_step", 1)
    return spec.with_layers(
        layer if i in dense_layers or (i + 1) % step else replace(layer, mlp=experts)
        for i, layer in enumerate(spec.layers)
    )


def _qwen(hf: HFConfig, slides: Callable[[int, int], bool] = operator.ge) -> ModelSpec:
    """A Qwen's window applies only if it is switched on. `slides` takes a layer and
    max_window_layers."""
    spec = llama(HFConfig({"max_position_embeddings": 32768, **hf}))
    if not hf.flag("use_sliding_window"):
        return spec
    first = check_int("max_window_layers", hf.get("max_window_layers", 28))
    return _with_windows(spec, hf, lambda layer: slides(layer, first))


def _with_windows(
    spec: ModelSpec, hf: HFConfig, slides: Callable[[int], bool] = lambda _: True
) -> ModelSpec:
    """Layers slide as layer_types says, or else as `slides` does."""
    # Here a null does not mean absent: it turns the window off.
    window = None if hf.get("sliding_window", 4096) is None else hf.size("sliding_window", 4096)
    layers, kinds = len(spec.layers), ("full_attention", "sliding_attention")
    types = hf.get("layer_types") or [kinds[slides(i)] for i in range(layers)]
    if not isinstance(types, list) or len(types) != layers or any(t not in kinds for t in types):
        raise ValueError(f"config.json's layer_types must name one of {kinds} for {layers} layers")
    return spec.with_layers(
        layer.with_mixer(window=window if kind == "sliding_attention" else None)
        for layer, kind in zip(spec.layers, types, strict=True)
    )


FAMILIES = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "internlm2": internlm2,
    "ministral": mistral,
    "mixtral": mixtral,
    "qwen2_moe": qwen2_moe,
    "qwen3_moe": qwen3_moe,
    "qwen3_5_text": qwen3_5_text,
    "qwen3_5_moe_text": qwen3_5_moe_text,
    "gemma3_text": gemma3_text,
    **gemma4.FAMILIES,
    "phi3": phi3,
    "smollm3": smollm3,
    "olmo3": olmo3,
    "ministral3": ministral3,
    "glm4_moe": glm4_moe,
    "gpt_oss": gpt_oss,
    "glm4_moe_lite": glm4_moe_lite,
    "deepseek_v3": deepseek_v3,
}
