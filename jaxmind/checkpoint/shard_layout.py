"""Lays parameters out for the devices and kernels: which row or column of a rule's result goes
where. Padding at the end of an axis is left to the caller.
"""

import math
import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxmind.checkpoint.int4 import Int4Matrix
from jaxmind.layers.sharding import Placement, round_up
from jaxmind.models.spec import ModelSpec

_PADDING = -1


class ShardLayout(NamedTuple):
    rows: np.ndarray | None = None
    columns: np.ndarray | None = None
    unit: int = 0  # Columns move in runs of this many.

    def apply(self, weight: Any) -> Any:
        """To a packed matrix, or to an array from NumPy or JAX."""
        if not isinstance(weight, Int4Matrix):
            return _take(_take(weight, self.rows, 0), self.columns, 1)
        weight = weight.map_rows(lambda table: _take(table, self.rows, 0))
        if self.columns is None or _in_place(self.columns, weight.shape[1]):
            return weight
        if weight.order is not None:  # The columns stay, and look for their inputs elsewhere.
            places = np.flatnonzero(self.columns != _PADDING).astype(np.int32)
            return replace(weight, order=places[weight.order])
        block = math.gcd(weight.group_size, self.unit)
        weight, blocks = weight.with_group_size(block), self.columns[::block] // block
        codes = _take(weight.codes, self.columns[::2] // 2, 1)
        return Int4Matrix(codes, _take(weight.scales, blocks, 1), _take(weight.zeros, blocks, 1))


class ShardLayouts:
    """Each parameter's ShardLayout, by its path. Most parameters stay as they are."""

    def __init__(self, spec: ModelSpec, placement: Placement) -> None:
        self._by_module = _attention_layouts(spec, placement.tp)
        gated = {"mlp": (1, spec.mlp, spec.padded_mlp(placement.tp))}
        if experts := spec.experts:
            gated["experts"] = experts.count, experts.width, experts.padded_width(placement)
            if shared := experts.shared_width:
                gated["experts.shared"] = 1, shared, round_up(shared, placement.tp)
        for module, (count, width, padded) in gated.items():
            rows = _padded(np.arange(2 * count * width).reshape(-1, width), padded)
            rows = rows.reshape(2 * count, placement.tp, -1).swapaxes(0, 1)
            self._by_module[f"{module}.gate_up"] = ShardLayout(rows.ravel())

    def __getitem__(self, path: str) -> ShardLayout:
        module = re.sub(r"^blocks\.\d+\.|\.(weight|bias|scale)$", "", path)
        return self._by_module.get(module, ShardLayout())


def _attention_layouts(spec: ModelSpec, tp: int) -> dict[str, ShardLayout]:
    attention, layout = spec.attention, spec.attention.layout(tp)
    kv_heads, group = attention.kv_heads, attention.layout(1).group
    dim, padded = attention.head_dim, attention.padded_dim

    def turned(heads: np.ndarray) -> np.ndarray:
        """Each half of a head gets half of what turns, of what does not, and of the padding."""
        parts = np.split(heads.reshape(-1, dim), [spec.rope.dim], axis=1)
        halves = np.hstack([part.reshape(2 * len(part), part.shape[1] // 2) for part in parts])
        return _padded(halves, padded // 2).reshape(kv_heads, -1)

    def plain(heads: np.ndarray) -> np.ndarray:
        return _padded(heads.reshape(-1, dim), padded).reshape(kv_heads, -1)

    def deal(queries: np.ndarray) -> np.ndarray:
        """Zero heads round each KV head's queries up to what its repeats can share evenly."""
        dealt = _padded(queries, layout.repeats * layout.group * padded)
        return dealt.reshape(kv_heads * layout.repeats, -1)

    qkv = np.arange(kv_heads * (group + 2) * dim).reshape(kv_heads, -1)
    q, k, v = np.split(qkv, [group * dim, (group + 1) * dim], axis=1)
    kv = np.hstack([turned(k), plain(v)]).repeat(layout.repeats, 0)
    attended = deal(plain(np.arange(attention.heads * dim)))
    return {
        "attention.qkv": ShardLayout(np.hstack([deal(turned(q)), kv]).ravel()),
        "attention.qk_norm": ShardLayout(np.array([0] * layout.group + [group])),
        "attention.out": ShardLayout(columns=attended.ravel(), unit=math.gcd(dim, padded)),
    }


def _padded(indexes: np.ndarray, width: int) -> np.ndarray:
    return np.pad(indexes, ((0, 0), (0, width - indexes.shape[1])), constant_values=_PADDING)


def _in_place(indexes: np.ndarray, size: int) -> bool:
    return np.array_equal(indexes, np.arange(size))


def _take(array: Any, indexes: np.ndarray | None, axis: int) -> Any:
    if indexes is None or axis >= array.ndim or _in_place(indexes, array.shape[axis]):
        return array
    if not isinstance(array, np.ndarray):
        past_the_end = np.where(indexes == _PADDING, array.shape[axis], indexes)
        return array.take(past_the_end, axis, mode="fill", fill_value=0)
    taken = array.take(indexes, axis)
    taken.swapaxes(0, axis)[indexes == _PADDING] = 0
    return taken
