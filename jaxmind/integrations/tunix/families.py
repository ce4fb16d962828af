"""The config.json of a Tunix model. It says what Tunix computes, since that is what is trained."""

import logging
from collections.abc import Callable
from typing import Any

logger = logging.getLogger(__name__)

Config = dict[str, Any]

_ANY_LENGTH = 2**20  # Tunix's models have no trained length.
_LLAMA_ROPE_THETA = 1_000_000


def read_config(model: Any) -> Config:
    """The `hf_config` for `LLM.from_params`, from one of Tunix's models."""
    # qwix and users make subclasses.
    kinds = (kind for kind in type(model).__mro__ if kind.__module__.startswith("tunix.models."))
    if (name := next((kind.__name__ for kind in kinds), "")) not in FAMILIES:
        raise ValueError(
            f"{type(model).__name__} is not supported: use Tunix's {', '.join(FAMILIES)}"
        )
    return FAMILIES[name](model.config)


def llama3(config: Any) -> Config:
    if config.rope_theta != _LLAMA_ROPE_THETA:
        logger.warning(
            "Tunix's Llama3 ignores rope_theta=%s and uses %d, so the engine does the same",
            config.rope_theta,
            _LLAMA_ROPE_THETA,
        )
    return _decoder(config, "llama", config.weight_tying) | {"rope_theta": _LLAMA_ROPE_THETA}


def qwen2(config: Any) -> Config:
    return _decoder(config, "qwen2", config.use_tied_embedding)


def qwen3(config: Any) -> Config:
    if config.num_experts is None:
        return _decoder(config, "qwen3", config.use_tied_embedding)
    return _decoder(config, "qwen3_moe", config.use_tied_embedding) | {
        "num_experts": config.num_experts,
        "num_experts_per_tok": config.num_experts_per_tok,
        "moe_intermediate_size": config.hidden_dim,
        "norm_topk_prob": True,
    }


def qwen3_5(config: Any) -> Config:
    for name in ("use_norm_offset", "attn_output_gate"):
        if not getattr(config, name):
            raise ValueError(f"Qwen3p5 with {name}=False is not supported")
    return _decoder(config, "qwen3_5_text", config.use_tied_embedding) | {
        "layer_types": [kind.value for kind in config.layer_types],
        "partial_rotary_factor": config.partial_rotary_factor,
        "linear_num_key_heads": config.linear_num_key_heads,
        "linear_num_value_heads": config.linear_num_value_heads,
        "linear_key_head_dim": config.linear_key_head_dim,
        "linear_value_head_dim": config.linear_value_head_dim,
        "linear_conv_kernel_dim": config.linear_conv_kernel_dim,
    }


def gemma3(config: Any) -> Config:
    def rope(theta: int, factor: float) -> Config:
        scaling = {"rope_type": "linear", "factor": factor} if factor != 1 else {}
        return {"rope_type": "default", "rope_theta": theta} | scaling

    by_head_dim = config.query_pre_attn_norm.name == "BY_ONE_OVER_SQRT_HEAD_DIM"
    return _sizes(config) | {
        "model_type": "gemma3_text",
        "vocab_size": config.num_embed,
        "sliding_window": config.sliding_window_size,
        "query_pre_attn_scalar": (
            config.head_dim if by_head_dim else config.embed_dim // config.num_heads
        ),
        "rope_parameters": {
            "full_attention": rope(config.global_base_frequency, config.global_scale_factor),
            "sliding_attention": rope(config.local_base_frequency, config.local_scale_factor),
        },
    }


def gemma4(config: Any) -> Config:
    def rope(theta: int, factor: float, share: float) -> Config:
        keys = {"rope_theta": theta, "factor": factor, "partial_rotary_factor": share}
        return {"rope_type": "proportional"} | keys

    layers, pattern = config.num_layers, config.attention_pattern or ()
    period = [kind.name == "GLOBAL" for kind in pattern] or [False] * 5 + [True]
    is_global = [period[i % len(period)] for i in range(layers)]
    if not is_global[-1]:
        raise ValueError("a Gemma4 whose last layer slides is not supported: make it global")
    if (shared_width := config.override_kv_shared_ffw_hidden) not in (
        None,
        config.hidden_dim,
        2 * config.hidden_dim,
    ):
        raise ValueError(
            f"Gemma4 with override_kv_shared_ffw_hidden={shared_width} is not supported: "
            "use None, or twice hidden_dim"
        )
    global_heads = {
        "head_dim": config.global_key_size or config.head_dim,
        "num_key_value_heads": config.num_global_kv_heads or config.num_kv_heads,
    }
    return _sizes(config) | {
        "model_type": "gemma4_text",
        "vocab_size": config.num_embed,
        "final_logit_softcapping": config.final_logit_softcap,
        "layer_types": ["full_attention" if x else "sliding_attention" for x in is_global],
        "sliding_window": config.sliding_window_size,
        "per_layer_config": {str(i): global_heads for i in range(layers) if is_global[i]},
        "attention_k_eq_v": config.k_eq_v_global,
        "rope_parameters": {
            "full_attention": rope(
                config.global_base_frequency,
                config.global_scale_factor,
                config.global_rope_proportion,
            ),
            "sliding_attention": rope(
                config.local_base_frequency, config.local_scale_factor, config.local_rope_proportion
            ),
        },
        # Rounded as Tunix rounds it.
        "num_kv_shared_layers": layers - int(layers - config.frac_shared_layers * layers),
        "use_double_wide_mlp": shared_width == 2 * config.hidden_dim,
        "hidden_size_per_layer_input": config.per_layer_input_dim,
        "vocab_size_per_layer_input": config.num_embed,
        "enable_moe_block": config.enable_moe,
        "num_experts": config.num_experts,
        "top_k_experts": config.num_experts_per_tok,
        "moe_intermediate_size": config.expert_dim,
    }


def _decoder(config: Any, model_type: str, is_tied: bool) -> Config:
    return _sizes(config) | {
        "model_type": model_type,
        "vocab_size": config.vocab_size,
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope_theta,
        "tie_word_embeddings": is_tied,
    }


def _sizes(config: Any) -> Config:
    return {
        "num_hidden_layers": config.num_layers,
        "hidden_size": config.embed_dim,
        "intermediate_size": config.hidden_dim,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "max_position_embeddings": _ANY_LENGTH,
    }


FAMILIES: dict[str, Callable[[Any], Config]] = {
    "Llama3": llama3,
    "Qwen2": qwen2,
    "Qwen3": qwen3,
    "Qwen3p5": qwen3_5,
    "Gemma3": gemma3,
    "Gemma4": gemma4,
}
