"""Weights in FP8 (e4m3), with a scale for each output, or for each output and block of inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jaxtyping import Array

from jaxmind.layers.formats.base import DeviceWeight, MatrixSpec, OnlineFormat
from jaxmind.layers.formats.dense import DenseWeight
from jaxmind.layers.formats.fp8 import rounding
from jaxmind.layers.formats.fp8.config import OWN_METHOD, QUANT_METHODS, Fp8Config, read_config
from jaxmind.layers.formats.fp8.device import Fp8Weight
from jaxmind.layers.formats.fp8.host import Fp8Matrix
from jaxmind.layers.formats.fp8.stored import SCALE_SUFFIXES, Fp8Tensors
from jaxmind.layers.rules import Rule, Shape
from pallas_kernels.fp8_matmul import BLOCK


@dataclass(frozen=True)
class Fp8Format(OnlineFormat):
    name = Fp8Weight.format_name
    quant_methods = QUANT_METHODS
    tensor_suffixes = ".weight_scale_inv", ".weight_scale"
    # Activations get their scales as they are computed, and a quantized KV cache has its own.
    unused_suffixes = (
        *(".input_scale", ".activation_scale", "_proj_activation_scale", ".output_scale"),
        *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale"),
    )

    config: Fp8Config

    def __str__(self) -> str:
        return self.name

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self | None:
        declared = read_config(config)
        return cls(declared) if declared else None

    @classmethod
    def own_config(cls, group_size: int | None) -> dict[str, Any]:
        if group_size is not None:
            raise ValueError("fp8 has one scale for each output: leave the group size out")
        return {"quant_method": OWN_METHOD}

    @property
    def quantizes_at_load(self) -> bool:
        return self.config.method == OWN_METHOD

    def declare(self, matrix: MatrixSpec, rule: Rule) -> DeviceWeight:
        if any(map(self.config.leaves_dense, rule.first_layers)):
            return DenseWeight(matrix)
        has_blocks = self.config.strategies[0] == "block" and rule.shape[1] > BLOCK
        return Fp8Weight(matrix, BLOCK if has_blocks else None)

    def find(self, name: str, shape: Shape, found: Mapping[str, Shape]) -> Fp8Tensors | None:
        for scales in (name + suffix for suffix in SCALE_SUFFIXES):
            if scales in found:
                return Fp8Tensors(self.config.strategies, name, shape, scales, found[scales])
        return None

    def quantize(self, path: str, weight: np.ndarray) -> Fp8Matrix:
        if not np.isfinite(weight).all():
            raise ValueError(f"{path} has values that are not finite, and cannot be quantized")
        return rounding.quantize(weight)

    def write_rows(self, weight: DeviceWeight, indexes: np.ndarray, rows: Array) -> None:
        assert isinstance(weight, Fp8Weight)
        rounding.write_rows(weight, indexes, rows)

    def from_tree(self, tree: Any) -> Fp8Matrix:
        return Fp8Matrix.in_blocks(**tree)

    def input_multiple(self, inputs: int, *, for_experts: bool = False) -> int:
        """Unless scales come in blocks, only the linear layers' kernel needs whole ones."""
        return 1 if for_experts and "block" not in self.config.strategies else BLOCK

    def bytes_per_weight(self, itemsize: int) -> float:
        """One scale in a row of thousands is not counted."""
        return 1 + 4 / BLOCK if self.config.strategies[0] == "block" else 1.0
