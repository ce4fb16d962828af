"""Finds a model, and reads its config.json as the settings and its side files change it."""

import os
from collections.abc import Mapping
from typing import Any

from jaxmind.checkpoint.adapter_files import base_and_adapter
from jaxmind.checkpoint.converted import check_version, is_converted
from jaxmind.checkpoint.siblings import refuse_lone_adapter
from jaxmind.checkpoint.source import Source
from jaxmind.config import EngineConfig
from jaxmind.layers.formats import own_config, read_format
from jaxmind.models.hf_config import as_dict, overridden


def find_model(
    model: str | os.PathLike[str], config: EngineConfig
) -> tuple[Source, dict[str, Any]]:
    source = Source.find(model, config.revision, config.download_dir)
    return source, _read_config(source, config)


def find_model_or_base(
    model: str | os.PathLike[str], config: EngineConfig
) -> tuple[Source, dict[str, Any], EngineConfig]:
    """`model` may also be an adapter. That gives its base, and settings that apply it."""
    named = Source.find(model, config.revision, config.download_dir)
    # A converted model may hold a copy of the adapter_config.json that lay beside its original.
    source, config = (named, config) if is_converted(named) else base_and_adapter(named, config)
    return source, _read_config(source, config), config


def _read_config(source: Source, config: EngineConfig) -> dict[str, Any]:
    if converted := is_converted(source):
        check_version(source)
    if not (source.folder / "config.json").is_file():
        refuse_lone_adapter(source)
    stored = as_dict(source.read_json("config.json"))
    hf_config = _with_overrides(stored, config)
    if hf_config.get("transformers_weights") != stored.get("transformers_weights"):
        raise ValueError("hf_overrides cannot change transformers_weights: set it in config.json")
    if quantization := _quantization_config(source, hf_config, config.model_format):
        hf_config["quantization_config"] = quantization
    if converted and (quantization or None) != (stored.get("quantization_config") or None):
        raise ValueError(
            f"{source.name} is converted, so model_format and hf_overrides cannot change how "
            "its weights are read: give them when converting the original"
        )
    return _with_quantization(hf_config, config.quantization)


def configured(hf_config: Mapping[str, Any], config: EngineConfig) -> dict[str, Any]:
    return _with_quantization(_with_overrides(hf_config, config), config.quantization)


def _with_quantization(hf_config: dict[str, Any], wanted: str | None) -> dict[str, Any]:
    """A checkpoint that is in the wanted format already keeps its own scales."""
    if wanted is None:
        return hf_config
    if not (declared := hf_config.get("quantization_config")):
        return hf_config | {"quantization_config": own_config(wanted, None)}
    if (found := read_format(declared)).name != wanted:
        raise ValueError(
            f"quantization={wanted!r} needs dense weights, and the checkpoint is {found.name} "
            f"({found}): leave it out, or load the original model"
        )
    return hf_config


def _with_overrides(hf_config: Mapping[str, Any], config: EngineConfig) -> dict[str, Any]:
    changed = overridden(hf_config, config.hf_overrides or {})
    if factor := config.rope_scaling_factor:
        return overridden(changed, {"rope_scaling": {"type": "dynamic", "factor": factor}})
    return changed


def _quantization_config(source: Source, hf_config: dict[str, Any], named: str | None) -> object:
    """config.json's settings, completed from a quantizer's own file and from `model_format`."""
    declared = hf_config.get("quantization_config") or hf_config.get("compression_config") or {}
    if not isinstance(declared, Mapping):
        return declared
    if declared.get("quant_method", "gptq") == "gptq" and (
        beside := source.read_json("quantize_config.json", optional=True)
    ):
        declared = {"quant_method": "gptq", **beside, **declared}
    if not declared and not is_converted(source):
        declared = _modelopt_config(source)
    if named not in (None, "hf"):
        declared = {"quant_method": named, **declared}
    method = declared.get("quant_method") if declared else "hf"
    if named not in (None, method):
        raise ValueError(f"model_format={named!r}, but the checkpoint is {method!r}: leave it out")
    return declared


def _modelopt_config(source: Source) -> dict[str, Any]:
    """Older releases of ModelOpt leave config.json alone."""
    settings = source.read_json("hf_quant_config.json", optional=True).get("quantization")
    has_weights = isinstance(settings, Mapping) and settings.get("quant_algo")
    return {"quant_method": "modelopt", **(settings or {})} if has_weights else {}
