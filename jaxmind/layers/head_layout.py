"""How attention heads are arranged: among the devices, and within each head for the kernels.

The arrays here hold indexes into a checkpoint's rows or columns, for a `ShardLayout`.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Int

from jaxmind.layers.shard_layout import pad_indexes
from jaxmind.layers.sharding import round_up


@dataclass(frozen=True)
class HeadLayout:
    """Every device holds whole KV heads, with their query heads.

    If there are fewer KV heads than devices, each is repeated (0, 0, 1, 1), and its query heads are
    dealt among the repeats. Heads of zeros fill whatever still does not divide.
    """

    kv_heads: int
    group: int  # Query heads per KV head.
    repeats: int

    @classmethod
    def fit(cls, heads: int, kv_heads: int, tp: int) -> Self:
        repeats = max(1, tp // kv_heads)
        group = round_up(heads // kv_heads, repeats) // repeats
        return cls(round_up(kv_heads * repeats, tp), group, repeats)

    def repeat_kv(
        self, kv: Int[np.ndarray, "kv_heads members dim"]
    ) -> Int[np.ndarray, "repeated_heads members dim"]:
        return kv.repeat(self.repeats, axis=0)

    def deal_queries(
        self, queries: Int[np.ndarray, "kv_heads queries dim"]
    ) -> Int[np.ndarray, "repeated_heads group dim"]:
        kv_heads, _, dim = queries.shape
        padded = pad_indexes(queries.reshape(kv_heads, -1), self.repeats * self.group * dim)
        return padded.reshape(kv_heads * self.repeats, self.group, dim)


def padded_kv_heads(kv_heads: int, tp: int) -> int:
    """How many KV heads all devices hold together."""
    return HeadLayout.fit(kv_heads, kv_heads, tp).kv_heads


def rotary_order(
    heads: Int[np.ndarray, "*heads dim"], rotary_dim: int, padded_dim: int
) -> Int[np.ndarray, "*heads padded_dim"]:
    """The kernels rotate each element in a head's first half with its partner in the second half.
    So each half gets half of the elements that rotate, then of the others, then of the padding."""
    rotating, still = np.split(heads, [rotary_dim], axis=-1)
    halves = zip(np.split(rotating, 2, axis=-1), np.split(still, 2, axis=-1), strict=True)
    padded = [pad_indexes(np.concatenate(half, axis=-1), padded_dim // 2) for half in halves]
    return np.concatenate(padded, axis=-1)
