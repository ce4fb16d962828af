"""Weight formats. Layers, loaders and jobs know them only through the interfaces in `base`."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxmind.layers.formats.base import QuantizedFormat, WeightFormat
from jaxmind.layers.formats.config_keys import read_choice
from jaxmind.layers.formats.dense import DENSE
from jaxmind.layers.formats.fp8 import Fp8Format
from jaxmind.layers.formats.int4 import Int4Format
from jaxmind.layers.formats.mxfp4 import Mxfp4Format
from jaxmind.validation import brief, check_choice

# The first that accepts a quantization_config gets it.
QUANTIZED_FORMATS: tuple[type[QuantizedFormat], ...] = (Fp8Format, Int4Format, Mxfp4Format)


def read_format(config: object) -> WeightFormat:
    """The format that a quantization_config declares. Any that we lack is refused by name."""
    if not config:
        return DENSE
    if not isinstance(config, Mapping):
        raise ValueError(f"quantization_config={brief(config)} is invalid: use a JSON object")
    methods = [method for kind in QUANTIZED_FORMATS for method in kind.quant_methods]
    read_choice(config, "quant_method", None, tuple(dict.fromkeys(methods)))
    for kind in QUANTIZED_FORMATS:
        if weight_format := kind.from_config(config):
            return weight_format
    raise ValueError(f"quantization_config={brief(config)} is not supported")


def own_config(name: str, group_size: int | None) -> dict[str, Any]:
    """The quantization_config of weights that we quantize to the format of this name."""
    by_name = {kind.name: kind for kind in QUANTIZED_FORMATS}
    check_choice("quantize", name, tuple(by_name))
    return by_name[name].own_config(group_size)


def looks_quantized(tensor_names: Iterable[str]) -> bool:
    suffixes = tuple(suffix for kind in QUANTIZED_FORMATS for suffix in kind.tensor_suffixes)
    return any(name.endswith(suffixes) for name in tensor_names)
