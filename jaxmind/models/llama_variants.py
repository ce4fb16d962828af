"""Families that take only a few lines to tell from Llama."""

from dataclasses import replace

from jaxmind.layers.rope import NO_ROPE
from jaxmind.models.hf_config import HFConfig
from jaxmind.models.llama import NO_LAYER_TYPES, llama, read_head_dim, with_windows
from jaxmind.models.rope_config import NO_SCALING, read_olmo3_ropes, read_phi3_rope
from jaxmind.models.spec import ModelSpec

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
_PHI3_DEFAULTS = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "sliding_window": None}
_SMOLLM3_DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "sliding_window": None,
    "tie_word_embeddings": True,
}


def internlm2(hf: HFConfig) -> ModelSpec:
    """Llama under other names, with one switch for the attention's biases."""
    spec = llama(HFConfig(hf, attention_bias=hf.flag("bias", True)))
    spec = spec.with_mixers(qkv_storage="by_kv_head")
    return replace(spec, renames=tuple(_INTERNLM2_NAMES.items()), native_tokenizer=True)


def phi3(hf: HFConfig) -> ModelSpec:
    """Llama with fused tensors, an optional window, and LongRoPE on all or part of each head."""
    hf = HFConfig(_PHI3_DEFAULTS | hf | NO_LAYER_TYPES)
    spec = llama(HFConfig(hf | NO_SCALING))
    rope, max_len = read_phi3_rope(hf, read_head_dim(hf), spec.trained_len)
    spec = spec.with_mixers(rope=rope, qkv_storage="concatenated").with_mlps(fused_gate_up=True)
    return replace(with_windows(spec, hf), max_len=max_len)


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
    spec = with_windows(spec, hf, lambda i: hf.flag("use_sliding_window") and not rotates[i])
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
    rope, sliding_rope, max_len = read_olmo3_ropes(hf, read_head_dim(hf), spec.trained_len)
    spec = with_windows(spec, hf, lambda layer: (layer + 1) % 4 > 0)
    spec = spec.with_layers(
        replace(layer, pre_norms=False, post_norms=True).with_mixer(
            joint_qk_norm=True, rope=sliding_rope if layer.cache.window else rope
        )
        for layer in spec.layers
    )
    return replace(spec, max_len=max_len)
