"""An int4 weight on the host: what every format is decoded into, whatever its packing."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int32, UInt8

from pallas_kernels.nibbles import unpack_nibbles


@dataclass(frozen=True)
class Int4Matrix:
    """weight = (code - zero) x scale, with a scale and a zero for each block of columns."""

    codes: UInt8[np.ndarray, "outputs columns/2"]  # From 0 to 15, as nibbles.
    scales: Float[np.ndarray, "outputs blocks"]
    zeros: UInt8[np.ndarray, "outputs blocks"]
    order: Int32[np.ndarray, " columns"] | None = None  # Each column's input, if not its own.

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), 2 * self.codes.shape[1]

    @property
    def group_size(self) -> int:
        return self.shape[1] // self.scales.shape[1]

    def with_group_size(self, block: int) -> "Int4Matrix":
        """The same weights, in blocks of a size that divides the present one."""
        scales, zeros = (
            x.repeat(self.group_size // block, axis=1) for x in (self.scales, self.zeros)
        )
        return replace(self, scales=scales, zeros=zeros)

    def map_rows(self, change: Callable[..., np.ndarray], *others: "Int4Matrix") -> "Int4Matrix":
        """Apply a function that only moves rows, or adds rows of zeros."""
        tables = (
            [getattr(m, name) for m in (self, *others)] for name in ("codes", "scales", "zeros")
        )
        codes, scales, zeros = (change(*each) for each in tables)
        return Int4Matrix(codes, scales, zeros, self.order)

    def dequantize(self) -> Float[np.ndarray, "outputs inputs"]:
        blocks = unpack_nibbles(self.codes).reshape(*self.scales.shape, -1).astype(np.float32)
        dense = (blocks - self.zeros[..., None]) * self.scales[..., None].astype(np.float32)
        dense = dense.reshape(self.shape)
        return dense if self.order is None else dense[:, np.argsort(self.order)]


Weight = np.ndarray | Int4Matrix
