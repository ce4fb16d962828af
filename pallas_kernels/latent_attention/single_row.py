"""All that lies between the projections and attention, for a step of one token, on sm_90.

XLA needs six launches for this, and each takes longer than its work. Here a warpgroup absorbs one
panel of one head's query, and one more normalises, rotates and stores the token's cell.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int32

from pallas_kernels import mosaic
from pallas_kernels.jax_internals import writing_refs
from pallas_kernels.latent_attention.tiling import PANEL, aligned
from pallas_kernels.mosaic import COLUMN, MATRIX, ROW, Ref, load_wide, per_row
from pallas_kernels.prepare_qkv import Rotation


def prepare_row(
    q: Float[Array, "heads query_dim"],
    latents: Float[Array, " width"],
    expansion: Float[Array, "rows rank"],
    norm_scale: Float[Array, " rank"],
    rotation: Rotation,
    cache: Float[Array, "cells 1 cell_dim"],
    cells: Int32[Array, "1"],
    *,
    norm_eps: float,
) -> tuple[
    Float[Array, "aligned_heads rank"],
    Float[Array, "aligned_heads rope_dim"],
    Float[Array, "cells 1 cell_dim"],
]:
    """Returns the two parts of the queries, and the cache with the token's cell written. The last
    head is repeated until `latent_attention` needs no padding.

    `latents` ends with the latent and the shared key. `expansion` begins with each head's matrix
    for its keys. Both are whole, since a slice would be copied.
    """
    rank, heads = expansion.shape[1], aligned(len(q))
    rope_dim, pool = cache.shape[2] - rank, jax.new_ref(cache)
    assert (q.shape[1] - rope_dim) % PANEL == 0
    kernel = plgpu.kernel(
        partial(_kernel, pool, norm_eps),
        out_type=tuple(jax.ShapeDtypeStruct((heads, n), q.dtype) for n in (rank, rope_dim)),
        grid=(heads * rank // PANEL + 1,),
        grid_names=("block",),
        compiler_params=mosaic.options(),
        kernel_name="prepare_row",
    )
    q_latent, q_rope = writing_refs(kernel)(q, latents, expansion, norm_scale, rotation, cells)
    return q_latent, q_rope, jax.freeze(pool)


def _kernel(
    pool_ref: Ref,
    eps: float,
    q_ref: Ref,
    latents_ref: Ref,
    expansion_ref: Ref,
    scale_ref: Ref,
    rotation: Any,
    cells_ref: Ref,
    q_latent_ref: Ref,
    q_rope_ref: Ref,
) -> None:
    (heads, rank), rope_dim = q_latent_ref.shape, q_rope_ref.shape[1]
    nope_dim = q_ref.shape[1] - rope_dim
    head, panel = mosaic.divide(lax.axis_index("block"), rank // PANEL)
    source = jnp.minimum(head, q_ref.shape[0] - 1)

    def rotate(vector: Ref, target: Ref) -> None:
        halves = [pl.ds(first, rope_dim // 2) for first in (0, rope_dim // 2)]
        tables = Rotation(*(load_wide(table.at[0], ROW) for table in rotation))
        turned = tables.turn(*(load_wide(vector.at[half], ROW) for half in halves))
        for half, part in zip(halves, turned, strict=True):
            mosaic.store(target.at[half], part)

    @pl.when(head < heads)
    def absorb() -> None:
        columns = pl.ds(panel * PANEL, PANEL)
        sums = plgpu.layout_cast(jnp.zeros((PANEL, PANEL), jnp.float32), MATRIX)
        for first in range(0, nope_dim, PANEL):
            rows = pl.ds(source * nope_dim + first, PANEL)
            query = load_wide(q_ref.at[source, pl.ds(first, PANEL)], COLUMN)
            sums += load_wide(expansion_ref.at[rows, columns], MATRIX) * per_row(query, sums)
        mosaic.store(q_latent_ref.at[head, columns], sums.sum(axis=0))

    @pl.when((head < heads) & (panel == 0))
    def rotate_query() -> None:
        rotate(q_ref.at[source, pl.ds(nope_dim, rope_dim)], q_rope_ref.at[head])

    @pl.when(head == heads)
    def write_cell() -> None:
        cell, first = pool_ref.at[cells_ref[0], 0], latents_ref.shape[0] - rank - rope_dim
        latent = latents_ref[pl.ds(first, rank)].astype(jnp.float32)
        latent *= lax.rsqrt((latent * latent).sum() / rank + eps)
        mosaic.store(cell.at[pl.ds(0, rank)], latent * scale_ref[...].astype(jnp.float32))
        rotate(latents_ref.at[pl.ds(first + rank, rope_dim)], cell.at[pl.ds(rank, rope_dim)])
