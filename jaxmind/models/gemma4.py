"""Gemma 4: sliding and global layers of different shapes, and by size, a mixture of experts beside
the MLP, or per-layer embeddings and shared KV."""

from dataclasses import replace

from jaxmind.layers.attention import AttentionSpec
from jaxmind.layers.branched_experts import BranchedExpertsSpec
from jaxmind.layers.decoder_layer import LayerSpec
from jaxmind.layers.mlp import GatedMLPSpec
from jaxmind.layers.norm import NormSpec
from jaxmind.layers.per_layer_input import PerLayerEmbeddingsSpec, PerLayerInputSpec
from jaxmind.layers.sublayer import MLPSpec
from jaxmind.models.hf_config import HFConfig
from jaxmind.models.rope_config import read_gemma4_rope
from jaxmind.models.spec import ModelSpec
from jaxmind.validation import brief, check_choice, check_int

_LAYER_TYPES = _SLIDING, _FULL = "sliding_attention", "full_attention"
_DEFAULTS = {
    "vocab_size": 262144,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": 512,
    "tie_word_embeddings": True,
}
_DEFAULT_ROPES = {
    _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_SHAPE_KEYS = "num_key_value_heads", "head_dim"


def gemma4_text(hf: HFConfig) -> ModelSpec:
    hf = HFConfig(_DEFAULTS | hf, rope_parameters=hf.get("rope_parameters") or _DEFAULT_ROPES)
    tanh_gelu = "gelu_pytorch_tanh", "gelu_new"
    check_choice("config.json's hidden_activation", hf["hidden_activation"], tanh_gelu)
    # "vision" concerns only the tokens of images.
    if (which := hf.get("use_bidirectional_attention")) not in (None, False, "vision"):
        raise ValueError(f"config.json's use_bidirectional_attention={which!r} is not supported")

    types, trained_len = _layer_types(hf), hf.size("max_position_embeddings")
    attentions = {kind: _attention(hf, kind, types) for kind in dict.fromkeys(types)}
    _, max_len = read_gemma4_rope(hf, _FULL, attentions[_FULL].head_dim, trained_len)
    first_shared, embeddings = _first_shared_layer(hf, types), _per_layer_embeddings(hf)
    layers = (
        LayerSpec(
            replace(attentions[kind], shares_kv=i >= first_shared),
            _mlp(hf, is_doubled=i >= first_shared and hf.flag("use_double_wide_mlp")),
            post_norms=True,
            per_layer_input=PerLayerInputSpec(embeddings.width, "gelu") if embeddings else None,
            scaled=True,
        )
        for i, kind in enumerate(types)
    )
    # The published checkpoints have these, though nothing reads them.
    unused = (
        f"layers.{i}.self_attn.{module}"
        for i in range(first_shared, len(types))
        for module in ("k_proj", "v_proj", "k_norm")
    )
    return ModelSpec(
        vocab=hf.size("vocab_size"),
        hidden=hf.size("hidden_size"),
        layers=tuple(layers),
        trained_len=trained_len,
        max_len=max_len,
        norm=NormSpec(hf.number("rms_norm_eps", 1e-6)),
        tied_head=hf.flag("tie_word_embeddings"),
        embedding_gain=hf.size("hidden_size") ** 0.5,
        per_layer_embeddings=embeddings,
        logit_cap=hf.get("final_logit_softcapping") and hf.number("final_logit_softcapping"),
        unused_modules=tuple(unused),
    )


def gemma4_unified_text(hf: HFConfig) -> ModelSpec:
    """Gemma 4 with other defaults, and without experts or per-layer embeddings."""
    defaults = {"max_position_embeddings": 262144, "sliding_window": 1024}
    return gemma4_text(
        HFConfig(defaults | hf, enable_moe_block=False, hidden_size_per_layer_input=0)
    )


def _layer_types(hf: HFConfig) -> list[str]:
    usual = [_SLIDING if (i + 1) % 6 else _FULL for i in range(hf.size("num_hidden_layers"))]
    types = hf.layer_types("layer_types", _LAYER_TYPES, usual)
    return [*types[:-1], _FULL]  # transformers makes the last layer global, whatever it is called.


def _attention(hf: HFConfig, kind: str, types: list[str]) -> AttentionSpec:
    own, heads = HFConfig(hf | _shape_changes(hf, kind, types)), hf.size("num_attention_heads")
    kv_heads, head_dim = map(own.size, _SHAPE_KEYS)
    if heads % kv_heads or head_dim % 2:
        raise ValueError(
            f"config.json's {kind} layers have {heads} heads of size {head_dim} over {kv_heads} "
            "KV heads; KV heads must divide heads, and the size must be even"
        )
    rope, _ = read_gemma4_rope(hf, kind, head_dim, hf.size("max_position_embeddings"))
    return AttentionSpec(
        rope,
        heads,
        kv_heads,
        head_dim,
        window=hf.size("sliding_window") if kind == _SLIDING else None,
        qkv_bias=hf.flag("attention_bias"),
        out_bias=hf.flag("attention_bias"),
        qk_norm=True,
        value_norm=True,
        k_equals_v=kind == _FULL and hf.flag("attention_k_eq_v"),
        scale=1.0,
    )


def _shape_changes(hf: HFConfig, kind: str, types: list[str]) -> dict[str, object]:
    """How the heads of one type of layer differ from the config's. The published configs have keys
    for the global layers, which newer releases of transformers save as `per_layer_config`."""
    if "per_layer_config" not in hf:
        changes: dict[str, object] = {"head_dim": hf.size("global_head_dim", 512)}
        if hf.flag("attention_k_eq_v") and hf.get("num_global_key_value_heads") is not None:
            changes["num_key_value_heads"] = hf.size("num_global_key_value_heads")
        return changes if kind == _FULL else {}
    table = HFConfig(hf.table("per_layer_config"))
    by_layer = {int(key): table.table(key) for key in table if str(key).isdecimal()}
    first, *others = (by_layer.get(i, {}) for i, own in enumerate(types) if own == kind)
    has_strays = len(by_layer) < len(table) or max(by_layer, default=0) >= len(types)
    if has_strays or first.keys() - _SHAPE_KEYS or any(other != first for other in others):
        raise ValueError(
            f"config.json's per_layer_config={brief(table)} is not supported: it may set only "
            f"{' and '.join(_SHAPE_KEYS)}, by layer number, and alike for all layers of one type"
        )
    return first


def _first_shared_layer(hf: HFConfig, types: list[str]) -> int:
    """From this layer on, each reads the KV of the last layer of its type before this one."""
    shared = hf.count("num_kv_shared_layers", 0)
    first = max(len(types) - shared, 0)
    if lacking := set(types) - set(types[:first]):
        raise ValueError(
            f"config.json's num_kv_shared_layers={shared} leaves no {min(lacking)} layer with KV "
            "of its own"
        )
    return first


def _mlp(hf: HFConfig, *, is_doubled: bool) -> MLPSpec:
    dense = GatedMLPSpec(hf.size("intermediate_size") * (2 if is_doubled else 1), gate="gelu")
    if not hf.flag("enable_moe_block"):
        return dense
    count = hf.size("num_experts")
    return BranchedExpertsSpec(
        count,
        check_int("config.json's top_k_experts", hf.size("top_k_experts"), 1, count),
        hf.size("moe_intermediate_size"),
        normalised=True,
        gate="gelu",
        expert_scales=True,
        dense=dense,
    )


def _per_layer_embeddings(hf: HFConfig) -> PerLayerEmbeddingsSpec | None:
    if not (width := hf.count("hidden_size_per_layer_input", 256)):
        return None
    key, vocab = "vocab_size_per_layer_input", hf.size("vocab_size")
    rows = check_int(f"config.json's {key}", hf.size(key, 262144), vocab)
    # transformers looks up the padding token at the positions of images and sounds.
    pad = hf.get("pad_token_id") or 0
    stand_in = check_int("config.json's pad_token_id", pad, 0, rows - 1)
    return PerLayerEmbeddingsSpec(rows, hf.size("num_hidden_layers"), width, stand_in)
