"""Weights of four bits, with a scale and a zero for each group of inputs."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from jaxmind.layers.formats.base import DeviceWeight, HostWeight, MatrixSpec, QuantizedFormat
from jaxmind.layers.formats.config_keys import OWN_METHOD
from jaxmind.layers.formats.dense import DenseArray, DenseWeight
from jaxmind.layers.formats.int4.config import (
    GROUP_SIZES,
    LARGEST_STORED_GROUP,
    QUANT_METHODS,
    Int4Config,
    read_config,
    stored_group_size,
)
from jaxmind.layers.formats.int4.device import Int4Weight
from jaxmind.layers.formats.int4.host import Int4Matrix
from jaxmind.layers.formats.int4.packed import PackedLayer, is_packed
from jaxmind.layers.formats.int4.rounding import quantize
from jaxmind.layers.rules import Rule, Shape
from jaxmind.validation import check_choice
from pallas_kernels.int4_matmul.weights import PANEL

logger = logging.getLogger(__name__)

_DEFAULT_GROUP = 128
_SMALLEST_GROUP = 16  # Below this, scales cost most of what the codes save.


@dataclass(frozen=True)
class Int4Format(QuantizedFormat):
    name = Int4Weight.format_name
    quant_methods = QUANT_METHODS
    tensor_suffixes = ".qweight", ".weight_packed"

    config: Int4Config

    def __str__(self) -> str:
        return self.config.method

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self | None:
        method = str(config["quant_method"]).lower()
        return cls(read_config(method, config)) if method in QUANT_METHODS else None

    @classmethod
    def own_config(cls, group_size: int | None) -> dict[str, Any]:
        check_choice("group_size", group_size, (*GROUP_SIZES, None))
        return {"quant_method": OWN_METHOD, "bits": 4, "group_size": group_size or _DEFAULT_GROUP}

    def declare(self, matrix: MatrixSpec, rule: Rule) -> DeviceWeight:
        is_spared = any(map(self.config.leaves_dense, rule.first_layers))
        group_size = stored_group_size(rule.shape[1], self.config.group_sizes[0])
        if is_spared or group_size == 1:
            return DenseWeight(matrix)
        return Int4Weight(matrix, group_size, reordered=self.config.reordered)

    def find(self, name: str, shape: Shape, found: Mapping[str, Shape]) -> PackedLayer | None:
        layer = name.removesuffix(".weight")
        if len(shape) == 2 and is_packed(self.config, layer, found):
            return PackedLayer(self.config, layer, shape, found)
        return None

    def quantize(self, path: str, weight: np.ndarray) -> HostWeight:
        inputs, group_size = weight.shape[1], self.config.group_sizes[0]
        if inputs % _SMALLEST_GROUP:
            logger.warning("Leaving %s dense: its %d inputs make no groups", path, inputs)
            return DenseArray(weight)
        if not np.isfinite(weight).all():
            raise ValueError(f"{path} has values that are not finite, and cannot be quantized")
        # Only the first layer warns, or every layer would repeat it.
        if group_size > 0 and inputs % group_size and path.startswith("blocks.0."):
            logger.warning("%s has %d inputs, so it and its like get smaller groups", path, inputs)
        return quantize(weight, group_size)

    def from_tree(self, tree: Any) -> Int4Matrix:
        return Int4Matrix(**tree)

    def input_multiple(self, inputs: int, *, for_experts: bool = False) -> int:
        """Whole groups. An MLP whose groups the kernels take is padded to their panels too, and so
        is an expert, unless that would multiply its size."""
        group_size = stored_group_size(inputs)
        is_narrow_expert = for_experts and inputs < 2 * PANEL
        return PANEL if group_size in GROUP_SIZES and not is_narrow_expert else group_size

    def bytes_per_weight(self, itemsize: int) -> float:
        group_size = self.config.group_sizes[0]
        return 0.5 + 2 * itemsize / (group_size if group_size > 0 else LARGEST_STORED_GROUP)
