"""Typed reads from a Hugging Face config, whose errors name the key."""

import logging
from collections.abc import Mapping
from typing import Any

from jaxmind.models.multimodal import text_config
from jaxmind.validation import brief, check_flag, check_float, check_int

logger = logging.getLogger(__name__)

_ROPE_KEYS = ("rope_theta", "rope_parameters", "rope_scaling", "rope_local_base_freq")


class HFConfig(dict[str, Any]):
    """A null counts as absent, and an absent key without a default is an error."""

    def size(self, key: str, default: int | None = None) -> int:
        return check_int(f"config.json's {key}", self._value(key, default), 1)

    def count(self, key: str, default: int) -> int:
        """Unlike a size, it may be 0."""
        return check_int(f"config.json's {key}", self._value(key, default), 0, 2**16)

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

    def layer_types(self, key: str, kinds: tuple[str, ...], default: list[str]) -> list[str]:
        """One of `kinds` for each layer, as `default` has."""
        types, layers = self.get(key) or default, len(default)
        is_complete = isinstance(types, list) and len(types) == layers
        if not is_complete or any(kind not in kinds for kind in types):
            raise ValueError(f"config.json's {key} must name one of {kinds} for {layers} layers")
        return types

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
    """The text model's config.json, from a mapping or from one of transformers' configs."""
    if isinstance(hf_config, Mapping):
        return text_config(hf_config)
    if not callable(to_dict := getattr(hf_config, "to_dict", None)):
        raise ValueError(
            f"hf_config={brief(hf_config)} is invalid: use a dict, or a transformers config"
        )
    return text_config(to_dict())


def overridden(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Nested dicts are merged. RoPE settings are merged even if the two sides use other keys.
    Changes to a text model may stand under `text_config`, or at the top level."""
    if "text_config" in changes:
        config = overridden(config, HFConfig(changes).table("text_config"))
        changes = {key: value for key, value in changes.items() if key != "text_config"}
    config = text_config(config)
    for key in changes.keys() - config.keys() - {*_ROPE_KEYS, "quantization_config"}:
        logger.warning("hf_overrides sets %r, which config.json does not have", key)
    if changes.keys() & _ROPE_KEYS:
        gemmas = "gemma3_text", "gemma4_text", "gemma4_unified_text"
        by_layer_type = dict.fromkeys(gemmas, ropes_by_layer_type) | {"olmo3": ropes_with_one_theta}
        read = by_layer_type.get(str(config.get("model_type")), _rope_keys)
        config, changes = (
            {key: x[key] for key in x if key not in _ROPE_KEYS} | {"rope_parameters": read(x)}
            for x in (config, changes)
        )
    return _merged(config, changes)


def ropes_by_layer_type(config: Mapping[str, Any]) -> dict[str, Any]:
    """RoPE settings for full and for sliding layers. Those without a layer type are for full."""
    flat = HFConfig(_rope_keys(config))
    full, sliding = flat.table("full_attention"), flat.table("sliding_attention")
    untyped = {key: value for key, value in flat.items() if not key.endswith("_attention")}
    scaling = _rope_keys({"rope_scaling": config.get("rope_scaling") or {}})
    if theta := config.get("rope_local_base_freq"):
        sliding.setdefault("rope_theta", theta)
    full = _rope_keys({"rope_parameters": full})
    return {"full_attention": untyped | full | scaling, "sliding_attention": sliding}


def ropes_with_one_theta(config: Mapping[str, Any]) -> dict[str, Any]:
    """The same, but a rope_theta without a layer type is for both."""
    ropes = ropes_by_layer_type(config)
    if theta := _rope_keys(config).get("rope_theta"):
        ropes["sliding_attention"].setdefault("rope_theta", theta)
    return ropes


def _rope_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    rope = {"rope_theta": config["rope_theta"]} if config.get("rope_theta") else {}
    for key in ("rope_parameters", "rope_scaling"):
        if not isinstance(nested := config.get(key) or {}, Mapping):
            raise ValueError(f"{key}={brief(nested)} is invalid: use a dict")
        rope |= {"rope_type": nested["type"]} if "type" in nested else {}
        rope |= nested
    if config.get("rope_scaling", True) is None:
        rope.setdefault("rope_type", "default")
    return rope


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merged(base[key], value) if nested else value
    return merged
