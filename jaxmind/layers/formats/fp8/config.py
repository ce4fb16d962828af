"""Reads an FP8 quantization_config. Any layout but the ones below is refused here, by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from jaxmind.layers.formats.config_keys import matches_any, read_choice, read_layer_patterns
from pallas_kernels.fp8_matmul import BLOCK

OWN_METHOD = "jaxmind-fp8"  # For weights that we quantize, at load or in `jaxmind convert`.

Strategy = Literal["tensor", "channel", "block"]  # Which weights share a scale.


@dataclass(frozen=True)
class Fp8Config:
    """What the config declares. A checkpoint's tensors decide which layers are quantized, and by
    which of the strategies. Random weights follow the first strategy, and `dense`."""

    method: str
    strategies: tuple[Strategy, ...]
    dense: tuple[str, ...] = ()  # Patterns that match the start of a layer's name.

    def leaves_dense(self, layer: str) -> bool:
        return layer == "lm_head" or matches_any(self.dense, layer)


def read_config(config: Mapping[str, Any]) -> Fp8Config | None:
    """None if the config describes another format."""
    reader = _READERS.get(str(config["quant_method"]).lower())
    return reader(config) if reader else None


def _fp8(config: Mapping[str, Any]) -> Fp8Config:
    read_choice(config, "fmt", "e4m3", ("e4m3",))
    read_choice(config, "expert_dtype", "fp8", ("fp8",))
    read_choice(config, "scale_fmt", "float", ("float", "ue8m0"))
    read_choice(config, "activation_scheme", "dynamic", ("dynamic", "static"))
    blocks = read_choice(config, "weight_block_size", None, ([BLOCK, BLOCK], (BLOCK, BLOCK), None))
    # Without a block size, transformers assumes blocks, and vLLM a scale for each tensor.
    strategies: tuple[Strategy, ...] = ("block",) if blocks else ("tensor", "channel", "block")
    return Fp8Config(
        "fp8", strategies, read_layer_patterns(config, "modules_to_not_convert", "ignored_layers")
    )


def _compressed_tensors(config: Mapping[str, Any]) -> Fp8Config | None:
    named = config.get("config_groups")
    groups = list(named.values()) if isinstance(named, Mapping) else []
    if not any(isinstance(group, Mapping) and _is_fp8(group.get("weights")) for group in groups):
        return None
    read_choice(config, "transform_config", None, (None, {}))
    if isinstance(sparsity := config.get("sparsity_config"), Mapping):
        read_choice(sparsity, "format", "dense", ("dense",))
    strategies = [_strategy(group, config.get("format")) for group in groups]
    return Fp8Config(
        "compressed-tensors", (*dict.fromkeys(strategies),), read_layer_patterns(config, "ignore")
    )


def _is_fp8(scheme: object) -> bool:
    return isinstance(scheme, Mapping) and (
        scheme.get("type") == "float" and scheme.get("num_bits", 8) == 8
    )


def _strategy(group: object, shared_format: object) -> Strategy:
    """Of one of compressed-tensors' config_groups, which is checked on the way."""
    if not isinstance(group, Mapping):
        raise ValueError("quantization_config's config_groups must each describe their weights")
    for key in ("weights", "input_activations"):
        if not isinstance(scheme := group.get(key), Mapping):
            raise ValueError(
                f"quantization_config's config_groups without {key} are not supported beside "
                "FP8 weights: use a scheme with both in FP8, such as FP8_DYNAMIC"
            )
        read_choice(scheme, "num_bits", 8, (8,))
        read_choice(scheme, "type", "int", ("float",))
        read_choice(scheme, "symmetric", True, (True,))
    # Early releases called the format naive-quantized.
    formats = "float-quantized", "naive-quantized"
    read_choice(group, "format", shared_format or formats[0], formats)
    read_choice(group, "output_activations", None, (None,))
    strategy = read_choice(group["weights"], "strategy", "tensor", ("tensor", "channel", "block"))
    if strategy == "block":
        sizes = [BLOCK, BLOCK], (BLOCK, BLOCK), f"{BLOCK}x{BLOCK}"
        read_choice(group["weights"], "block_structure", None, sizes)
    return strategy


def _modelopt(config: Mapping[str, Any]) -> Fp8Config:
    read_choice(config, "quant_algo", None, ("fp8",))
    return Fp8Config(
        "modelopt", ("tensor",), read_layer_patterns(config, "ignore", "exclude_modules")
    )


def _own(config: Mapping[str, Any]) -> Fp8Config:
    return Fp8Config(OWN_METHOD, ("channel",))


_READERS = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    OWN_METHOD: _own,
}
QUANT_METHODS = tuple(_READERS)
