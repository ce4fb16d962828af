"""An FP8 matrix on the host: what every checkpoint's layout is decoded into."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float32, UInt8

from jaxmind.layers.formats.base import HostWeight, MatrixSpec
from jaxmind.layers.formats.fp8.device import Fp8Weight
from jaxmind.layers.rules import Shape
from jaxmind.layers.shard_layout import ShardLayout, is_identity, take
from jaxmind.layers.sharding import Fill, fill_param
from pallas_kernels.fp8_matmul import BLOCK, FP8


@dataclass(frozen=True)
class Fp8Matrix(HostWeight):
    """weight = value x scale. Every output has scales of its own, so rows can move freely.

    Stacked experts have an axis of their own until a rule has been applied.
    """

    bits: UInt8[np.ndarray, "*outputs inputs"]  # The values. NumPy moves bytes faster than FP8.
    scales: Float32[np.ndarray, "*outputs groups"]
    group_size: int | None  # None for a whole row. The last group may be short.

    @classmethod
    def in_blocks(cls, bits: np.ndarray, scales: np.ndarray) -> "Fp8Matrix":
        """As checkpoints have them: a row with several scales has one for each block."""
        return cls(bits, scales, BLOCK if scales.shape[-1] > 1 else None)

    @property
    def shape(self) -> Shape:
        return self.bits.shape

    def dequantize(self) -> Float32[np.ndarray, "*outputs inputs"]:
        return self.bits.view(FP8).astype(np.float32) * self._scales_every(1)

    @classmethod
    def fuse(cls, parts: Sequence["Fp8Matrix"], combine: Callable[..., Any]) -> "Fp8Matrix":
        sizes = [part.group_size for part in parts if part.group_size]
        group_size = math.gcd(*sizes) if sizes else None
        scales = combine(*(part._scales_every(group_size) for part in parts))
        return Fp8Matrix(combine(*(part.bits for part in parts)), scales, group_size)

    def rearrange(self, layout: ShardLayout) -> "Fp8Matrix":
        scales, group_size, columns = self.scales, self.group_size, layout.columns
        if group_size and columns is not None and not is_identity(columns, self.shape[1]):
            smaller = math.gcd(group_size, layout.column_run)
            scales, group_size = take(scales, columns[::smaller] // group_size, axis=1), smaller
        return Fp8Matrix(layout.apply(self.bits), take(scales, layout.rows, axis=0), group_size)

    def to_device(self, matrix: MatrixSpec, fill: Fill = fill_param) -> Fp8Weight:
        weight = Fp8Weight(matrix, self.group_size)
        fill(weight.values, self.bits.view(FP8))
        fill(weight.scales, self._scales_every(weight.group_size).T)
        return weight

    def to_tree(self) -> dict[str, np.ndarray]:
        return {"bits": self.bits, "scales": self.scales}

    def _scales_every(self, group_size: int | None) -> np.ndarray:
        """The scales for groups of a size that divides the present one."""
        if group_size == self.group_size:
            return self.scales
        inputs = self.shape[-1]
        starts = np.arange(0, inputs, group_size)
        return self.scales.take(starts // (self.group_size or inputs), axis=-1)
