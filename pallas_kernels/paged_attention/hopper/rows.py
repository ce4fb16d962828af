"""What the kernels for tiles of several tokens have in common. Each query head of each token is one
row of a wgmma: row r holds head `r % heads` of token `r // heads`."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels import mosaic
from pallas_kernels.mosaic import COLUMN, MATRIX, Ref, per_row, swizzled
from pallas_kernels.paged_attention.hopper.parts import Parts
from pallas_kernels.paged_attention.hopper.sinks import sink_scores
from pallas_kernels.paged_attention.hopper.work import Shape, Tile, own_heads
from pallas_kernels.paged_attention.tiles import NO_SCORE, TILE_ROWS


class Softmax(NamedTuple):
    """An online softmax in base 2, and the values that it has weighted so far."""

    acc: Array
    top: Array
    total: Array

    @classmethod
    def empty(cls, head_dim: int) -> Self:
        return cls(
            plgpu.layout_cast(jnp.zeros((TILE_ROWS, head_dim), jnp.float32), MATRIX),
            plgpu.layout_cast(jnp.full(TILE_ROWS, NO_SCORE, jnp.float32), COLUMN),
            plgpu.layout_cast(jnp.zeros(TILE_ROWS, jnp.float32), COLUMN),
        )

    def weigh(self, scores: Array, scale: float) -> tuple["Softmax", Array]:
        """Take in a block of scores. The caller adds their weights times the values to `acc`."""
        top = jnp.maximum(self.top, scores.max(axis=1) * scale)
        decay = jnp.exp2(self.top - top)
        weights = jnp.exp2(scores * scale - per_row(top, scores))
        total = self.total * decay + weights.sum(axis=1)
        return Softmax(self.acc * per_row(decay, self.acc), top, total), weights

    def add_values(self, weights: Array, v_smem: Ref) -> "Softmax":
        return self._replace(acc=mosaic.add_product(self.acc, weights.astype(v_smem.dtype), v_smem))

    @classmethod
    def start(
        cls,
        shape: Shape,
        tile: Tile,
        parts: Parts | None,
        head_dim: int,
        sinks_ref: Ref | None = None,
    ) -> "Softmax":
        """From the tile's sinks and its shared parts. Spare rows take in whatever follows those,
        and are not stored."""

        def add(state: Softmax, first_row: Array) -> Softmax:
            assert parts
            rows = tile.head_tile, pl.ds(first_row, TILE_ROWS)
            log_total = mosaic.load_wide(parts.log_totals.at[rows], COLUMN)
            values = mosaic.load_wide(parts.values.at[rows], MATRIX)
            top = jnp.maximum(state.top, log_total)
            decay, weight = jnp.exp2(state.top - top), jnp.exp2(log_total - top)
            acc = state.acc * per_row(decay, values) + values * per_row(weight, values)
            return Softmax(acc, top, state.total * decay + weight)

        state: Softmax = cls.empty(head_dim)
        if sinks_ref is not None:
            top = sink_scores(shape, tile, sinks_ref, _indexes())
            state = Softmax(state.acc, top, state.total + 1)
        return state if parts is None else parts.fold(shape, tile, add, state)

    def finish(self) -> tuple[Array, Array]:
        """The attended values, and the log of the softmax's denominator."""
        total = jnp.maximum(self.total, 1e-30)
        return self.acc * per_row(1 / total, self.acc), self.top + jnp.log2(total)


def plain_rows(shape: Shape, q: Array, *leading: int) -> Any:
    """Shared memory for a tile's vectors, in the order of the batch, as copies need it."""
    tokens = pl.cdiv(TILE_ROWS, shape.heads)
    return plgpu.SMEM((*leading, tokens, shape.heads, q.shape[2]), q.dtype, transforms=())


def tiled_rows(q: Array, *leading: int) -> Any:
    """The same vectors as wgmma reads them. Q must stay in shared memory: given a register operand
    that outlives the loop, ptxas 13.0 reuses its registers at head size 64, with wrong results."""
    return swizzled((*leading, TILE_ROWS, q.shape[2]), q.dtype)


def fetch_queries(shape: Shape, tile: Tile, q_ref: Ref, plain: Ref, ready: Ref) -> None:
    """Spare rows get the tokens that follow, or zeros past the batch's end."""
    source = q_ref.at[pl.ds(tile.start, shape.tile_size), own_heads(shape, tile)]
    plgpu.copy_gmem_to_smem(source, plain.at[pl.ds(0, shape.tile_size)], ready)


def to_tiled(plain: Ref, tiled: Ref) -> None:
    tiled[...] = load_flat(plain, _copy_layout(tiled))
    plgpu.commit_smem()


def write_out(
    shape: Shape, tile: Tile, values: Array, tiled: Ref, plain: Ref, out_ref: Ref
) -> None:
    tiled[...] = values.astype(tiled.dtype)
    store_flat(plain, plgpu.load(tiled, layout=_copy_layout(tiled), optimized=False))
    plgpu.commit_smem()

    def write(first: Array | int, count: int) -> None:
        target = out_ref.at[pl.ds(tile.start + first, count), own_heads(shape, tile)]
        plgpu.copy_smem_to_gmem(plain.at[pl.ds(first, count)], target)

    # A partial tile is written token by token, since a whole one would overwrite its neighbour.
    pl.when(tile.tokens == shape.tile_size)(lambda: write(0, shape.tile_size))
    pl.loop(0, lax.rem(tile.tokens, shape.tile_size))(lambda token: write(token, 1))


def load_flat(plain: Ref, layout: Any) -> Array:
    return plgpu.load(_flat(plain), layout=layout, optimized=False)


def store_flat(plain: Ref, rows: Array) -> None:
    _flat(plain)[...] = rows


def mask(shape: Shape, tile: Tile, scores: Array, key: Array) -> Array:
    """Hide later keys and those behind the window. Most blocks hold neither, and skip the work."""

    def masked() -> Array:
        last = token_of_row(shape) + (tile.position - key)
        return keep_columns(scores, last - shape.window if shape.window else None, last)

    on_edge = key + shape.block > tile.position + 1
    if shape.window:
        on_edge |= key < tile.end - shape.window
    return lax.cond(on_edge, masked, lambda: scores)


def token_of_row(shape: Shape) -> Array:
    return lax.div(_indexes(), shape.heads)


def keep_columns(scores: Array, after: Array | None, last: Array) -> Array:
    """Hide the scores outside each row's range."""
    column = mosaic.iota(scores.shape, 1)
    visible = column <= per_row(last, scores)
    if after is not None:
        visible &= column > per_row(after, scores)
    return jnp.where(visible, scores, -jnp.inf)


def _indexes() -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (TILE_ROWS,), 0, layout=COLUMN)


def _flat(plain: Ref) -> Ref:
    tokens, heads, head_dim = plain.shape
    return plain.reshape(tokens * heads, head_dim).at[pl.ds(0, TILE_ROWS)]


def _copy_layout(tiled: Ref) -> Any:
    return plgpu.Layout.SMEM_GMEM_COPY(tiled.shape, tiled.dtype, 128)
