"""Reads a config.json into a ModelSpec. Keys that are absent take transformers' defaults."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxmind.layers.attention import AttentionSpec
from jaxmind.models.hf_config import HFConfig, read_rope
from jaxmind.models.spec import ModelSpec
from jaxmind.validation import check_choice


def read_spec(config: Mapping[str, Any]) -> ModelSpec:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise ValueError(
            f"model_type {family!r} is not supported; jaxmind has {', '.join(FAMILIES)}"
        )
    if config.get("quantization_config"):
        raise ValueError("quantized checkpoints are not supported: use the model's 16-bit weights")
    return FAMILIES[family](HFConfig(config))


def llama(hf: HFConfig) -> ModelSpec:
    hidden, heads = hf.size("hidden_size"), hf.size("num_attention_heads")
    kv_heads, head_dim = hf.size("num_key_value_heads", heads), hf.size("head_dim", hidden // heads)
    if heads % kv_heads or head_dim % 2:
        raise ValueError(
            f"config.json has {heads} heads of size {head_dim} over {kv_heads} KV heads; "
            "KV heads must divide heads, and the size must be even"
        )
    check_choice("config.json's hidden_act", hf.get("hidden_act", "silu"), ("silu", "swish"))
    rope, max_len = read_rope(hf, head_dim, hf.size("max_position_embeddings", 2048))
    bias = hf.flag("attention_bias")
    return ModelSpec(
        vocab=hf.size("vocab_size"),
        hidden=hidden,
        mlp=hf.size("intermediate_size"),
        attention=AttentionSpec(heads, kv_heads, head_dim, qkv_bias=bias, out_bias=bias),
        windows=(None,) * hf.size("num_hidden_layers"),
        rope=rope,
        max_len=max_len,
        norm_eps=hf.number("rms_norm_eps", 1e-6),
        mlp_bias=hf.flag("mlp_bias"),
        tied_head=hf.flag("tie_word_embeddings"),
    )


def mistral(hf: HFConfig) -> ModelSpec:
    """Llama with an optional sliding window."""
    spec = llama(HFConfig({"max_position_embeddings": 131072, "num_key_value_heads": 8, **hf}))
    return replace(spec, windows=(_window(hf),) * len(spec.windows))


def qwen2(hf: HFConfig) -> ModelSpec:
    """Llama with biases on Q, K and V."""
    spec = _qwen(hf)
    return replace(spec, attention=replace(spec.attention, qkv_bias=True, out_bias=False))


def qwen3(hf: HFConfig) -> ModelSpec:
    """Llama with normalised queries and keys."""
    spec = _qwen(HFConfig({"head_dim": 128, **hf}))
    return replace(spec, attention=replace(spec.attention, qk_norm=True))


def _qwen(hf: HFConfig) -> ModelSpec:
    """Any of a Qwen's layers may slide."""
    spec = llama(HFConfig({"max_position_embeddings": 32768, **hf}))
    if not hf.flag("use_sliding_window"):
        return spec
    layers = range(len(spec.windows))
    kinds = hf.get("layer_types")
    if kinds and len(kinds) != len(layers):
        raise ValueError(f"config.json has {len(kinds)} layer_types for {len(layers)} layers")
    first = hf.get("max_window_layers", 28)
    slides = [kinds[i] == "sliding_attention" if kinds else i >= first for i in layers]
    return replace(spec, windows=tuple(_window(hf) if slide else None for slide in slides))


def _window(hf: HFConfig) -> int | None:
    # Here a null does not mean absent: it turns the window off.
    return None if hf.get("sliding_window", 4096) is None else hf.size("sliding_window", 4096)


FAMILIES = {"llama": llama, "mistral": mistral, "qwen2": qwen2, "qwen3": qwen3}
