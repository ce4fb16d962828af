"""Reads an int4 quantization_config. Any layout but the ones below is refused here, by name."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jaxmind.layers.formats.config_keys import OWN_METHOD, read_choice
from jaxmind.validation import check_strings

GROUP_SIZES = (128, 64, 32, -1)  # -1 is one group for each output.
LARGEST_STORED_GROUP = 128


@dataclass(frozen=True)
class Int4Config:
    """What the config declares. A checkpoint's tensors decide which layers are quantized."""

    method: str
    group_sizes: tuple[int, ...] = GROUP_SIZES
    symmetric: bool | None = None
    reordered: bool = False  # Whether each input names its own group.
    zeros_less_one: bool = False  # Whether each zero is stored minus one.
    names_layout: bool = True  # If not, `zeros_less_one` is a guess.
    dense: tuple[str, ...] = ("lm_head",)  # Patterns of the layers that random weights keep dense.

    def leaves_dense(self, layer: str) -> bool:
        return any(pattern.search(layer) for pattern in self._patterns)

    @cached_property
    def _patterns(self) -> list[re.Pattern[str]]:
        return [re.compile(pattern) for pattern in self.dense]


def stored_group_size(inputs: int, group_size: int = -1) -> int:
    """The size of the groups that we keep. It divides both the declared group size and a row."""
    return math.gcd(inputs, max(group_size, 0), LARGEST_STORED_GROUP)


def read_config(method: str, config: Mapping[str, Any]) -> Int4Config:
    declared = _READERS[method](config)
    for pattern in declared.dense:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(
                f"quantization_config's pattern {pattern!r} is invalid: {error}"
            ) from None
    return declared


def _awq(config: Mapping[str, Any]) -> Int4Config:
    read_choice(config, "bits", config.get("w_bit", 4), (4,))
    read_choice(config, "zero_point", True, (True,))
    for key in ("version", "format", "checkpoint_format"):
        read_choice(config, key, "gemm", ("gemm",))
    if config.get("backend") == "llm-awq":
        raise ValueError("quantization_config's backend 'llm-awq' is not supported: use AWQ GEMM")
    spared = check_strings("modules_to_not_convert", config.get("modules_to_not_convert"))
    return Int4Config("awq", _group_sizes(config), dense=("lm_head", *map(re.escape, spared)))


def _gptq(config: Mapping[str, Any]) -> Int4Config:
    read_choice(config, "bits", 4, (4,))
    read_choice(config, "pack_dtype", "int32", ("int32",))
    read_choice(config, "is_marlin_format", False, (False,))
    layout = read_choice(
        config, "checkpoint_format", config.get("format") or "gptq", ("gptq", "gptq_v2")
    )
    dynamic = config.get("dynamic")
    patterns = check_strings("dynamic", dynamic)
    excluded = [pattern for pattern in patterns if pattern.startswith("-:")]
    # Qwen's checkpoints name their head and embedding with no settings, which changes nothing.
    idle = [key for key in patterns if isinstance(dynamic, Mapping) and not dynamic[key]]
    if changed := [pattern for pattern in patterns if pattern not in (*excluded, *idle)]:
        raise ValueError(
            f"quantization_config's dynamic settings for {changed[0]!r} are not supported"
        )
    head = () if config.get("lm_head") else ("lm_head",)
    return Int4Config(
        "gptq",
        _group_sizes(config),
        symmetric=read_choice(config, "sym", None, (True, False, None)),
        reordered=read_choice(config, "desc_act", False, (True, False)),
        zeros_less_one=layout == "gptq",
        names_layout=bool(config.get("checkpoint_format") or config.get("format")),
        dense=(*head, *(pattern.removeprefix("-:") for pattern in excluded)),
    )


def _compressed_tensors(config: Mapping[str, Any]) -> Int4Config:
    for key in ("kv_cache_scheme", "transform_config"):
        read_choice(config, key, None, (None, {}))
    if isinstance(sparsity := config.get("sparsity_config"), Mapping):
        read_choice(sparsity, "format", "dense", ("dense",))
    groups = config.get("config_groups") or {}
    if not isinstance(groups, Mapping) or not all(
        isinstance(group, Mapping) and isinstance(group.get("weights"), Mapping)
        for group in groups.values()
    ):
        raise ValueError("quantization_config's config_groups must each describe their weights")
    sizes: list[int] = []
    schemes = [group["weights"] for group in groups.values()]
    for group in list(groups.values()) or [config]:
        read_choice(group, "format", config.get("format") or "pack-quantized", ("pack-quantized",))
        for key in ("input_activations", "output_activations"):
            read_choice(group, key, None, (None,))
    for scheme in schemes:
        read_choice(scheme, "num_bits", 4, (4,))
        read_choice(scheme, "type", "int", ("int",))
        by_channel = read_choice(scheme, "strategy", "group", ("group", "channel")) == "channel"
        sizes += [-1] if by_channel else _group_sizes(scheme)
    symmetries = {bool(scheme.get("symmetric", True)) for scheme in schemes}
    ignored = check_strings("ignore", config.get("ignore", ["lm_head"]))
    return Int4Config(
        "compressed-tensors",
        tuple(sizes) or GROUP_SIZES,
        symmetric=symmetries.pop() if len(symmetries) == 1 else None,
        reordered=bool(schemes) and all(s.get("actorder") in ("group", True) for s in schemes),
        dense=tuple(x[3:] if x.startswith("re:") else f"^{re.escape(x)}$" for x in ignored),
    )


def _own(config: Mapping[str, Any]) -> Int4Config:
    return Int4Config(OWN_METHOD, _group_sizes(config))


def _group_sizes(config: Mapping[str, Any]) -> tuple[int, ...]:
    size = read_choice(config, "group_size", config.get("q_group_size"), (*GROUP_SIZES, None))
    return GROUP_SIZES if size is None else (int(size),)


_READERS = {"awq": _awq, "gptq": _gptq, "compressed-tensors": _compressed_tensors, OWN_METHOD: _own}
QUANT_METHODS = tuple(_READERS)
