"""Ragged paged attention in plain jax.numpy: the CPU's path, and the fallback on any GPU.

Both loops run to lengths known only at run time, so the cost follows the tokens present and
not the width of the page table. Tiles come longest first, so those in a group are alike.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from pallas_kernels.paged_attention.cache import Cache, read_cache
from pallas_kernels.paged_attention.shared import NO_PART, SharedTiles
from pallas_kernels.paged_attention.tiles import NO_SCORE, Tiles
from pallas_kernels.target import current_target

# Each iteration costs a GPU a round trip to the host, while a CPU wants its data in cache.
_CPU_GROUP, _GPU_GROUP = 4, 256


def paged_attention(
    q: Float[Array, "tokens heads head_dim"],
    cache: Cache,
    tiles: Tiles,
    *,
    window: int | None,
    scale: float,
    sinks: Float[Array, " heads"] | None,
) -> Float[Array, "tokens heads head_dim"]:
    attend = partial(_attend, cache, tiles.page_table, tiles.page_size, window, scale)
    within = jnp.arange(tiles.size)
    if shared := tiles.shared:
        parts = _attend_shared(attend, q, shared)

    def attend_group(table: Array, _: Array, out: Array) -> Array:
        seq, start, count, _, _, earliest, num_parts = table.T[..., None]
        token = jnp.where(within < count, start + within, len(q))
        result = attend(q.at[token].get(mode="clip"), earliest + within, table)
        if shared:
            # A tile of padding names a live sequence, and must not take its parts.
            places = jnp.where(num_parts > 0, shared.prefixes.places[seq[:, 0]], NO_PART)
            result = _merge(result, parts, places, num_parts.max())
        values = result.values
        if sinks is not None:  # What is left to the keys, once the sink has taken its share.
            values *= jax.nn.sigmoid(result.log_total - sinks[:, None])
        return out.at[token].set(values.astype(q.dtype), mode="drop")

    # Tiles that see no keys come last, and would only make a group larger.
    table = tiles.table()[: tiles.max_live] if tiles.max_live else tiles.table()
    return _for_each_group(table, attend_group, jnp.zeros_like(q))


class _Partial(NamedTuple):
    """Attention to some of the keys, with the log of its softmax's denominator."""

    values: Float[Array, "*tokens heads head_dim"]
    log_total: Float[Array, "*tokens heads 1"]


def _for_each_group(table: Int32[Array, "tiles 7"], body: Callable[..., Any], carry: Any) -> Any:
    """`body` takes some rows of the table, their indexes, and the carry."""
    group = min(len(table), _CPU_GROUP if current_target().platform == "cpu" else _GPU_GROUP)

    def step(number: Array, carry: Any) -> Any:
        index = jnp.minimum(number * group, len(table) - group) + jnp.arange(group)
        return body(table[index], index, carry)

    live = jnp.sum(table[:, 3] > 0)
    return lax.fori_loop(0, -(-live // group), step, carry)


def _attend_shared(attend: Callable[..., _Partial], q: Array, shared: SharedTiles) -> _Partial:
    """A partial result for each place."""

    def attend_group(table: Array, index: Array, parts: _Partial) -> _Partial:
        result = attend(q[shared.prefixes.token[index]], shared.position[index], table)
        return jax.tree.map(lambda whole, some: whole.at[index].set(some), parts, result)

    values = jnp.zeros((*shared.position.shape, *q.shape[1:]), jnp.float32)
    parts = _for_each_group(shared.table(), attend_group, _Partial(values, values[..., :1]))
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), parts)


def _merge(
    own: _Partial, parts: _Partial, places: Int32[Array, "tiles parts"], num_parts: Array
) -> _Partial:
    def add_part(number: Array, merged: _Partial) -> _Partial:
        first = places[:, number, None]
        place = first + jnp.arange(own.values.shape[1])
        part = jax.tree.map(lambda array: array.at[place].get(mode="clip"), parts)
        log_total = jnp.logaddexp(merged.log_total, part.log_total)
        values = jnp.add(*(x.values * jnp.exp(x.log_total - log_total) for x in (merged, part)))
        exists = (first != NO_PART)[..., None, None]
        return jax.tree.map(partial(jnp.where, exists), _Partial(values, log_total), merged)

    return lax.fori_loop(0, num_parts, add_part, own)


def _attend(
    cache: Cache,
    page_table: Int32[Array, "seqs max_pages"],
    page_size: int,
    window: int | None,
    scale: float,
    q: Float[Array, "tiles size heads head_dim"],
    position: Int32[Array, "tiles size"],
    table: Int32[Array, "tiles 7"],
) -> _Partial:
    """An online softmax over one block of keys at a time."""
    tiles, size, _, head_dim = q.shape
    seq, _, _, end, oldest, earliest, _ = table.T[..., None]
    pages = page_table[seq[:, 0]]
    # A cell with a single vector, as latent attention has it, holds a key that is also the value.
    kv_heads, block = max(jax.tree.leaves(cache)[0].shape[1] // 2, 1), math.gcd(page_size, 64)
    read_blocks = jax.vmap(lambda cell: read_cache(cache, cell, block, head_dim, q.dtype))
    grouped = q.reshape(tiles, size, kv_heads, -1, head_dim).transpose(0, 2, 1, 3, 4)
    if window:
        oldest = jnp.maximum(earliest + 1 - window, oldest)
    first = oldest // block

    def step(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        acc, top, total = carry
        start = (first + index) * block
        page = jnp.take_along_axis(pages, start // page_size, axis=1, mode="clip")
        kv = read_blocks((page * page_size + start % page_size)[:, 0])
        kv = kv.reshape(tiles, block, kv_heads, -1, head_dim)
        key = start + jnp.arange(block)
        # Other cells may hold NaN, and a zero weight would not hide it.
        live = (key >= oldest) & (key < end)
        k, *values = jnp.where(live[..., None, None, None], kv, 0).transpose(3, 0, 2, 1, 4)
        [v] = values or [k]

        distance = position[:, None, :, None, None] - key[:, None, None, None, :]
        visible = (distance >= 0) & (distance < window) if window else distance >= 0
        visible &= live[:, None, None, None, :]
        scores = jnp.where(visible, _product("thsgd,thkd->thsgk", grouped, k), -jnp.inf)
        scores *= scale
        new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
        decay, weights = jnp.exp(top - new_top), jnp.exp(scores - new_top)
        acc = acc * decay + _product("thsgk,thkd->thsgd", weights.astype(q.dtype), v)
        return acc, new_top, total * decay + weights.sum(axis=-1, keepdims=True)

    def by_token(array: Array) -> Array:
        return array.transpose(0, 2, 1, 3, 4).reshape(*q.shape[:3], -1)

    zeros = jnp.zeros(grouped.shape, jnp.float32)
    empty = zeros, zeros[..., :1] + NO_SCORE, zeros[..., :1]
    acc, top, total = lax.fori_loop(0, jnp.max(-(-end // block) - first), step, empty)
    total = jnp.maximum(total, 1e-30)
    return _Partial(by_token(acc / total), by_token(top + jnp.log(total)))


def _product(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, precision="highest", preferred_element_type=jnp.float32)
