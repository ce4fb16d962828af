"""Reads a config's RoPE, in each of the forms that configs use."""

import math
from collections.abc import Mapping
from typing import Any

from jaxmind.layers.rope import (
    DynamicRope,
    LinearRope,
    Llama3Rope,
    LongRope,
    ProportionalRope,
    QueryScaling,
    Rope,
    YarnRope,
)
from jaxmind.models.hf_config import HFConfig, ropes_by_layer_type, ropes_with_one_theta
from jaxmind.validation import brief

# Merged into a config, this hides its RoPE settings, for a family that reads them itself.
NO_SCALING = dict.fromkeys(("rope_parameters", "rope_scaling", "partial_rotary_factor"))
_TRAINED_LEN = "original_max_position_embeddings"
_NO_LENGTH_RULE = "a RoPE that depends on the length is not supported in sliding layers"


def read_rope(hf: HFConfig, head_dim: int, max_len: int) -> tuple[Rope, int]:
    """The RoPE, from rope_scaling or rope_parameters, and the context length after scaling."""
    nested = hf.get("rope_scaling") or hf.get("rope_parameters") or {}
    if not isinstance(nested, Mapping) or any(isinstance(v, Mapping) for v in nested.values()):
        raise ValueError(f"config.json's RoPE parameters {brief(nested)} are not supported")
    # Later sources win, and rope_theta may stand in any of the three.
    outer = {key: hf.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope = HFConfig({**outer, **(hf.get("rope_parameters") or {}), **nested})
    if rope.number("partial_rotary_factor", 1) != 1:
        raise ValueError("config.json's partial_rotary_factor is not supported")

    theta = rope.number("rope_theta", 10000)
    # For this key alone, transformers lets the top level win.
    trained = hf.size(_TRAINED_LEN, rope.size(_TRAINED_LEN, max_len))
    match nested.get("rope_type") or nested.get("type") or "default":
        case "default":
            return Rope(head_dim, theta), max_len
        case "linear":
            factor = rope.number("factor")
            return LinearRope(head_dim, theta, factor), max(max_len, int(trained * factor))
        case "dynamic":
            factor = rope.number("factor")
            return DynamicRope(head_dim, theta, factor, max_len), int(max_len * factor)
        case "llama3":
            turns = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            return Llama3Rope(head_dim, theta, rope.number("factor"), trained, *turns), max_len
        case "yarn":
            factor = rope.number("factor", max_len / trained)
            turns = rope.number("beta_slow", 1), rope.number("beta_fast", 32)
            gain = rope.number("attention_factor", _yarn_gain(rope, factor))
            yarn = YarnRope(
                head_dim, theta, factor, trained, *turns, rope.flag("truncate", True), gain
            )
            return yarn, max(max_len, int(trained * factor))
        case "longrope":
            growth = math.log(max(rope.number("factor", max_len / trained), 1), max(trained, 2))
            gain = rope.number("attention_factor", math.sqrt(1 + growth))
            short, long = (rope.numbers(f"{x}_factor", head_dim // 2) for x in ("short", "long"))
            return LongRope(head_dim, theta, trained, short, long, gain), max_len
        case other:
            raise ValueError(
                f"RoPE scaling {other!r} is not supported; "
                "jaxmind has default, linear, dynamic, llama3, yarn and longrope"
            )


def read_gemma3_ropes(hf: HFConfig, head_dim: int, max_len: int) -> tuple[Rope, Rope, int]:
    """The RoPE of the full layers, that of the sliding layers, and the context length."""
    full, sliding, scaled_len = _two_ropes(ropes_by_layer_type(hf), (1e6, 1e4), head_dim, max_len)
    # Gemma's own length already counts its linear scaling.
    return full, sliding, max_len if isinstance(full, LinearRope) else scaled_len


def read_gemma4_rope(
    hf: HFConfig, layer_type: str, head_dim: int, max_len: int
) -> tuple[Rope, int]:
    """The RoPE of one type of layer, and the context length."""
    keys = HFConfig(ropes_by_layer_type(hf)[layer_type])
    if keys.get("rope_type") != "proportional":
        theta = 1e6 if layer_type == "full_attention" else 1e4
        rope, max_len = read_rope(
            HFConfig(rope_theta=theta, rope_parameters=keys), head_dim, max_len
        )
        if rope.length_rule and layer_type == "sliding_attention":
            raise ValueError(_NO_LENGTH_RULE)
        return rope, max_len
    if (share := keys.number("partial_rotary_factor", 1)) > 1:
        raise ValueError(f"config.json's partial_rotary_factor={share} is invalid: use at most 1")
    theta, factor = keys.number("rope_theta"), keys.number("factor", 1)
    return ProportionalRope(head_dim, theta, factor, int(share * head_dim // 2)), max_len


def read_olmo3_ropes(hf: HFConfig, head_dim: int, max_len: int) -> tuple[Rope, Rope, int]:
    """The RoPE of the full layers, that of the sliding layers, and the context length."""
    return _two_ropes(ropes_with_one_theta(hf), (5e5, 5e5), head_dim, max_len)


def read_query_scaling(hf: HFConfig) -> QueryScaling | None:
    keys = rope_settings(hf)
    if not keys.get("llama_4_scaling_beta"):
        return None
    period = (hf if hf.get(_TRAINED_LEN) else keys).size(_TRAINED_LEN)
    return QueryScaling(keys.number("llama_4_scaling_beta"), period)


def read_phi3_rope(hf: HFConfig, head_dim: int, max_len: int) -> tuple[Rope, int]:
    """Phi-3 may rotate only part of each head, and has its trained length at the top level."""
    keys = rope_settings(hf)
    if keys.get("rope_type", keys.get("type")) in ("su", "yarn"):  # LongRoPE's former names.
        if "short_factor" not in keys:
            raise ValueError("in a phi3 config, RoPE scaling is LongRoPE: give short_factor")
        keys["rope_type"] = "longrope"
    keys[_TRAINED_LEN] = hf.size(_TRAINED_LEN, 4096)
    return read_partial_rope(HFConfig(hf, rope_scaling=keys), head_dim, max_len, default_share=1)


def read_partial_rope(
    hf: HFConfig, head_dim: int, max_len: int, default_share: float
) -> tuple[Rope, int]:
    """`read_rope`, for a family that rotates only a share of each head."""
    keys = rope_settings(hf)
    share = keys.number("partial_rotary_factor", hf.number("partial_rotary_factor", default_share))
    if not 0 < (turning := int(head_dim * share)) <= head_dim or turning % 2:
        raise ValueError(f"config.json's partial_rotary_factor={share} turns no whole pairs")
    keys["partial_rotary_factor"] = 1
    return read_rope(HFConfig(hf, rope_scaling=keys), turning, max_len)


def rope_settings(hf: HFConfig) -> HFConfig:
    """A copy of the nested RoPE settings, under whichever key the config has them."""
    return HFConfig(hf.table("rope_parameters") | hf.table("rope_scaling"))


def _two_ropes(
    keys: Mapping[str, Any], default_thetas: tuple[float, float], head_dim: int, max_len: int
) -> tuple[Rope, Rope, int]:
    (full, scaled_len), (sliding, _) = (
        read_rope(HFConfig(rope_theta=theta, rope_parameters=keys[kind]), head_dim, max_len)
        for kind, theta in zip(("full_attention", "sliding_attention"), default_thetas, strict=True)
    )
    if isinstance(sliding, DynamicRope | LongRope):
        raise ValueError(_NO_LENGTH_RULE)
    return full, sliding, scaled_len


def _yarn_gain(rope: HFConfig, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    return 1 + growth
