"""The KV cache's layout: a cell per token, holding K, then V, for one KV head after another.

Page p is the cells from `p * page_size`. The array has no page axis because XLA answers a
reshape next to an in-place write by copying the whole pool.
"""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32, Shaped

Cache = Shaped[Array, "cells kv_heads_x2 head_dim"]


def storage_dtype(dtype: DTypeLike, platform: str) -> jnp.dtype:
    """A CPU keeps 16-bit floats as raw bits: it would widen the whole cache to scatter floats."""
    dtype = jnp.dtype(dtype)
    return jnp.dtype(jnp.uint16) if platform == "cpu" and dtype.itemsize == 2 else dtype


def write_cache(
    cache: Cache, kv: Float[Array, "tokens kv_heads_x2 head_dim"], cells: Int32[Array, " tokens"]
) -> Cache:
    """Store each token at its cell. Only padding may repeat a cell, which leaves it undefined."""
    kv = kv.view(cache.dtype)
    if len(cells) == 1:  # XLA would spend a kernel on a bounds check for a scatter of one.
        return lax.dynamic_update_slice_in_dim(cache, kv, cells[0], 0, allow_negative_indices=False)
    return cache.at[cells].set(kv, unique_indices=True, mode="promise_in_bounds")
