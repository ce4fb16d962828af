"""The KV cache's layout: a cell per token, holding K, then V, for one KV head after another.

Page p is the cells from `p * page_size`. The array has no page axis because XLA answers a
reshape next to an in-place write by copying the whole pool.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32, Shaped, UInt16

from pallas_kernels.planes import pack_planes, unpack_planes
from pallas_kernels.target import current_target


class QuantizedCache(NamedTuple):
    """value = code x scale + zero, with a scale and a zero for each vector. Codes are unsigned,
    and of 8 bits or of 4, packed in planes."""

    codes: UInt16[Array, "cells kv_heads_x2 words"]
    ranges: Shaped[Array, "cells kv_heads_x2 2"]  # Scale, then zero, in the activations' type.


Cache = Shaped[Array, "cells kv_heads_x2 head_dim"] | QuantizedCache


def cache_shapes(
    cells: int, kv_heads: int, head_dim: int, dtype: DTypeLike, platform: str, bits: int = 0
) -> Cache:
    """A cache of ShapeDtypeStructs. Every array in it has cells first, and KV heads second."""
    # A CPU keeps 16-bit floats as raw bits: it would widen the whole cache to scatter floats.
    floats = jnp.uint16 if platform == "cpu" and jnp.dtype(dtype).itemsize == 2 else dtype

    def vectors(width: int, dtype: DTypeLike) -> Array:
        return jax.ShapeDtypeStruct((cells, 2 * kv_heads, width), dtype)  # type: ignore[return-value]

    if not bits:
        return vectors(head_dim, floats)
    return QuantizedCache(vectors(head_dim * bits // 16, jnp.uint16), vectors(2, floats))


def write_cache(
    cache: Cache, kv: Float[Array, "tokens kv_heads_x2 head_dim"], cells: Int32[Array, " tokens"]
) -> Cache:
    """Store each token at its cell. Only padding may repeat a cell, which leaves it undefined."""
    if len(cells) == 1 and current_target().platform == "cpu":
        # A CPU fuses a write of one cell with any reshape of the pool, and then copies all of it.
        kv, cells = kv.repeat(2, axis=0), cells.repeat(2)

    def write(pool: Array, rows: Array) -> Array:
        rows = rows.view(pool.dtype)
        if len(cells) == 1:  # XLA would spend a kernel on a bounds check for a scatter of one.
            return lax.dynamic_update_slice_in_dim(
                pool, rows, cells[0], 0, allow_negative_indices=False
            )
        return pool.at[cells].set(rows, unique_indices=True, mode="promise_in_bounds")

    if isinstance(cache, QuantizedCache):
        return jax.tree.map(write, cache, _quantize(kv, 16 * cache.codes.shape[2] // kv.shape[2]))
    return write(cache, kv)


def read_cache(
    cache: Cache, first: Int32[Array, ""], count: int, head_dim: int, dtype: DTypeLike
) -> Float[Array, "count kv_heads_x2 head_dim"]:
    stored = jax.tree.map(lambda pool: lax.dynamic_slice_in_dim(pool, first, count), cache)
    if not isinstance(stored, QuantizedCache):
        return stored.view(dtype)
    codes = unpack_planes(stored.codes, 16 * stored.codes.shape[2] // head_dim)
    scale, zero = jnp.split(stored.ranges.view(dtype).astype(jnp.float32), 2, axis=2)
    return (codes * scale + zero).astype(dtype)


def _quantize(kv: Float[Array, "tokens kv_heads_x2 head_dim"], bits: int) -> QuantizedCache:
    wide, top = kv.astype(jnp.float32), 2**bits - 1
    zero = wide.min(axis=2, keepdims=True)
    scale = (wide.max(axis=2, keepdims=True) - zero) / top
    # Codes must fit the scale as it is stored. XLA would optimise a cast there and back away.
    limits = jnp.finfo(kv.dtype)
    scale = lax.reduce_precision(scale, 8, limits.nmant)
    codes = jnp.round((wide - zero) / jnp.where(scale > 0, scale, 1)).clip(0, top)
    ranges = jnp.concatenate([scale, zero], axis=2).astype(kv.dtype)
    return QuantizedCache(pack_planes(codes, bits), ranges)
