"""The MTP head beside a model: its layer, and the names of its tensors."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from jaxmind.layers.mtp import MTP
from jaxmind.models.hf_config import HFConfig, as_dict
from jaxmind.models.multimodal import is_in_tower
from jaxmind.models.spec import ModelSpec
from jaxmind.validation import check_choice

WITHOUT_MTP = "use a checkpoint that has one, or speculate with the method 'suffix'"


def with_mtp_head(spec: ModelSpec, config: Mapping[str, Any]) -> ModelSpec:
    """The head has one layer, which is like the model's last attention layer."""
    hf = HFConfig(as_dict(config))
    if MTP not in spec.towers:
        raise ValueError(
            f"an MTP head is supported only for Qwen3.5, and model_type is {hf['model_type']!r}: "
            "speculate with the method 'suffix'"
        )
    if not (layers := hf.count("mtp_num_hidden_layers", 1)):
        raise ValueError(f"config.json's mtp_num_hidden_layers=0 means no MTP head: {WITHOUT_MTP}")
    check_choice("config.json's mtp_num_hidden_layers", layers, (1,))
    has_embeddings = hf.flag("mtp_use_dedicated_embeddings")
    check_choice("config.json's mtp_use_dedicated_embeddings", has_embeddings, (False,))
    return replace(spec, mtp=[layer for layer in spec.layers if layer.rope][-1])


def is_mtp_tensor(name: str) -> bool:
    """Qwen's own names start with `mtp`. Other tools save the head inside the text model."""
    return is_in_tower(name, [MTP])


def usual_mtp_name(name: str) -> str:
    return name[name.index(MTP) :]


def mtp_prefix(names: Iterable[str]) -> str | None:
    """What precedes the usual names of the head's tensors. None if there are no such tensors."""
    return min((name[: name.index(MTP)] for name in filter(is_mtp_tensor, names)), default=None)
