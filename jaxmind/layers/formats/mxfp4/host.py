"""MXFP4 experts in a checkpoint, and on the host, where they lie in the same way."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float32, UInt8

from jaxmind.layers.formats.base import HostWeight, MatrixSpec, StoredWeight, TensorKind
from jaxmind.layers.formats.mxfp4.device import Mxfp4Weight, as_stored
from jaxmind.layers.rules import Shape
from jaxmind.layers.shard_layout import ShardLayout
from jaxmind.layers.sharding import Fill, fill_param
from pallas_kernels.int4_matmul.mxfp4 import GROUP, LARGEST_SCALE, MAGNITUDES, SCALE_BIAS
from pallas_kernels.nibbles import unpack_nibbles

_BYTES = TensorKind("bytes (U8)", ("U8",))
_VALUES = np.array([*MAGNITUDES, *(-magnitude for magnitude in MAGNITUDES)], np.float32)
_ROWS = 512  # So many are repacked at once, which keeps them in a CPU's cache.


@dataclass(frozen=True)
class Mxfp4Matrix(HostWeight):
    """Stacked experts have an axis of their own until a rule has been applied."""

    codes: UInt8[np.ndarray, "*outputs column_pairs"]  # The first of two in the low nibble.
    scales: UInt8[np.ndarray, "*outputs groups"]

    @property
    def shape(self) -> Shape:
        return *self.codes.shape[:-1], 2 * self.codes.shape[-1]

    def dequantize(self) -> Float32[np.ndarray, "*outputs inputs"]:
        groups = _VALUES[unpack_nibbles(self.codes)].reshape(*self.scales.shape, GROUP)
        exponents = self.scales.astype(np.int32) - SCALE_BIAS
        return np.ldexp(groups, exponents[..., None]).reshape(self.shape)

    @classmethod
    def fuse(cls, parts: Sequence["Mxfp4Matrix"], combine: Callable[..., Any]) -> "Mxfp4Matrix":
        return cls(combine(*(x.codes for x in parts)), combine(*(x.scales for x in parts)))

    def rearrange(self, layout: ShardLayout) -> "Mxfp4Matrix":
        def every(run: int) -> ShardLayout:
            columns = None if layout.columns is None else layout.columns[::run] // run
            return ShardLayout(layout.rows, columns)

        assert layout.columns is None or layout.column_run % GROUP == 0
        return Mxfp4Matrix(every(2).apply(self.codes), every(GROUP).apply(self.scales))

    def to_device(self, matrix: MatrixSpec, fill: Fill = fill_param) -> Mxfp4Weight:
        def repack(first: int) -> tuple[np.ndarray, np.ndarray]:
            rows = slice(first, first + _ROWS)
            codes = unpack_nibbles(self.codes[rows])
            return as_stored(codes, self.scales[rows], matrix.local_shape[1])

        with ThreadPoolExecutor() as pool:
            codes, scales = zip(*pool.map(repack, range(0, len(self.codes), _ROWS)), strict=True)
        weight = Mxfp4Weight(matrix)
        fill(weight.codes, np.concatenate(codes))
        fill(weight.scales, np.concatenate(scales, axis=1))
        return weight

    def to_tree(self) -> dict[str, np.ndarray]:
        return {"codes": self.codes, "scales": self.scales}


class Mxfp4Tensors(StoredWeight):
    """One projection of all of a layer's experts."""

    def __init__(self, name: str, shape: Shape) -> None:
        groups = *shape[:-1], shape[-1] // GROUP
        self.shapes = {f"{name}_blocks": (*groups, GROUP // 2), f"{name}_scales": groups}
        self.kinds = dict.fromkeys(self.shapes, _BYTES)

    def decode(self, tensors: Mapping[str, np.ndarray]) -> Mxfp4Matrix:
        """Scales are small, so every process checks them all."""
        blocks_name, scales_name = self.shapes
        blocks, scales = tensors[blocks_name], tensors[scales_name]
        if scales.max() > LARGEST_SCALE:
            raise ValueError(
                f"{scales_name} has scales that are NaN, or above 2 ** "
                f"{LARGEST_SCALE - SCALE_BIAS}: the checkpoint is probably damaged"
            )
        return Mxfp4Matrix(blocks.reshape(*scales.shape[:-1], -1), scales)
