"""Reads a config.json into a ModelSpec. Keys that are absent take transformers' defaults."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxmind.layers.attention import AttentionSpec
from jaxmind.models.hf_config import HFConfig, read_rope
from jaxmind.models.quantization import read_quantization
from jaxmind.models.spec import ModelSpec
from jaxmind.validation import check_choice, check_int

_LENGTH_KEYS = (
    *("max_position_embeddings", "n_positions", "model_max_length"),
    *("seq_length", "seq_len", "max_seq_len", "max_seq_length", "max_sequence_length"),
)


def read_spec(config: Mapping[str, Any]) -> ModelSpec:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise ValueError(
            f"model_type {family!r} is not supported; jaxmind has {', '.join(FAMILIES)}"
        )
    quantization = read_quantization(config.get("quantization_config"))
    return replace(FAMILIES[family](HFConfig(config)), quantization=quantization)


def default_context(config: Mapping[str, Any]) -> int:
    """The scaled length if RoPE is scaled, and otherwise the shortest that the config names."""
    spec, hf = read_spec(config), HFConfig(config)
    if spec.max_len > spec.trained_len:
        return spec.max_len
    return min((hf.size(key) for key in _LENGTH_KEYS if hf.get(key)), default=2048)


def llama(hf: HFConfig) -> ModelSpec:
    hidden, heads = hf.size("hidden_size"), hf.size("num_attention_heads")
    kv_heads, head_dim = hf.size("num_key_value_heads", heads), hf.size("head_dim", hidden // heads)
    if heads % kv_heads or head_dim % 2:
        raise ValueError(
            f"config.json has {heads} heads of size {head_dim} over {kv_heads} KV heads; "
            "KV heads must divide heads, and the size must be even"
        )
    check_choice("config.json's hidden_act", hf.get("hidden_act", "silu"), ("silu", "swish"))
    trained_len = hf.size("max_position_embeddings", 2048)
    rope, max_len = read_rope(hf, head_dim, trained_len)
    bias = hf.flag("attention_bias")
    return ModelSpec(
        vocab=hf.size("vocab_size"),
        hidden=hidden,
        mlp=hf.size("intermediate_size"),
        attention=AttentionSpec(heads, kv_heads, head_dim, qkv_bias=bias, out_bias=bias),
        windows=(None,) * hf.size("num_hidden_layers"),
        rope=rope,
        trained_len=trained_len,
        max_len=max_len,
        norm_eps=hf.number("rms_norm_eps", 1e-6),
        mlp_bias=hf.flag("mlp_bias"),
        tied_head=hf.flag("tie_word_embeddings"),
    )


def mistral(hf: HFConfig) -> ModelSpec:
    """Llama with an optional sliding window."""
    spec = llama(HFConfig({"max_position_embeddings": 131072, "num_key_value_heads": 8, **hf}))
    return _with_windows(spec, hf, first=0)


def qwen2(hf: HFConfig) -> ModelSpec:
    """Llama with biases on Q, K and V."""
    spec = _qwen(hf)
    return replace(spec, attention=replace(spec.attention, qkv_bias=True, out_bias=False))


def qwen3(hf: HFConfig) -> ModelSpec:
    """Llama with normalised queries and keys."""
    spec = _qwen(HFConfig({"head_dim": 128, **hf}))
    return replace(spec, attention=replace(spec.attention, qk_norm=True))


def internlm2(hf: HFConfig) -> ModelSpec:
    """Llama under other names, with one switch for the attention's biases."""
    return replace(llama(HFConfig(hf, attention_bias=hf.flag("bias", True))), naming="internlm2")


def _qwen(hf: HFConfig) -> ModelSpec:
    """A Qwen's window applies only if it is switched on."""
    spec = llama(HFConfig({"max_position_embeddings": 32768, **hf}))
    if not hf.flag("use_sliding_window"):
        return spec
    return _with_windows(spec, hf, check_int("max_window_layers", hf.get("max_window_layers", 28)))


def _with_windows(spec: ModelSpec, hf: HFConfig, first: int) -> ModelSpec:
    """Layers slide as layer_types says, or else from `first` on."""
    # Here a null does not mean absent: it turns the window off.
    window = None if hf.get("sliding_window", 4096) is None else hf.size("sliding_window", 4096)
    layers, kinds = len(spec.windows), ("full_attention", "sliding_attention")
    types = hf.get("layer_types") or [kinds[i >= first] for i in range(layers)]
    if not isinstance(types, list) or len(types) != layers or any(t not in kinds for t in types):
        raise ValueError(f"config.json's layer_types must name one of {kinds} for {layers} layers")
    return replace(spec, windows=tuple(window if t == kinds[1] else None for t in types))


FAMILIES = {
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "internlm2": internlm2,
}
