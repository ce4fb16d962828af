"""Typed reads from a Hugging Face config, whose errors name the key."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from jaxmind.layers.rope import DynamicRope, LinearRope, Llama3Rope, LongRope, Rope, YarnRope
from jaxmind.validation import brief, check_flag, check_float, check_int

logger = logging.getLogger(__name__)

_ROPE_KEYS = ("rope_theta", "rope_parameters", "rope_scaling")


class HFConfig(dict[str, Any]):
    """A null counts as absent, and an absent key without a default is an error."""

    def size(self, key: str, default: int | None = None) -> int:
        return check_int(f"config.json's {key}", self._value(key, default), 1)

    def number(self, key: str, default: float | None = None) -> float:
        return check_float(
            f"config.json's {key}", self._value(key, default), 0, 1e30, open_low=True
        )

    def flag(self, key: str, default: bool = False) -> bool:
        check_flag(f"config.json's {key}", value := self._value(key, default))
        return bool(value)

    def numbers(self, key: str, count: int) -> tuple[float, ...]:
        if not isinstance(values := self._value(key, None), list | tuple) or len(values) != count:
            raise ValueError(f"config.json's {key} must list {count} numbers")
        return tuple(HFConfig({key: value}).number(key) for value in values)

    def table(self, key: str) -> dict[str, Any]:
        if not isinstance(value := self._value(key, {}), Mapping):
            raise ValueError(f"config.json's {key}={brief(value)} is invalid: use a dict")
        return dict(value)

    def _value(self, key: str, default: object) -> Any:
        value = default if self.get(key) is None else self[key]
        if value is None:
            raise ValueError(f"config.json has no {key}")
        return value


def as_dict(hf_config: object) -> dict[str, Any]:
    """What config.json would hold, from a mapping or from one of transformers' configs."""
    if isinstance(hf_config, Mapping):
        return dict(hf_config)
    if not callable(to_dict := getattr(hf_config, "to_dict", None)):
        raise ValueError(
            f"hf_config={brief(hf_config)} is invalid: use a dict, or a transformers config"
        )
    return to_dict()


def overridden(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Nested dicts are merged. A change to RoPE counts in whichever spelling either side uses."""
    for key in changes.keys() - config.keys() - {*_ROPE_KEYS, "quantization_config"}:
        logger.warning("hf_overrides sets %r, which config.json does not have", key)
    if changes.keys() & _ROPE_KEYS:
        config, changes = _in_one_spelling(config), _in_one_spelling(changes)
    return _merged(config, changes)


def _in_one_spelling(config: Mapping[str, Any]) -> dict[str, Any]:
    rope = {"rope_theta": config["rope_theta"]} if config.get("rope_theta") else {}
    for key in _ROPE_KEYS[1:]:
        if not isinstance(nested := config.get(key) or {}, Mapping):
            raise ValueError(f"{key}={brief(nested)} is invalid: use a dict")
        rope |= {"rope_type": nested["type"]} if "type" in nested else {}
        rope |= nested
    if config.get("rope_scaling", True) is None:
        rope.setdefault("rope_type", "default")
    return {key: config[key] for key in config if key not in _ROPE_KEYS} | {"rope_parameters": rope}


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merged(base[key], value) if nested else value
    return merged


def read_rope(hf: HFConfig, head_dim: int, max_len: int) -> tuple[Rope, int]:
    """The RoPE in either of its spellings, and the context length once it is scaled."""
    nested = hf.get("rope_scaling") or hf.get("rope_parameters") or {}
    if not isinstance(nested, Mapping) or any(isinstance(v, Mapping) for v in nested.values()):
        raise ValueError(f"config.json's RoPE parameters {brief(nested)} are not supported")
    # Later sources win, and rope_theta may stand in any of the three.
    rope = HFConfig({**hf, **(hf.get("rope_parameters") or {}), **nested})
    if rope.number("partial_rotary_factor", 1) != 1:
        raise ValueError("config.json's partial_rotary_factor is not supported")

    theta = rope.number("rope_theta", 10000)
    trained = rope.size("original_max_position_embeddings", max_len)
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


def _yarn_gain(rope: HFConfig, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    return 1 + growth
