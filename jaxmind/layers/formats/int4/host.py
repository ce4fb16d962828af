"""An int4 matrix on the host: what every checkpoint's packing is decoded into."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int32, Shaped, UInt8

from jaxmind.layers.formats.base import HostWeight, MatrixSpec
from jaxmind.layers.formats.int4.device import Int4Weight
from jaxmind.layers.rules import stack_rows
from jaxmind.layers.shard_layout import PADDING, ShardLayout, is_identity, take
from jaxmind.layers.sharding import Fill, fill_param
from pallas_kernels.int4_matmul import store_codes
from pallas_kernels.nibbles import unpack_nibbles


@dataclass(frozen=True)
class Int4Matrix(HostWeight):
    """weight = (code - zero) x scale, with a scale and a zero for each group of columns."""

    codes: UInt8[np.ndarray, "outputs column_pairs"]  # From 0 to 15, two to a byte.
    scales: Shaped[np.ndarray, "outputs groups"]  # Floats of any width.
    zeros: UInt8[np.ndarray, "outputs groups"]
    # Each column's input, if not its own. Experts have an order each.
    order: Int32[np.ndarray, "*experts columns"] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), 2 * self.codes.shape[1]

    @property
    def group_size(self) -> int:
        return self.shape[1] // self.scales.shape[1]

    def with_group_size(self, group_size: int) -> "Int4Matrix":
        """The same weights, in groups of a size that divides the present one."""
        repeats = self.group_size // group_size
        scales, zeros = self.scales.repeat(repeats, axis=1), self.zeros.repeat(repeats, axis=1)
        return replace(self, scales=scales, zeros=zeros)

    def dequantize(self) -> Float[np.ndarray, "outputs inputs"]:
        groups = unpack_nibbles(self.codes).reshape(*self.scales.shape, -1).astype(np.float32)
        dense = (groups - self.zeros[..., None]) * self.scales[..., None].astype(np.float32)
        dense = dense.reshape(self.shape)
        if self.order is None:
            return dense
        columns = np.argsort(self.order).reshape(-1, 1, self.shape[1])
        by_expert = dense.reshape(len(columns), -1, self.shape[1])
        return np.take_along_axis(by_expert, columns, axis=2).reshape(self.shape)

    @classmethod
    def fuse(
        cls, parts: Sequence["Int4Matrix"], combine: Callable[..., Any]
    ) -> "Int4Matrix | None":
        order = parts[0].order
        if not all(_same_order(order, part.order) for part in parts):
            return None
        group_size = math.gcd(*(part.group_size for part in parts))
        parts = [part.with_group_size(group_size) for part in parts]
        return Int4Matrix(
            combine(*(part.codes for part in parts)),
            combine(*(part.scales for part in parts)),
            combine(*(part.zeros for part in parts)),
            order,
        )

    @classmethod
    def fuse_experts(cls, parts: Sequence["Int4Matrix"], experts: int) -> "Int4Matrix | None":
        fused = cls.fuse([replace(part, order=None) for part in parts], stack_rows)
        if fused is None or all(part.order is None for part in parts):
            return fused
        natural = np.arange(fused.shape[1], dtype=np.int32)
        orders = np.stack([natural if part.order is None else part.order for part in parts])
        orders = orders.reshape(experts, -1, len(natural))
        # An expert's gate and up projection read the same activations.
        return (
            replace(fused, order=orders[:, 0].copy()) if (orders == orders[:, :1]).all() else None
        )

    def rearrange(self, layout: ShardLayout) -> "Int4Matrix":
        codes, scales, zeros = (
            take(table, layout.rows, axis=0) for table in (self.codes, self.scales, self.zeros)
        )
        return Int4Matrix(codes, scales, zeros, self.order)._move_columns(layout)

    def select(self, part: ShardLayout) -> "Int4Matrix | None":
        """Where inputs are reordered, a device's columns lie all over the checkpoint's rows."""
        return self.rearrange(part) if self.order is None or part.columns is None else None

    def to_device(self, matrix: MatrixSpec, fill: Fill = fill_param) -> Int4Weight:
        weight = Int4Weight(matrix, self.group_size, reordered=self.order is not None)
        regrouped = self.with_group_size(weight.group_size)
        fill(weight.codes, store_codes(self.codes, weight.codes.dtype))
        fill(weight.scales, regrouped.scales.T)
        fill(weight.zeros, regrouped.zeros.T)
        if weight.order is not None and self.order is not None:
            fill_param(weight.order, self.order)  # No selection of rows has cut it.
        return weight

    def to_tree(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in vars(self).items() if array is not None}

    def _move_columns(self, layout: ShardLayout) -> "Int4Matrix":
        columns = layout.columns
        if columns is None or is_identity(columns, self.shape[1]):
            return self
        if self.order is not None:
            # The columns stay sorted by group, and `order` points to their inputs' new places.
            places = np.flatnonzero(columns != PADDING).astype(np.int32)
            return replace(self, order=places[self.order])
        group_size = math.gcd(self.group_size, layout.column_run)
        regrouped, groups = self.with_group_size(group_size), columns[::group_size] // group_size
        return Int4Matrix(
            take(self.codes, columns[::2] // 2, axis=1),
            take(regrouped.scales, groups, axis=1),
            take(regrouped.zeros, groups, axis=1),
        )


def _same_order(a: np.ndarray | None, b: np.ndarray | None) -> bool:
    return a is b if a is None or b is None else np.array_equal(a, b)
