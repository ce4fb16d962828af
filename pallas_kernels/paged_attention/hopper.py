"""Ragged paged attention for sm_90, in Pallas (Mosaic GPU).

One warpgroup takes one tile, one KV head and one split of the keys. The tile's tokens times the
head's query heads form the rows of a wgmma, so K and V are read once for the whole group, and
decoding is simply a tile of one token. Row r holds token `r % tile_size` of head `r // tile_size`.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import mosaic
from pallas_kernels.mosaic import COLUMN, MATRIX, Ref, per_row, swizzled
from pallas_kernels.paged_attention.cache import Cache, QuantizedCache
from pallas_kernels.paged_attention.splits import count_splits, merge_splits
from pallas_kernels.paged_attention.tiles import NO_SCORE, TILE_ROWS, Tiles, heads_per_tile

_BLOCK = 64  # Keys per loop iteration.
_SHORT = 16


@dataclass(frozen=True)
class _Shape:
    """All that is fixed when the kernel compiles."""

    tile_size: int
    heads: int  # Query heads in a tile.
    group: int  # Query heads per KV head; more than `heads` only if they exceed a tile.
    page_size: int
    window: int | None
    splits: int  # Thread blocks that share one tile's keys.
    quantized: bool

    @property
    def stages(self) -> int:
        """Blocks of K, and of V, in flight. With one, three thread blocks fit on a multiprocessor,
        which makes prefill a fifth faster."""
        return 2 if self.tile_size == 1 and not self.quantized else 1

    @property
    def piece(self) -> int:
        """Keys per copy: a run that never crosses a page or a block. Decoding is bound by
        memory, and with short runs it reads less past a sequence's end."""
        return math.gcd(self.page_size, _SHORT if self.tile_size == 1 else _BLOCK)


class _Tile(NamedTuple):
    """One thread block's share of the work. The first four are as in Tiles."""

    seq: Array
    start: Array
    size: Array
    end: Array
    lead: Array  # Tokens copied ahead of `start`: copies have one size, and must not overrun.
    first_head: Array
    first_key: Array
    steps: Array


class _Stream(NamedTuple):
    """A ring of shared-memory buffers that K or V flows through."""

    buffers: Ref
    ready: Ref
    ranges: Ref = None  # If quantized. All heads', by 16 cells: one head's are too narrow to copy.


def paged_attention(
    q: Float[Array, "tokens heads head_dim"], cache: Cache, tiles: Tiles, *, window: int | None
) -> Float[Array, "tokens heads head_dim"]:
    quantized = isinstance(cache, QuantizedCache)
    pool, ranges = (
        (cache.codes, cache.ranges.reshape(len(cache.codes) // 16, -1, 64))
        if isinstance(cache, QuantizedCache)
        else (cache, None)
    )
    tokens, all_heads, head_dim = q.shape
    _, vectors, width = pool.shape
    group = all_heads // (vectors // 2)
    heads = heads_per_tile(group)
    head_tiles = all_heads // heads
    splits = count_splits(tiles, head_tiles, window, _BLOCK)
    shape = _Shape(tiles.size, heads, group, tiles.page_size, window, splits, quantized)
    grid = (len(tiles.seq), shape.splits, head_tiles)

    stream = _Stream(
        swizzled((shape.stages, _BLOCK, width), pool.dtype),
        plgpu.Barrier(
            num_arrivals=_BLOCK // shape.piece * (1 + quantized), num_barriers=shape.stages
        ),
        None
        if ranges is None
        else plgpu.SMEM((shape.stages, _BLOCK // 16, *ranges.shape[1:]), q.dtype),
    )
    out, log_weights = plgpu.kernel(
        partial(_kernel, shape),
        out_type=(
            jax.ShapeDtypeStruct((shape.splits * tokens, all_heads, head_dim), q.dtype),
            jax.ShapeDtypeStruct((*grid, TILE_ROWS), jnp.float32),
        ),
        # Only CUDA's first grid dimension can exceed 65,535.
        grid=(math.prod(grid),),
        grid_names=("block",),
        scratch_types=[
            plgpu.SMEM((TILE_ROWS, head_dim), q.dtype, transforms=()),
            swizzled((TILE_ROWS, head_dim), q.dtype),
            swizzled((_BLOCK, head_dim), q.dtype) if quantized else None,
            plgpu.Barrier(num_arrivals=heads),
            stream,
            stream,
        ],
        compiler_params=mosaic.options(),
        kernel_name="paged_attention",
    )(
        q,
        pool,
        ranges,
        tiles.page_table,
        jnp.stack([tiles.seq, tiles.start, tiles.count, tiles.end], 1),
    )
    if shape.splits == 1:
        return out
    return _merge_splits(out.reshape(shape.splits, *q.shape), log_weights, tiles)


def _kernel(
    shape: _Shape,
    q_ref: Ref,
    pool_ref: Ref,
    ranges_ref: Ref,
    table_ref: Ref,
    tiles_ref: Ref,
    out_ref: Ref,
    log_weights_ref: Ref,
    rows_smem: Ref,
    q_smem: Ref,
    floats_smem: Ref,
    q_ready: Ref,
    keys: _Stream,
    values: _Stream,
) -> None:
    tokens, head_tiles = q_ref.shape[0], log_weights_ref.shape[2]
    rest, head_tile = mosaic.divide(lax.axis_index("block"), head_tiles)
    index, split = mosaic.divide(rest, shape.splits)
    tile = _locate(shape, tiles_ref.at[index], head_tile, split, tokens)

    head = lax.div(tile.first_head, shape.group)

    def fetch(stream: _Stream, part: int, step: Array) -> None:
        @pl.when(step < tile.steps)
        def copy_block() -> None:
            stage = lax.rem(step, shape.stages)
            copy = partial(plgpu.copy_gmem_to_smem, barrier=stream.ready.at[stage])
            for index, cell in enumerate(_cells(shape, tile, table_ref, step)):
                cells, rows = pl.ds(cell, shape.piece), pl.ds(index * shape.piece, shape.piece)
                copy(pool_ref.at[cells, 2 * head + part], stream.buffers.at[stage, rows])
                if shape.quantized:
                    cells = pl.ds(lax.div(cell, 16), shape.piece // 16)
                    rows = pl.ds(index * shape.piece // 16, shape.piece // 16)
                    copy(ranges_ref.at[cells], stream.ranges.at[stage, rows])

    @contextmanager
    def take(stream: _Stream, part: int, step: Array) -> Iterator[Ref]:
        """A block as floats. Its buffer is refilled as soon as it is free."""
        stage = lax.rem(step, shape.stages)
        plgpu.barrier_wait(stream.ready.at[stage])
        if shape.quantized:
            first = 2 * (2 * head + part)
            scale, zero = (mosaic.load_column(stream.ranges.at[stage], first + i) for i in (0, 1))
            _dequantize(stream.buffers.at[stage], scale, zero, floats_smem)
            fetch(stream, part, step + shape.stages)
            yield floats_smem
        else:
            yield stream.buffers.at[stage]
            fetch(stream, part, step + shape.stages)

    def attend(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """One block of an online softmax, in base 2."""
        acc, top, total = carry
        key = tile.first_key + step * _BLOCK
        with take(keys, 0, step) as k_smem:
            scores = _scores(q_smem, k_smem)
        scores = _mask(shape, tile, scores, key)

        scale = q_smem.shape[1] ** -0.5 * math.log2(math.e)
        new_top = jnp.maximum(top, scores.max(axis=1) * scale)
        decay = jnp.exp2(top - new_top)
        weights = jnp.exp2(scores * scale - per_row(new_top, scores))
        total = total * decay + weights.sum(axis=1)

        with take(values, 1, step) as v_smem:
            pl.when(key + _BLOCK > tile.end)(lambda: _zero_rows_from(v_smem, tile.end - key))
            acc = _accumulate(acc * per_row(decay, acc), weights.astype(v_smem.dtype), v_smem)
        return acc, new_top, total

    @pl.when(tile.size > 0)
    def run() -> None:
        _fetch_queries(shape, tile, q_ref, rows_smem, q_ready)

        @pl.loop(0, shape.stages)
        def fill_rings(step: Array) -> None:
            fetch(keys, 0, step)
            fetch(values, 1, step)

        plgpu.barrier_wait(q_ready)
        _copy_rows(rows_smem, q_smem)
        empty = (
            plgpu.layout_cast(jnp.zeros(q_smem.shape, jnp.float32), MATRIX),
            plgpu.layout_cast(jnp.full(TILE_ROWS, NO_SCORE, jnp.float32), COLUMN),
            plgpu.layout_cast(jnp.zeros(TILE_ROWS, jnp.float32), COLUMN),
        )
        acc, top, total = lax.fori_loop(0, tile.steps, attend, empty)

        total = jnp.maximum(total, 1e-30)
        q_smem[...] = (acc * per_row(1 / total, acc)).astype(q_smem.dtype)
        _copy_rows(q_smem, rows_smem)
        _write_out(shape, tile, rows_smem, out_ref, split * tokens + tile.start)
        if shape.splits > 1:
            log_weights_ref[index, split, head_tile] = top + jnp.log2(total)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _locate(shape: _Shape, tile_ref: Ref, head_tile: Array, split: Array, tokens: int) -> _Tile:
    seq, start, size, end = (tile_ref[i] for i in range(4))
    first: Any = 0
    if shape.window:
        first = lax.div(jnp.maximum(end - size + 1 - shape.window, 0), _BLOCK)
    last = lax.div(end + _BLOCK - 1, _BLOCK)
    share = lax.div(last - first + shape.splits - 1, shape.splits)
    first += split * share
    steps = jnp.maximum(jnp.minimum(last - first, share), 0)
    lead = jnp.maximum(start + shape.tile_size - tokens, 0)
    return _Tile(seq, start, size, end, lead, head_tile * shape.heads, first * _BLOCK, steps)


def _cells(shape: _Shape, tile: _Tile, table_ref: Ref, step: Array) -> Iterator[Array]:
    """Where each piece of a block starts. Those past the end repeat the last, which L2 holds."""
    last = lax.div(tile.end - 1, shape.piece) * shape.piece
    for offset in range(0, _BLOCK, shape.piece):
        key = jnp.minimum(tile.first_key + step * _BLOCK + offset, last)
        if offset == 0 or shape.page_size % _BLOCK:
            page = table_ref[tile.seq, lax.div(key, shape.page_size)]
        yield pl.multiple_of(page * shape.page_size + lax.rem(key, shape.page_size), 16)


def _dequantize(words_smem: Ref, scale: Array, zero: Array, floats_smem: Ref) -> None:
    words, dtype = plgpu.load(words_smem, layout=MATRIX), floats_smem.dtype
    bits = 16 * words.shape[1] // floats_smem.shape[1]
    # Counted from the middle of their range, codes give small products, which round little.
    half = plgpu.layout_cast(jnp.full(_BLOCK, 2 ** (bits - 1), dtype), COLUMN)
    middle = (zero.astype(jnp.float32) + scale.astype(jnp.float32) * 2 ** (bits - 1)).astype(dtype)
    planes = [
        mosaic.decode_plane(words, plane, bits, half) * per_row(scale, words)
        + per_row(middle, words)
        for plane in range(16 // bits)
    ]
    floats_smem[...] = jnp.concatenate(planes, axis=1)
    plgpu.commit_smem()


def _fetch_queries(shape: _Shape, tile: _Tile, q_ref: Ref, rows_smem: Ref, ready: Ref) -> None:
    @pl.loop(0, shape.heads)
    def copy_head(head: Array) -> None:
        plgpu.copy_gmem_to_smem(
            q_ref.at[pl.ds(tile.start - tile.lead, shape.tile_size), tile.first_head + head],
            rows_smem.at[pl.ds(head * shape.tile_size, shape.tile_size)],
            ready,
        )


def _write_out(shape: _Shape, tile: _Tile, rows_smem: Ref, out_ref: Ref, start: Array) -> None:
    def write(token: Array | int, count: int) -> None:
        @pl.loop(0, shape.heads)
        def copy_head(head: Array) -> None:
            plgpu.copy_smem_to_gmem(
                rows_smem.at[pl.ds(head * shape.tile_size + tile.lead + token, count)],
                out_ref.at[pl.ds(start + token, count), tile.first_head + head],
            )

    # The rest of a partial tile is a neighbour's, so its tokens leave one by one.
    pl.when(tile.size == shape.tile_size)(lambda: write(0, shape.tile_size))
    if shape.tile_size > 1:
        pl.loop(0, lax.rem(tile.size, shape.tile_size))(lambda token: write(token, 1))


def _mask(shape: _Shape, tile: _Tile, scores: Array, key: Array) -> Array:
    """Hide later keys and those behind the window. Most blocks hold neither, and skip the work."""
    position = tile.end - tile.size  # Of the first token.

    def masked() -> Array:
        row, column = (_iota(scores.shape, axis) for axis in (0, 1))
        distance = (position - tile.lead - key) + lax.rem(row, shape.tile_size) - column
        visible = distance >= 0
        if shape.window:
            visible &= distance < shape.window
        return jnp.where(visible, scores, -jnp.inf)

    on_edge = key + _BLOCK > position + 1
    if shape.window:
        on_edge |= key < tile.end - shape.window
    return lax.cond(on_edge, masked, lambda: scores)


def _zero_rows_from(v_smem: Ref, first: Array) -> None:
    """A recycled page may hold NaN past the sequence's end, and a zero weight would not hide it."""
    for column in range(0, v_smem.shape[1], 64):  # In panels, to spare registers.
        panel = v_smem.at[:, pl.ds(column, 64)]
        panel[...] = jnp.where(_iota(panel.shape, 0) < first, panel[...], 0)
    plgpu.commit_smem()


def _copy_rows(source: Ref, target: Ref) -> None:
    """Move between plain rows, which copies can address singly, and wgmma's swizzled tiles."""
    layout = plgpu.Layout.SMEM_GMEM_COPY(source.shape, source.dtype, 128)
    target[...] = plgpu.load(source, layout=layout, optimized=False)
    plgpu.commit_smem()


def _scores(q_smem: Ref, k_smem: Ref) -> Array:
    # Q must stay in shared memory. Given a register operand that outlives the loop, ptxas 13.0
    # reuses its registers for the softmax weights at head size 64, and the results are wrong.
    def multiply(acc: Ref) -> Array:
        plgpu.wgmma(acc, q_smem, k_smem.transpose((1, 0)))
        return acc[...]

    return pl.run_scoped(multiply, plgpu.ACC((TILE_ROWS, k_smem.shape[0]), jnp.float32))


def _accumulate(acc: Array, weights: Array, v_smem: Ref) -> Array:
    return pl.run_state(lambda ref: plgpu.wgmma(ref, weights, v_smem))(plgpu.ACC.init(acc))


def _iota(shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=MATRIX)


def _merge_splits(
    parts: Float[Array, "splits tokens heads head_dim"],
    log_weights: Float[Array, "tiles splits head_tiles rows"],
    tiles: Tiles,
) -> Float[Array, "tokens heads head_dim"]:
    """The kernel leaves its weights by tile and row, and the merge wants them by token."""
    splits, tokens, heads, _ = parts.shape
    token = jnp.arange(tokens)
    within = token[:, None] - tiles.start
    tile = jnp.argmax((within >= 0) & (within < tiles.count), axis=1)
    row = token - jnp.minimum(tiles.start, tokens - tiles.size)[tile]
    used_rows = heads // log_weights.shape[2] * tiles.size
    by_token = log_weights[..., :used_rows].reshape(-1, splits, heads, tiles.size)
    logs = [by_token[tile, split, :, row][..., None] for split in range(splits)]
    return merge_splits(parts, logs)
