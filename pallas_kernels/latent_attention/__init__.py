"""Causal attention of a ragged batch over a paged cache of latents: one signature, three backends.

A cell holds one token's latent, then its rotated key, and all heads read the same cell. The latent
is both the rest of the key and the value, so a kernel fetches it once for both products.
"""

import importlib

import chex
from jaxtyping import Array, Float, Shaped

from pallas_kernels.backends import Backend
from pallas_kernels.latent_attention.tiling import PANEL, tile_size
from pallas_kernels.paged_attention import Tiles

__all__ = ["PANEL", "kernels_take", "latent_attention", "tile_size"]


def latent_attention(
    q_latent: Float[Array, "tokens heads rank"],
    q_rope: Float[Array, "tokens heads rope_dim"],
    cache: Shaped[Array, "cells 1 rank+rope_dim"],
    tiles: Tiles,
    *,
    scale: float,
    backend: Backend = "xla",
) -> Float[Array, "tokens heads rank"]:
    """Each head's average of the latents of its sequence, up to its own token's.

    The cache already holds the batch's own tokens. Padding tokens come out as zeros. Tiles must be
    no larger than `tile_size` says, and have no shared prefixes.
    """
    (_, heads, rank), rope_dim = q_latent.shape, q_rope.shape[2]
    chex.assert_equal_shape_prefix([q_latent, q_rope], 2)
    chex.assert_type(q_rope, q_latent.dtype)
    chex.assert_shape(cache, (None, 1, rank + rope_dim))
    chex.assert_equal(cache.dtype.itemsize, q_latent.dtype.itemsize)
    chex.assert_is_divisible(tiles.page_size, 16)
    chex.assert_is_divisible(len(cache), tiles.page_size)
    chex.assert_scalar_in(tiles.size, 1, tile_size(heads))
    chex.assert_equal(tiles.shared, None)
    # Imported on use: Mosaic GPU is slow to load, and differs on the oldest JAX that we support.
    module = importlib.import_module(f"{__name__}.{backend}")
    return module.latent_attention(q_latent, q_rope, cache, tiles, scale=scale)


def kernels_take(rank: int, rope_dim: int) -> bool:
    """Whether the GPU kernels take cells of these sizes. They take any number of heads."""
    return rank in (128, 256, 512) and rope_dim == 64
