"""Gemma 3: sliding and global layers of one shape."""

from dataclasses import replace

from jaxmind.models.hf_config import HFConfig
from jaxmind.models.llama import llama, read_head_dim, with_windows
from jaxmind.models.rope_config import NO_SCALING, read_gemma3_ropes
from jaxmind.models.spec import ModelSpec
from jaxmind.validation import check_choice

_DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def gemma3_text(hf: HFConfig) -> ModelSpec:
    """Llama with GELU, more norms, and sliding layers that have a RoPE of their own."""
    hf = HFConfig(_DEFAULTS | hf)
    hf.size("sliding_window")  # A layer's RoPE follows its window, so null cannot turn that off.
    tanh_gelu = "gelu_pytorch_tanh", "gelu_new"
    check_choice("config.json's hidden_activation", hf["hidden_activation"], tanh_gelu)
    for key in ("attn_logit_softcapping", "use_bidirectional_attention"):
        if hf.get(key):
            raise ValueError(f"config.json's {key} is not supported")
    spec = llama(HFConfig(hf | NO_SCALING, hidden_act="silu"))
    rope, sliding_rope, max_len = read_gemma3_ropes(hf, read_head_dim(hf), spec.trained_len)
    period, scalar = hf.size("sliding_window_pattern", 6), hf.number("query_pre_attn_scalar", 256)
    spec = with_windows(spec, hf, lambda layer: (layer + 1) % period > 0)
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
