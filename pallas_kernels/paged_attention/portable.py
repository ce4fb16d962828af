"""Ragged paged attention for any NVIDIA GPU from Ampere on, in Triton.

One program takes one tile, one KV head and one split of the keys. The tile's tokens times the
head's query heads form the rows of a matmul, so K and V are read once for the whole group, and
decoding is simply a tile of one token. Row r holds head `r % HEADS` of token `r // HEADS`.

Triton compiles while JAX lowers, ahead of any persistent cache. So the numbers of tokens, tiles,
splits and pages are run-time values, and buckets share their kernels.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float

from pallas_kernels.jax_internals import triton_call
from pallas_kernels.paged_attention.cache import Cache, QuantizedCache
from pallas_kernels.paged_attention.splits import count_splits, merge_splits
from pallas_kernels.paged_attention.tiles import NO_SCORE, Tiles, heads_per_tile, tile_rows
from pallas_kernels.triton_codes import UNIT, decode_plane

_FEW_ROWS = 16  # The fewest that tensor cores multiply.
_BLOCK_ELEMENTS = 8192  # Of K in a step. Ada has only 99 KiB of shared memory for a program.
_NO_SCORE = tl.constexpr(NO_SCORE)
_LOG2_E = tl.constexpr(math.log2(math.e))


def paged_attention(
    q: Float[Array, "tokens heads head_dim"],
    cache: Cache,
    tiles: Tiles,
    *,
    window: int | None,
    scale: float,
    sinks: Float[Array, " heads"] | None,
) -> Float[Array, "tokens heads head_dim"]:
    tokens, all_heads, head_dim = q.shape
    # A plain cache has no ranges. The kernel ignores what stands in for a missing argument.
    pool, ranges = cache if isinstance(cache, QuantizedCache) else (cache, cache)
    kv_heads, bits = pool.shape[1] // 2, 16 * pool.shape[2] // head_dim
    heads = heads_per_tile(all_heads // kv_heads, tile_rows(head_dim))
    head_tiles = all_heads // heads
    block = min(64, _BLOCK_ELEMENTS // head_dim)

    def launch(
        table: Array, size: int, results: int, splits: int, *extras: Array, **role: int
    ) -> tuple[Array, Array]:
        rows = _FEW_ROWS if size * heads <= _FEW_ROWS else tile_rows(head_dim)
        return triton_call(
            q,
            pool,
            ranges,
            tiles.page_table,
            table,
            *extras,
            q if sinks is None else sinks,
            tiles.page_table.shape[1],
            results * all_heads,
            kernel=_paged_attention,
            name="paged_attention",
            out_type=(
                jax.ShapeDtypeStruct((splits, results, all_heads, head_dim), q.dtype),
                jax.ShapeDtypeStruct((splits, results, all_heads, 1), jnp.float32),
            ),
            # Only CUDA's first grid dimension can exceed 65,535.
            grid=(len(table) * head_tiles, splits),
            num_warps=4,
            # Looking up the page takes half the stages. Smaller blocks need more of them in flight.
            num_stages=5 if (bits < 16 or block == 16) and rows == _FEW_ROWS else 3,
            ROWS=rows,
            HEADS=heads,
            ALL_HEADS=all_heads,
            KV_HEADS=kv_heads,
            HEAD_DIM=head_dim,
            BITS=bits,
            PAGE_SIZE=tiles.page_size,
            BLOCK=block,
            WINDOW=window or 0,
            SCALE=scale * math.log2(math.e),
            HAS_SINKS=sinks is not None,
            **{"IS_SHARED": False, "MAX_PARTS": 0, **role},
        )

    table, splits = tiles.table(), count_splits(tiles, head_tiles, window, block)
    own = partial(launch, table, tiles.size, tokens, splits)
    if shared := tiles.shared:
        token, places = shared.prefixes.token, shared.prefixes.places
        sizes = token.shape[1], token.size, 1
        parts = launch(shared.table(), *sizes, token, shared.position, q, IS_SHARED=True)
        results, log_totals = own(places, parts[1], parts[0], MAX_PARTS=places.shape[1])
    else:
        results, log_totals = own(table, table, q)
    return results[0] if splits == 1 else merge_splits(results, list(log_totals))


@triton.jit
def _paged_attention(
    q_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    table_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    # For shared tiles, each place's token and position. For a tile that merges their results, each
    # sequence's places, and each place's log-totals and values.
    index_ptr: tl.tensor,
    detail_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    max_pages: tl.tensor,
    vectors_per_split: tl.tensor,
    out_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,  # Query heads in a tile.
    ALL_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BITS: tl.constexpr,  # The bits of a cached value: 16, 8 or 4.
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,  # Keys per step.
    WINDOW: tl.constexpr,  # 0 for none.
    SCALE: tl.constexpr,
    HAS_SINKS: tl.constexpr,
    IS_SHARED: tl.constexpr,
    MAX_PARTS: tl.constexpr,  # 0 if there are no shared tiles to merge.
) -> None:
    """An online softmax in base 2, over one block of keys at a time."""
    # A cached vector is WORDS of 16 bits. Unless it is quantized, they form a single plane.
    PLANES: tl.constexpr = 16 // BITS
    WORDS: tl.constexpr = HEAD_DIM // PLANES
    dtype: tl.constexpr = q_ptr.dtype.element_ty

    tile = tiles_ptr + 7 * (tl.program_id(0) // (ALL_HEADS // HEADS))
    seq, start, count, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    first_key, earliest = tl.load(tile + 4), tl.load(tile + 5)
    if count == 0:
        return
    first_head = tl.program_id(0) % (ALL_HEADS // HEADS) * HEADS
    kv_head = first_head // (ALL_HEADS // KV_HEADS)
    pages_ptr = table_ptr + seq * max_pages

    row, word = tl.arange(0, ROWS), tl.arange(0, WORDS)[None, :]
    token = row // HEADS
    used, head = token < count, first_head + row % HEADS
    if IS_SHARED:
        source = tl.load(index_ptr + start + token, mask=used, other=0)
        position = tl.load(detail_ptr + start + token, mask=used, other=0)
    else:
        source, position = start + token, earliest + token
    q_ptr += (source.to(tl.int64) * ALL_HEADS + head)[:, None] * HEAD_DIM + word

    q: tl.tuple = ()
    acc: tl.tuple = ()
    q_sum = tl.zeros((ROWS,), tl.float32)
    for plane in tl.static_range(PLANES):
        q += (tl.load(q_ptr + plane * WORDS, mask=used[:, None], other=0.0),)
        acc += (tl.zeros((ROWS, WORDS), tl.float32),)
        q_sum += tl.sum(q[plane].to(tl.float32), 1)
    top = tl.full((ROWS,), _NO_SCORE, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    middle = tl.zeros((ROWS,), tl.float32)  # What V's middles add to every column of `acc`.
    if HAS_SINKS and not IS_SHARED:  # A sink counts once: in later splits, it has no weight.
        sink = tl.load(sinks_ptr + head).to(tl.float32) * _LOG2_E
        top = tl.where(tl.program_id(1) == 0, tl.maximum(sink, top), top)
        total += 1

    if WINDOW:
        oldest = earliest + 1 - WINDOW
        first_key = tl.maximum(first_key, tl.maximum(oldest, 0) // BLOCK * BLOCK)
    first_step, last_step = own_share(tl.cdiv(tl.maximum(end - first_key, 0), BLOCK))
    for step in range(first_step, last_step):
        key = first_key + step * BLOCK + tl.arange(0, BLOCK)
        # Other cells may hold NaN, and a zero weight would not hide it.
        live = (key >= oldest) & (key < end) if WINDOW else key < end
        cell = block_cells(pages_ptr, first_key + step * BLOCK, end, PAGE_SIZE, BLOCK)
        k_vector = 2 * (cell * KV_HEADS + kv_head)
        k_ptr = pool_ptr + k_vector[:, None] * WORDS + word
        k = tl.load(k_ptr, mask=live[:, None], other=0)
        v = tl.load(k_ptr + WORDS, mask=live[:, None], other=0)

        scores = tl.zeros((ROWS, BLOCK), tl.float32)
        for plane in tl.static_range(PLANES):
            scores = tl.dot(q[plane], _plane(tl.trans(k), plane, dtype, BITS), scores)
        if BITS < 16:
            k_scale, k_middle = _load_ranges(ranges_ptr, k_vector, live, dtype, BITS)
            scores = scores * k_scale + q_sum[:, None] * k_middle
        visible = live[None, :] if IS_SHARED else key[None, :] <= position[:, None]
        if WINDOW:
            visible = visible & (key[None, :] > position[:, None] - WINDOW)
        scores = tl.where(visible, scores * SCALE, float("-inf"))

        new_top = tl.maximum(top, tl.max(scores, 1))
        decay, weights = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
        top, total = new_top, total * decay + tl.sum(weights, 1)
        if BITS < 16:
            v_scale, v_middle = _load_ranges(ranges_ptr, k_vector + 1, live, dtype, BITS)
            middle = middle * decay + tl.sum(weights * v_middle, 1)
            weights *= v_scale
        new_acc: tl.tuple = ()
        for plane in tl.static_range(PLANES):
            values = _plane(v, plane, dtype, BITS)
            new_acc += (tl.dot(weights.to(dtype), values, acc[plane] * decay[:, None]),)
        acc = new_acc

    if MAX_PARTS:  # The splits take turns.
        for part in range(tl.program_id(1), tl.load(tile + 6), tl.num_programs(1)):
            vector = (tl.load(index_ptr + seq * MAX_PARTS + part) + token) * ALL_HEADS + head
            log_total = tl.load(detail_ptr + vector, mask=used, other=_NO_SCORE)
            new_top = tl.maximum(top, log_total)
            decay, weight = tl.exp2(top - new_top), tl.exp2(log_total - new_top)
            top, total, middle = new_top, total * decay + weight, middle * decay
            part_ptr = parts_ptr + vector[:, None] * HEAD_DIM + word
            merged: tl.tuple = ()
            for plane in tl.static_range(PLANES):
                result = tl.load(part_ptr + plane * WORDS, mask=used[:, None], other=0.0)
                merged += (acc[plane] * decay[:, None] + result.to(tl.float32) * weight[:, None],)
            acc = merged

    total = tl.maximum(total, 1e-30)
    out_vector = tl.program_id(1) * vectors_per_split
    out_vector += (start + token).to(tl.int64) * ALL_HEADS + head
    out_ptr += out_vector[:, None] * HEAD_DIM + word
    for plane in tl.static_range(PLANES):
        out = (acc[plane] + middle[:, None]) * (1 / total)[:, None]
        tl.store(out_ptr + plane * WORDS, out.to(dtype), mask=used[:, None])
    tl.store(log_totals_ptr + out_vector, top + tl.log2(total), mask=used)


@triton.jit
def own_share(steps: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The range of steps that falls to this program's split."""
    share = tl.cdiv(steps, tl.num_programs(1))
    first = tl.program_id(1) * share
    return first, tl.minimum(first + share, steps)


@triton.jit
def block_cells(
    pages_ptr: tl.tensor,
    first_key: tl.tensor,
    end: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Where a block of keys is cached. In 64 bits, since a pool may exceed 2**31 elements."""
    key = first_key + tl.arange(0, BLOCK)
    if PAGE_SIZE % BLOCK == 0:
        page = tl.load(pages_ptr + first_key // PAGE_SIZE)
        within = first_key % PAGE_SIZE + tl.arange(0, BLOCK)
    elif 2 * PAGE_SIZE == BLOCK:  # Two loads, in place of one for each key.
        first = tl.load(pages_ptr + first_key // PAGE_SIZE)
        second = tl.load(pages_ptr + tl.minimum(first_key + PAGE_SIZE, end - 1) // PAGE_SIZE)
        page = tl.where(tl.arange(0, BLOCK) < PAGE_SIZE, first, second)
        within = tl.arange(0, BLOCK) % PAGE_SIZE
    else:
        page = tl.load(pages_ptr + key // PAGE_SIZE, mask=key < end, other=0)
        within = key % PAGE_SIZE
    return page.to(tl.int64) * PAGE_SIZE + within


@triton.jit
def _plane(
    words: tl.tensor, plane: tl.constexpr, dtype: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """Part of K or V, as floats. Codes stay unscaled, and count from the middle of their range."""
    if BITS < 16:
        return decode_plane(words, plane, 2 ** (BITS - 1), dtype, BITS)
    else:
        return words.to(dtype, bitcast=True)


@triton.jit
def _load_ranges(
    ranges_ptr: tl.tensor,
    vector: tl.tensor,
    live: tl.tensor,
    dtype: tl.constexpr,
    BITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Rows of scales and middles, such that value = decoded code x scale + middle.

    They apply to scores and weights, which are fewer than the codes.
    """
    # As one word, because Triton fetches nothing narrower ahead of its use.
    pair = tl.load(ranges_ptr.to(tl.pointer_type(tl.uint32)) + vector, mask=live, other=0)[None, :]
    scale = pair.to(tl.uint16).to(dtype, bitcast=True).to(tl.float32)
    zero = (pair >> 16).to(tl.uint16).to(dtype, bitcast=True).to(tl.float32)
    return scale / UNIT, zero + scale * 2 ** (BITS - 1)
