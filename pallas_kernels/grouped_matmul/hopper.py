"""The grouped matmul for sm_90, in Pallas (Mosaic GPU).

The weights are wgmma's wide operand, so that a tile can have as few as 8 rows. A warpgroup takes
one tile and two panels of its expert's outputs: a gate and what it gates, or else two neighbours.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels import mosaic
from pallas_kernels.gates import apply_gate
from pallas_kernels.grouped_matmul.groups import PANEL
from pallas_kernels.mosaic import Ref, swizzled

_STAGING_BYTES = 100 * 1024  # Lets two thread blocks share a multiprocessor.


def grouped_matmul(x: Array, weights: Array, expert: Array) -> Array:
    (tiles, size, inputs), (_, parts, outputs, _) = x.shape, weights.shape
    stages = _STAGING_BYTES // ((2 * PANEL + size) * PANEL * x.dtype.itemsize)
    return plgpu.kernel(
        partial(_kernel, parts == 2),
        out_type=jax.ShapeDtypeStruct((tiles, size, outputs), x.dtype),
        grid=(tiles * parts * outputs // (2 * PANEL),),
        grid_names=("block",),
        scratch_types=[
            swizzled((stages, size, PANEL), x.dtype),
            swizzled((stages, 2, PANEL, PANEL), x.dtype),
            plgpu.Barrier(num_arrivals=3, num_barriers=stages),
        ],
        compiler_params=mosaic.options(unsafe_no_auto_barriers=True),
        kernel_name="grouped_matmul",
    )(x, weights.reshape(len(weights), -1, inputs), expert)


def _kernel(
    gated: bool,
    x_ref: Ref,
    weights_ref: Ref,
    expert_ref: Ref,
    out_ref: Ref,
    x_smem: Ref,
    weights_smem: Ref,
    ready: Ref,
) -> None:
    (experts, rows, inputs), (stages, size, _) = weights_ref.shape, x_smem.shape
    steps, blocks = inputs // PANEL, rows // (2 * PANEL)
    tile, block = mosaic.divide(lax.axis_index("block"), blocks)
    expert = expert_ref[tile]
    panels = [
        pl.ds((i * blocks + block if gated else 2 * block + i) * PANEL, PANEL) for i in (0, 1)
    ]

    def fetch(step: Array) -> None:
        stage, columns = lax.rem(step, stages), pl.ds(step * PANEL, PANEL)
        copy = partial(plgpu.copy_gmem_to_smem, barrier=ready.at[stage])
        for i, panel in enumerate(panels):
            copy(weights_ref.at[expert, panel, columns], weights_smem.at[stage, i])
        copy(x_ref.at[tile, :, columns], x_smem.at[stage])

    def accumulate(*accs: Ref) -> list[Array]:
        @pl.loop(0, steps)
        def multiply(step: Array) -> None:
            stage = lax.rem(step, stages)
            plgpu.barrier_wait(ready.at[stage])
            for i, acc in enumerate(accs):
                plgpu.wgmma(acc, weights_smem.at[stage, i], x_smem.at[stage].transpose((1, 0)))
            plgpu.wgmma_wait(0)
            plgpu.commit_smem()  # Orders every warp's reads of this stage before the next copies.
            pl.when(step + stages < steps)(lambda: fetch(step + stages))

        return [acc[...] for acc in accs]

    @pl.when(expert < experts)
    def run() -> None:
        pl.loop(0, min(stages, steps))(fetch)
        sums = pl.run_scoped(accumulate, *[plgpu.ACC((PANEL, size), jnp.float32)] * 2)
        for i, result in enumerate([apply_gate("silu", *sums)] if gated else sums):
            mosaic.store_transposed(x_smem.at[i], result)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(x_smem.at[i], out_ref.at[tile, :, panels[i]])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
