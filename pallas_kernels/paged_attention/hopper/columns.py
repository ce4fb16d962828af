"""Attention with transposed products: keys form a wgmma's 64 rows, and queries its columns, which
come in eights. Column c holds head `c % heads` of token `c // heads`.

This suits tiles with too few queries to fill the rows, and heads so wide that the results of 64
queries would not fit in the registers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels import mosaic
from pallas_kernels.mosaic import MATRIX, ROW, Ref, per_column, swizzled
from pallas_kernels.paged_attention.hopper.parts import Parts
from pallas_kernels.paged_attention.hopper.sinks import sink_scores
from pallas_kernels.paged_attention.hopper.streams import Stream
from pallas_kernels.paged_attention.hopper.work import Shape, Tile
from pallas_kernels.paged_attention.tiles import NO_SCORE

_WIDEST_COPY = 256  # The most elements that an asynchronous copy takes along one axis.


def count(shape: Shape) -> int:
    """Those past the last token's last head may hold anything, and are never read."""
    return pl.cdiv(shape.tile_size * shape.heads, 8) * 8


class Scratch(NamedTuple):
    # A vector for each column, as copies need it: first queries, then results.
    panels: list[Ref]
    queries: Ref  # As wgmma reads them.
    weights: Ref
    ready: Ref

    @classmethod
    def declare(cls, shape: Shape, q: Array) -> Self:
        columns, head_dim = count(shape), q.shape[2]
        width = min(head_dim, _WIDEST_COPY)
        panels = [plgpu.SMEM((columns, width), q.dtype, transforms=())] * (head_dim // width)
        return cls(
            panels,
            swizzled((columns, head_dim), q.dtype),
            swizzled((columns, shape.block), q.dtype),
            plgpu.Barrier(num_arrivals=shape.tile_size * len(panels)),
        )

    def fetch(self, shape: Shape, token: Array | int, source: Ref) -> None:
        """Start to copy a token's queries. Every token of the tile needs this, spare ones too."""
        for panel, span in self._spans():
            own = panel.at[pl.ds(token * shape.heads, shape.heads)]
            plgpu.copy_gmem_to_smem(source.at[:, span], own, self.ready)

    def take_queries(self) -> None:
        plgpu.barrier_wait(self.ready)
        layout = mosaic.rows_in_warps(self.queries.shape[0], lanes=8, run=8)
        for panel, span in self._spans():
            vectors = plgpu.load(panel, layout=layout, optimized=False)
            mosaic.store(self.queries.at[:, span], vectors)
        plgpu.commit_smem()

    def put_results(self, results: Array) -> None:
        for panel, span in self._spans():
            mosaic.store_transposed(panel, results[span])
        plgpu.commit_smem()

    def write(self, shape: Shape, token: Array | int, target: Ref) -> None:
        """Start to copy a token's results out."""
        for panel, span in self._spans():
            own = panel.at[pl.ds(token * shape.heads, shape.heads)]
            plgpu.copy_smem_to_gmem(own, target.at[:, span])

    def _spans(self) -> list[tuple[Ref, slice]]:
        """Each panel, with the elements of a head that it holds."""
        width = self.panels[0].shape[1]
        return [(panel, slice(i * width, (i + 1) * width)) for i, panel in enumerate(self.panels)]


class Softmax(NamedTuple):
    """An online softmax in base 2 for each column, and the values that it has weighted so far."""

    acc: Array  # [head_dim, columns]
    top: Array
    total: Array

    @classmethod
    def empty(cls, shape: Shape, head_dim: int) -> Self:
        return cls(
            plgpu.layout_cast(jnp.zeros((head_dim, count(shape)), jnp.float32), MATRIX),
            plgpu.layout_cast(jnp.full(count(shape), NO_SCORE, jnp.float32), ROW),
            plgpu.layout_cast(jnp.zeros(count(shape), jnp.float32), ROW),
        )

    @classmethod
    def start(
        cls, shape: Shape, tile: Tile, parts: Parts | None, head_dim: int, sinks_ref: Ref | None
    ) -> "Softmax":
        """From the tile's sinks and its shared parts."""

        def add(state: Softmax, first_row: Array) -> Softmax:
            assert parts
            acc, top, total = state
            rows = parts.values.at[tile.head_tile, pl.ds(first_row, count(shape))]
            values = mosaic.load_transposed(rows)
            # One by one, since a vector would be read in pairs, and `first_row` may be odd.
            column, log_total = _indexes(shape), top
            for index in range(shape.tile_size * shape.heads):
                own = parts.log_totals[tile.head_tile, first_row + index]
                log_total = jnp.where(column == index, own, log_total)

            new_top = jnp.maximum(top, log_total)
            decay, weight = jnp.exp2(top - new_top), jnp.exp2(log_total - new_top)
            acc = acc * per_column(decay, acc) + values * per_column(weight, acc)
            return Softmax(acc, new_top, total * decay + weight)

        state: Softmax = cls.empty(shape, head_dim)
        if sinks_ref is not None:
            top = sink_scores(shape, tile, sinks_ref, _indexes(shape))
            state = Softmax(state.acc, top, state.total + 1)
        return state if parts is None else parts.fold(shape, tile, add, state)

    def finish(self) -> Array:
        return self.acc * per_column(1 / self.total, self.acc)

    @property
    def log_total(self) -> Array:
        return self.top + jnp.log2(self.total)


def take_keys(
    keys: Stream, values: Stream, scratch: Scratch, sees: Callable[[Array], Array], softmax: Softmax
) -> Softmax:
    """The streams have started. `sees` says which of a block's keys each column attends to."""
    shape, tile = keys.shape, keys.tile

    operand = mosaic.unhoisted if shape.wide else lambda smem: smem

    def take_block(step: Array, carry: Any) -> tuple[Array, Array, Array]:
        acc, top, totals = carry
        with keys.take(step) as k_smem:
            scores = mosaic.product(operand(k_smem), operand(scratch.queries).transpose((1, 0)))
        key = tile.first_key + step * shape.block + mosaic.iota(scores.shape, 0)
        scores = jnp.where(sees(key), scores * shape.scale, -jnp.inf)

        new_top = jnp.maximum(top, scores.max(axis=0))
        decay = jnp.exp2(top - new_top)
        weights = jnp.exp2(scores - per_column(new_top, scores))
        totals = totals * per_column(decay, totals) + weights
        mosaic.store_transposed(scratch.weights, weights)
        plgpu.commit_smem()

        with values.take(step) as v_smem:
            operands = operand(v_smem).transpose((1, 0)), scratch.weights.transpose((1, 0))
            acc = mosaic.add_product(acc * per_column(decay, acc), *operands)
        return acc, new_top, totals

    # Summed over the rows only at the end, since that takes all four warps.
    share = softmax.total * (1 / shape.block)
    totals = plgpu.layout_cast(lax.broadcast_in_dim(share, (shape.block, len(share)), [1]), MATRIX)
    acc, top, totals = lax.fori_loop(0, tile.steps, take_block, (softmax.acc, softmax.top, totals))
    return Softmax(acc, top, jnp.maximum(totals.sum(axis=0), 1e-30))


def token_of_column(shape: Shape) -> Array:
    return lax.div(_indexes(shape), shape.heads)


def _indexes(shape: Shape) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (count(shape),), 0, layout=ROW)
