"""Ragged paged attention in plain jax.numpy: the CPU's path, and the fallback on any GPU.

Both loops run to lengths known only at run time, so the cost follows the tokens present and
not the width of the page table. Tiles come longest first, so those in a group are alike.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from pallas_kernels.paged_attention.cache import Cache, read_cache
from pallas_kernels.paged_attention.tiles import NO_SCORE, Tiles

# Each iteration costs a GPU a round trip to the host, while a CPU wants its data in cache.
_CPU_GROUP, _GPU_GROUP = 4, 256


def paged_attention(
    q: Float[Array, "tokens heads head_dim"],
    cache: Cache,
    tiles: Tiles,
    *,
    window: int | None,
    scale: float,
) -> Float[Array, "tokens heads head_dim"]:
    group = min(len(tiles.seq), _CPU_GROUP if jax.default_backend() == "cpu" else _GPU_GROUP)
    within = jnp.arange(tiles.size)

    def attend_group(index: Array, out: Array) -> Array:
        seq, start, count, end = (
            lax.dynamic_slice_in_dim(column, index * group, group)[:, None]
            for column in (tiles.seq, tiles.start, tiles.count, tiles.end)
        )
        token = jnp.where(within < count, start + within, len(q))
        position = end - count + within
        queries = q.at[token].get(mode="clip")
        pages = tiles.page_table[seq[:, 0]]
        result = _attend(queries, position, end, pages, cache, tiles.page_size, window, scale)
        return out.at[token].set(result, mode="drop")

    live = jnp.sum(tiles.end > 0)
    return lax.fori_loop(0, -(-live // group), attend_group, jnp.zeros_like(q))


def _attend(
    q: Float[Array, "tiles size heads head_dim"],
    position: Int32[Array, "tiles size"],
    end: Int32[Array, "tiles 1"],
    pages: Int32[Array, "tiles max_pages"],
    cache: Cache,
    page_size: int,
    window: int | None,
    scale: float,
) -> Float[Array, "tiles size heads head_dim"]:
    """An online softmax over one block of keys at a time."""
    tiles, size, _, head_dim = q.shape
    kv_heads, block = jax.tree.leaves(cache)[0].shape[1] // 2, math.gcd(page_size, 64)
    read_blocks = jax.vmap(lambda cell: read_cache(cache, cell, block, head_dim, q.dtype))
    grouped = q.reshape(tiles, size, kv_heads, -1, head_dim).transpose(0, 2, 1, 3, 4)
    oldest = jnp.maximum(position[:, :1] + 1 - window, 0) if window else 0 * end
    first = oldest // block

    def step(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        acc, top, total = carry
        start = (first + index) * block
        page = jnp.take_along_axis(pages, start // page_size, axis=1, mode="clip")
        kv = read_blocks((page * page_size + start % page_size)[:, 0])
        kv = kv.reshape(tiles, block, kv_heads, 2, head_dim)
        key = start + jnp.arange(block)
        # Other cells may hold NaN, and a zero weight would not hide it.
        live = (key >= oldest) & (key < end)
        k, v = jnp.where(live[..., None, None, None], kv, 0).transpose(3, 0, 2, 1, 4)

        distance = position[:, None, :, None, None] - key[:, None, None, None, :]
        visible = (distance >= 0) & (distance < window) if window else distance >= 0
        scores = jnp.where(visible, _product("thsgd,thkd->thsgk", grouped, k), -jnp.inf)
        scores *= scale
        new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
        decay, weights = jnp.exp(top - new_top), jnp.exp(scores - new_top)
        acc = acc * decay + _product("thsgk,thkd->thsgd", weights.astype(q.dtype), v)
        return acc, new_top, total * decay + weights.sum(axis=-1, keepdims=True)

    zeros = jnp.zeros(grouped.shape, jnp.float32)
    empty = zeros, zeros[..., :1] + NO_SCORE, zeros[..., :1]
    acc, _, total = lax.fori_loop(0, jnp.max(-(-end // block) - first), step, empty)
    out = acc / jnp.maximum(total, 1e-30)
    return out.transpose(0, 2, 1, 3, 4).reshape(q.shape).astype(q.dtype)


def _product(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, precision="highest", preferred_element_type=jnp.float32)
