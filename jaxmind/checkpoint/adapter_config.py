"""Reads PEFT's adapter_config.json: how each module's delta is scaled, and what is refused."""

import math
from collections.abc import Mapping
from typing import Any

import regex

from jaxmind.validation import brief, check_flag, check_float, check_int

MERGE = "merge it into the weights, as with PEFT's merge_and_unload(), and save the result"

_VARIANTS = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules beside the factors",
    "trainable_token_indices": "trained embeddings",
    "lora_bias": "a bias in lora_B",
    "target_parameters": "factors for experts or other bare parameters",
    "layer_replication": "replicated layers",
    "alora_invocation_tokens": "activated LoRA",
}
# PEFT names its other variants use_* or *_config. These fields change only how it trains.
_HARMLESS = frozenset(
    ["use_rslora"]
    + [f"{name}_config" for name in ("runtime", "megatron", "velora")]
    + [f"{name}_config" for name in ("loftq", "eva", "corda", "astra", "lora_ga")]
)
# These move a part of the base weights into the factors, so they need a changed base.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_MATCH_SECONDS = 1


class AdapterConfig:
    def __init__(self, given: object) -> None:
        """`given` is a mapping, or one of PEFT's configs."""
        fields = given.to_dict() if hasattr(given, "to_dict") else given
        if not isinstance(fields, Mapping):
            raise ValueError(
                f"lora_config={brief(given)} is invalid: use a dict with lora_alpha, "
                "or PEFT's LoraConfig"
            )
        _refuse_variants(fields)
        if fields.get("lora_alpha") is None:
            raise ValueError("lora_alpha is missing, and the factors' scale depends on it")
        self._alpha = _check_alpha("lora_alpha", fields["lora_alpha"])
        self._rank = None if fields.get("r") is None else check_int("r", fields["r"], 1)
        self._is_rank_stabilized = fields.get("use_rslora") or False
        check_flag("use_rslora", self._is_rank_stabilized)
        self._alphas = _Patterns("alpha_pattern", fields)
        self._ranks = _Patterns("rank_pattern", fields)

    def scale(self, module: str, rank: int) -> float:
        """What multiplies the delta of a module whose factors have this rank."""
        if (declared := self._ranks.get(module, self._rank)) not in (None, rank):
            raise ValueError(
                f"{module} has rank {rank}, but r and rank_pattern say {brief(declared)}: "
                "use the config that was saved with these factors"
            )
        alpha = _check_alpha("alpha_pattern", self._alphas.get(module, self._alpha))
        return alpha / (math.sqrt(rank) if self._is_rank_stabilized else rank)


class _Patterns:
    """Regular expressions for the end of a module's name. As in PEFT, the first match counts."""

    def __init__(self, field: str, fields: Mapping[str, Any]) -> None:
        self._field, table = field, fields.get(field) or {}
        if not isinstance(table, Mapping):
            raise ValueError(f"{field}={brief(table)} is invalid: use a dict")
        try:
            self._values = {regex.compile(rf"(?:.*\.)?(?:{key})"): table[key] for key in table}
        except regex.error as error:
            raise ValueError(f"{field} has a key that is no regular expression: {error}") from None

    def get(self, module: str, default: Any) -> Any:
        try:
            for pattern, value in self._values.items():
                if pattern.fullmatch(module, timeout=_MATCH_SECONDS):
                    return value
        except TimeoutError:
            raise ValueError(f"{self._field} has a key that takes too long to match") from None
        return default


def _check_alpha(name: str, alpha: object) -> float:
    return check_float(name, alpha, -1e9, 1e9)


def _refuse_variants(fields: Mapping[str, Any]) -> None:
    if (kind := fields.get("peft_type") or "LORA") != "LORA":
        raise ValueError(f"peft_type={brief(kind)} is not supported, only LORA: {MERGE}")
    for name, value in fields.items():
        looks_like_variant = str(name).startswith("use_") or str(name).endswith("_config")
        if value and (name in _VARIANTS or (looks_like_variant and name not in _HARMLESS)):
            what = _VARIANTS.get(name, "a variant of LoRA")
            raise ValueError(f"{name}={brief(value)} ({what}) is not supported: {MERGE}")
    if str(start := fields.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        raise ValueError(
            f"init_lora_weights={brief(start)} is not supported, since it changes the base "
            f"weights: save the adapter with path_initial_model_for_weight_conversion, or {MERGE}"
        )
