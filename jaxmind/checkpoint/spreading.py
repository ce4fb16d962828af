"""Lays one device's parameters out for several: which row or column of the original goes where.

Padding at the end of an axis is left to the loader.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxmind.checkpoint.int4 import Int4Matrix, Weight
from jaxmind.models.spec import ModelSpec

_PADDING = -1


class Spread(NamedTuple):
    rows: np.ndarray | None = None
    columns: np.ndarray | None = None
    unit: int = 0  # Columns move in runs of this many.

    def apply(self, weight: Weight) -> Weight:
        if isinstance(weight, np.ndarray):
            return _take(_take(weight, self.rows, 0), self.columns, 1)
        weight = weight.map_rows(lambda table: _take(table, self.rows, 0))
        if self.columns is None or _in_place(self.columns, weight.shape[1]):
            return weight
        if weight.order is not None:  # The columns stay, and look for their inputs elsewhere.
            places = np.flatnonzero(self.columns != _PADDING).astype(np.int32)
            return replace(weight, order=places[weight.order])
        block = math.gcd(weight.block, self.unit)
        weight, blocks = weight.with_block(block), self.columns[::block] // block
        codes = _take(weight.codes, self.columns[::2] // 2, 1)
        return Int4Matrix(codes, _take(weight.scales, blocks, 1), _take(weight.zeros, blocks, 1))


def block_spreads(spec: ModelSpec, tp: int) -> dict[str, Spread]:
    """By the path of a module within a block. Other modules stay as they are."""
    attention, layout = spec.attention, spec.attention.layout(tp)
    kv_heads, dim, group = attention.kv_heads, attention.head_dim, attention.layout(1).group

    def deal(queries: np.ndarray) -> np.ndarray:
        """Zero heads round each KV head's queries up to what its repeats can share evenly."""
        dealt = _padded(queries.reshape(kv_heads, -1), layout.repeats * layout.group * dim)
        return dealt.reshape(kv_heads * layout.repeats, -1)

    qkv = np.arange(kv_heads * (group + 2) * dim).reshape(kv_heads, -1)
    queries, kv = np.split(qkv, [group * dim], axis=1)
    gate_up = _padded(np.arange(2 * spec.mlp).reshape(2, -1), spec.padded_mlp(tp))
    return {
        "attention.qkv": Spread(np.hstack([deal(queries), kv.repeat(layout.repeats, 0)]).ravel()),
        "attention.qk_norm": Spread(np.array([0] * layout.group + [group])),
        "attention.out": Spread(columns=deal(np.arange(attention.heads * dim)).ravel(), unit=dim),
        "mlp.gate_up": Spread(gate_up.reshape(2, tp, -1).swapaxes(0, 1).ravel()),
    }


def _padded(indexes: np.ndarray, width: int) -> np.ndarray:
    return np.pad(indexes, ((0, 0), (0, width - indexes.shape[1])), constant_values=_PADDING)


def _in_place(indexes: np.ndarray, size: int) -> bool:
    return np.array_equal(indexes, np.arange(size))


def _take(array: np.ndarray, indexes: np.ndarray | None, axis: int) -> np.ndarray:
    if indexes is None or axis >= array.ndim or _in_place(indexes, array.shape[axis]):
        return array
    taken = array.take(indexes, axis)
    taken.swapaxes(0, axis)[indexes == _PADDING] = 0
    return taken
