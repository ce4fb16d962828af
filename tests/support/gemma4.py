"""The text models of Gemma 4, with the keys that their published config.json files use."""


def _config(layers, period, hidden, width, heads, kv_heads, **others):
    kinds = ["sliding_attention"] * (period - 1) + ["full_attention"]
    return {
        "model_type": "gemma4_text",
        "vocab_size": 262144,
        "num_hidden_layers": layers,
        "layer_types": kinds * (layers // period),
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 256,
        "global_head_dim": 512,
        "final_logit_softcapping": 30.0,
        **others,
    }


_SMALL = {"sliding_window": 512, "hidden_size_per_layer_input": 256}
_SMALL |= {"num_global_key_value_heads": None}
_LARGE = {"sliding_window": 1024, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
_LARGE |= {"use_bidirectional_attention": "vision", "max_position_embeddings": 262144}
_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
_EXPERTS |= {"moe_intermediate_size": 704}
_UNIFIED = {"model_type": "gemma4_unified_text"}
PUBLISHED = {
    "E2B": _config(
        35, 5, 1536, 6144, 8, 1, **_SMALL, num_kv_shared_layers=20, use_double_wide_mlp=True
    ),
    "E4B": _config(42, 6, 2560, 10240, 8, 2, **_SMALL, num_kv_shared_layers=18),
    "12B": _config(48, 6, 3840, 15360, 16, 8, **_LARGE | _UNIFIED, num_global_key_value_heads=1),
    "26B-A4B": _config(30, 6, 2816, 2112, 16, 8, **_LARGE | _EXPERTS, num_global_key_value_heads=2),
    "31B": _config(60, 6, 5376, 21504, 32, 16, **_LARGE, num_global_key_value_heads=4),
}


def one_layer_of_each_kind(size):
    """A published model, cut short, and with a small vocabulary."""
    layers = 4 if PUBLISHED[size].get("num_kv_shared_layers") else 2
    return PUBLISHED[size] | {
        "num_hidden_layers": layers,
        "layer_types": ["sliding_attention", "full_attention"] * (layers // 2),
        "num_kv_shared_layers": layers - 2,
        "vocab_size": 1024,
        "vocab_size_per_layer_input": 1024,
    }
