"""Reads a quantization_config. Any layout but the ones below is refused here, by name."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxmind.validation import brief, check_choice, check_strings

GROUP_SIZES = (128, 64, 32, -1)  # -1 is one group for each output.
OWN_METHOD = "jaxmind"  # What `jaxmind convert --quantize` writes.
_LARGEST_STORED_GROUP = 128


@dataclass(frozen=True)
class Quantization:
    """What the config declares. Which layers are quantized, the tensors decide."""

    method: str
    group_sizes: tuple[int, ...] = GROUP_SIZES
    symmetric: bool | None = None
    reordered: bool = False  # Whether each input names its own group.
    zeros_less_one: bool = False
    dense: tuple[str, ...] = ("lm_head",)  # Patterns for layers to leave; random weights obey them.


def stored_group_size(inputs: int, group_size: int = -1) -> int:
    """The run of inputs that shares a stored scale: it divides both a group and a row."""
    return math.gcd(inputs, max(group_size, 0), _LARGEST_STORED_GROUP)


def read_quantization(config: object) -> Quantization | None:
    if not config:
        return None
    if not isinstance(config, Mapping):
        raise ValueError(f"quantization_config={brief(config)} is invalid: use a JSON object")
    method = _choice(config, "quant_method", None, tuple(_READERS))
    quantization = _READERS[method](config)
    for pattern in quantization.dense:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(
                f"quantization_config's pattern {pattern!r} is invalid: {error}"
            ) from None
    return quantization


def _awq(config: Mapping[str, Any]) -> Quantization:
    _choice(config, "bits", config.get("w_bit", 4), (4,))
    _choice(config, "zero_point", True, (True,))
    for key in ("version", "format", "checkpoint_format"):
        _choice(config, key, "gemm", ("gemm",))
    if config.get("backend") == "llm-awq":
        raise ValueError("quantization_config's backend 'llm-awq' is not supported: use AWQ GEMM")
    spared = check_strings("modules_to_not_convert", config.get("modules_to_not_convert"))
    return Quantization("awq", _group_sizes(config), dense=("lm_head", *map(re.escape, spared)))


def _gptq(config: Mapping[str, Any]) -> Quantization:
    _choice(config, "bits", 4, (4,))
    _choice(config, "pack_dtype", "int32", ("int32",))
    _choice(config, "is_marlin_format", False, (False,))
    layout = _choice(
        config, "checkpoint_format", config.get("format") or "gptq", ("gptq", "gptq_v2")
    )
    overrides = check_strings("dynamic", config.get("dynamic"))
    if changed := [pattern for pattern in overrides if not pattern.startswith("-:")]:
        raise ValueError(
            f"quantization_config's dynamic settings for {changed[0]!r} are not supported"
        )
    head = () if config.get("lm_head") else ("lm_head",)
    return Quantization(
        "gptq",
        _group_sizes(config),
        symmetric=_choice(config, "sym", None, (True, False, None)),
        reordered=_choice(config, "desc_act", False, (True, False)),
        zeros_less_one=layout == "gptq",
        dense=(*head, *(pattern.removeprefix("-:") for pattern in overrides)),
    )


def _compressed_tensors(config: Mapping[str, Any]) -> Quantization:
    for key in ("kv_cache_scheme", "transform_config"):
        _choice(config, key, None, (None, {}))
    if isinstance(sparsity := config.get("sparsity_config"), Mapping):
        _choice(sparsity, "format", "dense", ("dense",))
    groups = config.get("config_groups") or {}
    if not isinstance(groups, Mapping) or not all(
        isinstance(group, Mapping) and isinstance(group.get("weights"), Mapping)
        for group in groups.values()
    ):
        raise ValueError("quantization_config's config_groups must each describe their weights")
    sizes: list[int] = []
    schemes = [group["weights"] for group in groups.values()]
    for group in list(groups.values()) or [config]:
        _choice(group, "format", config.get("format") or "pack-quantized", ("pack-quantized",))
        for key in ("input_activations", "output_activations"):
            _choice(group, key, None, (None,))
    for scheme in schemes:
        _choice(scheme, "num_bits", 4, (4,))
        _choice(scheme, "type", "int", ("int",))
        by_channel = _choice(scheme, "strategy", "group", ("group", "channel")) == "channel"
        sizes += [-1] if by_channel else _group_sizes(scheme)
    symmetries = {bool(scheme.get("symmetric", True)) for scheme in schemes}
    ignored = check_strings("ignore", config.get("ignore", ["lm_head"]))
    return Quantization(
        "compressed-tensors",
        tuple(sizes) or GROUP_SIZES,
        symmetric=symmetries.pop() if len(symmetries) == 1 else None,
        reordered=bool(schemes) and all(s.get("actorder") in ("group", True) for s in schemes),
        dense=tuple(x[3:] if x.startswith("re:") else f"^{re.escape(x)}$" for x in ignored),
    )


def _own(config: Mapping[str, Any]) -> Quantization:
    return Quantization(OWN_METHOD, _group_sizes(config))


def _group_sizes(config: Mapping[str, Any]) -> tuple[int, ...]:
    size = _choice(config, "group_size", config.get("q_group_size"), (*GROUP_SIZES, None))
    return GROUP_SIZES if size is None else (int(size),)


def _choice(config: Mapping[str, Any], key: str, default: Any, supported: tuple[Any, ...]) -> Any:
    value = default if config.get(key) is None else config[key]
    value = value.lower() if isinstance(value, str) else value
    try:
        check_choice(f"quantization_config's {key}", value, supported)
    except ValueError as error:
        raise ValueError(
            str(error).replace(" is invalid: use ", " is not supported: use ")
        ) from None
    return value


_READERS = {"awq": _awq, "gptq": _gptq, "compressed-tensors": _compressed_tensors, OWN_METHOD: _own}
