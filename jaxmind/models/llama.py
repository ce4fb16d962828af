"""Llama, and the parts from which other families are made as their differences from it."""

from collections.abc import Callable

from jaxmind.layers.attention import AttentionSpec
from jaxmind.layers.decoder_layer import LayerSpec
from jaxmind.layers.mlp import GatedMLPSpec
from jaxmind.layers.norm import NormSpec
from jaxmind.models.hf_config import HFConfig
from jaxmind.models.multimodal import TIES_MISSING_HEAD
from jaxmind.models.rope_config import read_rope
from jaxmind.models.spec import ModelSpec
from jaxmind.validation import check_choice, check_int

# For the families in which transformers applies a window to every layer, whatever layer_types says.
NO_LAYER_TYPES = {"layer_types": None}


def llama(hf: HFConfig) -> ModelSpec:
    hidden, heads = hf.size("hidden_size"), hf.size("num_attention_heads")
    kv_heads, head_dim = hf.size("num_key_value_heads", heads), read_head_dim(hf)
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


def with_windows(
    spec: ModelSpec, hf: HFConfig, slides: Callable[[int], bool] = lambda _: True
) -> ModelSpec:
    """Layers slide as layer_types says, or else as `slides` does."""
    # Here a null does not mean absent: it turns the window off.
    window = None if hf.get("sliding_window", 4096) is None else hf.size("sliding_window", 4096)
    kinds = "full_attention", "sliding_attention"
    usual = [kinds[slides(i)] for i in range(len(spec.layers))]
    types = hf.layer_types("layer_types", kinds, usual)
    return spec.with_layers(
        layer.with_mixer(window=window if kind == "sliding_attention" else None)
        for layer, kind in zip(spec.layers, types, strict=True)
    )


def read_head_dim(hf: HFConfig) -> int:
    return hf.size("head_dim", hf.size("hidden_size") // hf.size("num_attention_heads"))


def read_expert_counts(hf: HFConfig) -> tuple[int, int]:
    """How many experts a layer has, and how many of them a token takes."""
    count = hf.size("num_local_experts", hf.get("num_experts"))
    top_k = hf.size("num_experts_per_tok")
    return count, check_int("config.json's num_experts_per_tok", top_k, 1, count)
