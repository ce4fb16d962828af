"""Experts in MXFP4: floats of four bits, with a power of two as the scale of every 32 inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jaxtyping import Array

from jaxmind.layers.formats.base import DeviceWeight, MatrixSpec, OnlineFormat
from jaxmind.layers.formats.config_keys import matches_any, read_layer_patterns
from jaxmind.layers.formats.dense import DenseWeight
from jaxmind.layers.formats.mxfp4 import rounding
from jaxmind.layers.formats.mxfp4.device import Mxfp4Weight
from jaxmind.layers.formats.mxfp4.host import Mxfp4Matrix, Mxfp4Tensors
from jaxmind.layers.rules import Rule, Shape
from pallas_kernels.int4_matmul.mxfp4 import GROUP

_OWN_METHOD = "jaxmind-mxfp4"  # For weights that we quantize, at load or in `jaxmind convert`.


@dataclass(frozen=True)
class Mxfp4Format(OnlineFormat):
    name = Mxfp4Weight.format_name
    experts_only = True
    quant_methods = "mxfp4", _OWN_METHOD
    tensor_suffixes = ("_proj_blocks",)

    method: str
    dense: tuple[str, ...]  # Patterns of layers. Only random weights follow them.

    def __str__(self) -> str:
        return self.name

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self | None:
        method = str(config["quant_method"]).lower()
        if method not in cls.quant_methods:
            return None
        return cls(method, read_layer_patterns(config, "modules_to_not_convert"))

    @classmethod
    def own_config(cls, group_size: int | None) -> dict[str, Any]:
        if group_size is not None:
            raise ValueError(f"mxfp4 always has groups of {GROUP}: leave the group size out")
        return {"quant_method": _OWN_METHOD}

    @property
    def quantizes_at_load(self) -> bool:
        return self.method == _OWN_METHOD

    def declare(self, matrix: MatrixSpec, rule: Rule) -> DeviceWeight:
        if not matrix.experts or any(matches_any(self.dense, x) for x in rule.first_layers):
            return DenseWeight(matrix)
        _check_groups(rule.first_layers[0], rule.shape[1])
        return Mxfp4Weight(matrix)

    def find(self, name: str, shape: Shape, found: Mapping[str, Shape]) -> Mxfp4Tensors | None:
        if len(shape) != 3 or f"{name}_blocks" not in found:
            return None
        _check_groups(name, shape[2])
        return Mxfp4Tensors(name, shape)

    def quantize(self, path: str, weight: np.ndarray) -> Mxfp4Matrix:
        _check_groups(path, weight.shape[1])
        if not np.isfinite(weight).all():
            raise ValueError(f"{path} has values that are not finite, and cannot be quantized")
        return rounding.quantize(weight)

    def write_rows(self, weight: DeviceWeight, indexes: np.ndarray, rows: Array) -> None:
        assert isinstance(weight, Mxfp4Weight)
        rounding.write_rows(weight, indexes, rows)

    def from_tree(self, tree: Any) -> Mxfp4Matrix:
        return Mxfp4Matrix(**tree)

    def input_multiple(self, inputs: int, *, for_experts: bool = False) -> int:
        return GROUP if for_experts else 1

    def bytes_per_weight(self, itemsize: int) -> float:
        return 0.5 + 1 / GROUP


def _check_groups(name: str, inputs: int) -> None:
    if inputs % GROUP:
        raise ValueError(f"{name} has {inputs} inputs, and mxfp4 needs a multiple of {GROUP}")
