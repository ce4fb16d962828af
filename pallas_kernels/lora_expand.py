"""All that follows a matmul with adapters, for sm_90, in Pallas (Mosaic GPU).

The matmul has multiplied by the adapters' A as well, so each row holds its outputs and then its
ranks. This kernel keeps the ranks of the row's own adapter, multiplies them by B, adds that to the
outputs, and applies the gate and the residual.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int32

from pallas_kernels import mosaic
from pallas_kernels.gates import Gate, apply_gate
from pallas_kernels.mosaic import COLUMN, MATRIX, Ref, per_row, swizzled

_SIDE = 64  # The rows of a wgmma.


class _Operands(NamedTuple):
    products: Any
    b: Any
    first_ranks: Any  # Of each row's adapter, within a band. Padded to whole tiles.
    residual: Any


class _Shared(NamedTuple):
    low: Ref  # This and the next two have a slot for each part.
    b: Ref
    outputs: Ref
    results: Ref  # The residual first.
    ready: Ref


def lora_expand(
    products: Float[Array, "padded_rows outputs_and_ranks"],
    b: Float[Array, "outputs ranks"],
    places: Int32[Array, " rows"],
    *,
    num_places: int,
    bands: int,
    gate: Gate | None = None,
    residual: Float[Array, "rows results"] | None = None,
) -> Float[Array, "rows results"]:
    """Each of the `bands` is an equal run of the outputs, with ranks of its own. Those are shared
    equally among the places. A row whose place is -1 has no adapter. The products have
    a multiple of 8 rows, and of 64 columns."""
    rows, (outputs, ranks), parts = len(places), b.shape, 2 if gate else 1
    assert len(products) == pl.cdiv(rows, 8) * 8 and outputs % (64 * math.lcm(parts, bands)) == 0
    tiles, chunk = pl.cdiv(rows, _SIDE), math.gcd(ranks, 64)
    height = pl.cdiv(rows, 8 * tiles) * 8
    # Narrow tiles spread few rows over more multiprocessors. But a copy takes multiples of 128
    # bytes, and in the swizzled layout it cannot end inside eight rows.
    width = 32 if tiles == 1 and rows % 8 == 0 else 64
    shared = _Shared(
        low=swizzled((parts, ranks // chunk, _SIDE, chunk), b.dtype),
        b=swizzled((parts, ranks // chunk, width, chunk), b.dtype),
        outputs=swizzled((parts, _SIDE, width), b.dtype),
        results=(plgpu.SMEM if rows % 8 else swizzled)((_SIDE, width), b.dtype),
        ready=plgpu.Barrier(num_arrivals=parts * (2 * ranks // chunk + 1) + (residual is not None)),
    )
    first_ranks = jnp.pad(places * (ranks // num_places), (0, _SIDE))
    return plgpu.kernel(
        partial(_kernel, height, ranks // num_places, bands, gate),
        out_type=jax.ShapeDtypeStruct((rows, outputs // parts), b.dtype),
        grid=(tiles * outputs // parts // width,),
        grid_names=("block",),
        scratch_types=[shared],
        compiler_params=mosaic.options(unsafe_no_auto_barriers=True, reduction_scratch_bytes=0),
        kernel_name="lora_expand",
    )(_Operands(products, b, first_ranks, residual))


def _kernel(
    height: int,
    own_ranks: int,
    bands: int,
    gate: Gate | None,
    refs: _Operands,
    out_ref: Ref,
    smem: _Shared,
) -> None:
    (parts, chunks, width, chunk), (outputs, ranks) = smem.b.shape, refs.b.shape
    column, tile = mosaic.divide(lax.axis_index("block"), pl.cdiv(out_ref.shape[0], height))
    rows, staged = pl.ds(tile * height, height), pl.ds(0, height)
    live = min(height, out_ref.shape[0])
    own = pl.ds(tile * height, live), pl.ds(column * width, width)
    copy = partial(plgpu.copy_gmem_to_smem, barrier=smem.ready)
    load = partial(plgpu.load, layout=MATRIX)

    for part in range(parts):
        first = part * out_ref.shape[1] + column * width
        band = outputs + lax.div(first, outputs // bands) * ranks
        for index in range(chunks):
            copy(
                refs.b.at[pl.ds(first, width), pl.ds(index * chunk, chunk)], smem.b.at[part, index]
            )
            low = refs.products.at[rows, pl.ds(band + index * chunk, chunk)]
            copy(low, smem.low.at[part, index, staged])
        copy(refs.products.at[rows, pl.ds(first, width)], smem.outputs.at[part, staged])
    if refs.residual is not None:
        copy(refs.residual.at[own], smem.results.at[pl.ds(0, live)])
    first_ranks = refs.first_ranks.at[pl.ds(tile * height, _SIDE)]
    first_rank = plgpu.load(first_ranks, layout=COLUMN, optimized=False)
    plgpu.barrier_wait(smem.ready)

    def with_delta(part: int) -> Array:
        # The rows past `height` hold anything. Their results are never stored.
        y = load(smem.outputs.at[part]).astype(jnp.float32)
        for index in range(chunks):
            low = load(smem.low.at[part, index])
            rank = index * chunk + mosaic.iota(low.shape, 1) - per_row(first_rank, low)
            low = jnp.where((rank >= 0) & (rank < own_ranks), low, 0)
            y = mosaic.add_product(y, low, smem.b.at[part, index].transpose((1, 0)))
        return y

    y = apply_gate(gate, with_delta(0), with_delta(1)) if gate else with_delta(0)
    if refs.residual is not None:
        y += load(smem.results, optimized=live % 8 == 0).astype(jnp.float32)
    mosaic.store(smem.results, y)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(smem.results.at[pl.ds(0, live)], out_ref.at[own])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
