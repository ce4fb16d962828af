"""An adapter in `token_logprobs`. As in the engine it stays unmerged, so that no copy of a weight
is made, and a small delta is not lost in the rounding of a 16-bit one."""

import os
from typing import Any

import jax.numpy as jnp

from jaxmind.checkpoint.adapter_config import AdapterConfig
from jaxmind.checkpoint.adapter_factors import Factors, pair_factors
from jaxmind.checkpoint.adapter_files import AdapterFiles, is_folder, naming_adapter
from jaxmind.checkpoint.adapter_layout import in_bands, linear_groups
from jaxmind.checkpoint.params import named_leaves
from jaxmind.layers.lora import LoRA
from jaxmind.models.decoder import Decoder
from jaxmind.models.spec import ModelSpec


def checked_adapter(adapter: Any, lora_config: Any, spec: ModelSpec) -> dict[str, Factors]:
    if adapter is None:
        if lora_config is not None:
            raise ValueError("lora_config needs an adapter: give that too, or leave it out")
        return {}
    if is_folder(adapter, lora_config):
        with naming_adapter(os.fspath(adapter)):
            return AdapterFiles.find(adapter, None).factors(spec)
    return pair_factors(named_leaves(adapter), AdapterConfig(lora_config), spec)


def attach_adapter(model: Decoder, factors: dict[str, Factors]) -> None:
    for group in linear_groups(model):
        for path, names in group.modules.items():
            if any(name in factors for name in names):
                fused = group.fuse(factors, jnp, [path])
                a, b = in_bands(fused, 0, group.part_of_output, group.bands)
                model.module(path).lora = LoRA(a.reshape(-1, a.shape[2]), b, bands=group.bands)
