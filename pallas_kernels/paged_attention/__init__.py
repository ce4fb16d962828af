"""Causal attention of a ragged batch over a paged KV cache: one signature, several backends."""

import importlib
from typing import Literal

import chex
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.paged_attention.cache import Cache, storage_dtype, write_cache
from pallas_kernels.paged_attention.tiles import Tiles, plan_decode, plan_ragged, unravel

__all__ = [
    "Backend",
    "Cache",
    "Tiles",
    "hopper_obstacle",
    "paged_attention",
    "plan_decode",
    "plan_ragged",
    "storage_dtype",
    "unravel",
    "write_cache",
]

Backend = Literal["hopper", "xla"]


def paged_attention(
    q: Float[Array, "tokens heads head_dim"],
    cache: Cache,
    tiles: Tiles,
    *,
    window: int | None = None,
    backend: Backend = "xla",
) -> Float[Array, "tokens heads head_dim"]:
    """Attend each token to its sequence's keys up to its own, or to the last `window` of them.

    The cache already holds the batch's own keys and values. Padding tokens come out as zeros.
    """
    chex.assert_rank([q, cache, tiles.page_table], [3, 3, 2])
    chex.assert_axis_dimension(cache, 2, q.shape[2])
    chex.assert_is_divisible(tiles.page_size, 16)
    chex.assert_is_divisible(len(cache), tiles.page_size)
    chex.assert_is_divisible(cache.shape[1], 2)
    chex.assert_is_divisible(q.shape[1], cache.shape[1] // 2)
    chex.assert_equal(cache.dtype.itemsize, q.dtype.itemsize)
    chex.assert_equal_shape([tiles.seq, tiles.start, tiles.count, tiles.end])
    # Imported on use: Mosaic GPU is slow to load, and differs on the oldest JAX that we support.
    module = importlib.import_module(f"{__name__}.{backend}")
    return module.paged_attention(q, cache, tiles, window=window)


def hopper_obstacle(device: jax.Device, dtype: DTypeLike, head_dim: int) -> str | None:
    """Why the hopper backend cannot run here, or None if it can."""
    if getattr(device, "compute_capability", None) != "9.0":
        return f"it needs a Hopper GPU (H100, H200), and this device is {device.device_kind!r}"
    if jax.__version_info__ < (0, 11):
        return (
            f"it needs JAX 0.11 or later, and this is {jax.__version__}; "
            "on Python 3.12 or later, run pip install -U 'jax[cuda13]'"
        )
    if jnp.dtype(dtype).itemsize != 2:
        return f"it needs bfloat16 or float16, not {jnp.dtype(dtype).name}"
    if head_dim not in (64, 128, 256):
        return f"it needs a head size of 64, 128 or 256, not {head_dim}"
    return None
