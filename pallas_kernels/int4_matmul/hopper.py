"""W4A16 for sm_90, in Pallas (Mosaic GPU).

The weights are dequantized in registers and are wgmma's wide operand, so that the activations
can be its narrow one: they are padded to 8 rows and not to 64. A warpgroup takes 64 outputs and
one split of the inputs.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.int4_matmul.weights import Int4Weights

Ref = Any  # Pallas has no public type for the views that `.at` returns.

_OUTPUTS, _PANEL = 64, 128  # The weights that one wgmma multiplies.
_FULL_GRID = 256
_MAX_SPLITS = 8


def int4_matmul(
    x: Float[Array, "rows inputs"], weights: Int4Weights
) -> Float[Array, "rows outputs"]:
    outputs, inputs = weights.shape
    rows = -(-len(x) // 8) * 8
    width = 2 * _PANEL if inputs % (2 * _PANEL) == 0 and rows <= 32 else _PANEL  # Of a step.
    most_splits = max(1, min(_MAX_SPLITS, _FULL_GRID * _OUTPUTS // outputs))
    splits = max(n for n in range(1, most_splits + 1) if inputs // width % n == 0)
    steps = inputs // width // splits
    stages = min(4 if rows <= 64 else 2, steps)

    per_block = plgpu.SMEM((stages, width // weights.block, _OUTPUTS), x.dtype)
    partial_sums = plgpu.kernel(
        partial(_kernel, steps),
        out_type=jax.ShapeDtypeStruct((splits, outputs, rows), jnp.float32),
        grid=(outputs // _OUTPUTS, splits),
        grid_names=("outputs", "split"),
        scratch_types=[
            plgpu.SMEM((stages, rows, width), x.dtype, transforms=_swizzled(64, 128)),
            Int4Weights(
                plgpu.SMEM((stages, _OUTPUTS, width), jnp.int4, transforms=_swizzled(_PANEL, 64)),
                per_block,
                per_block,
            ),
            plgpu.Barrier(num_arrivals=4, num_barriers=stages),
        ],
        kernel_name="int4_matmul",
    )(jnp.pad(x, ((0, rows - len(x)), (0, 0))), weights)
    return partial_sums.sum(axis=0).T[: len(x)].astype(x.dtype)


def _kernel(
    steps: int, x_ref: Ref, weights: Ref, out_ref: Ref, x_smem: Ref, staged: Ref, ready: Ref
) -> None:
    (stages, rows, width), blocks = x_smem.shape, staged.scales.shape[1]
    outputs, split = pl.ds(lax.axis_index("outputs") * _OUTPUTS, _OUTPUTS), lax.axis_index("split")

    def fetch(step: Array | int, stage: Array | int) -> None:
        inputs, own_blocks = (pl.ds((split * steps + step) * n, n) for n in (width, blocks))
        for source, target in (
            (weights.codes.at[outputs, inputs], staged.codes),
            (x_ref.at[:, inputs], x_smem),
            (weights.scales.at[own_blocks, outputs], staged.scales),
            (weights.zeros.at[own_blocks, outputs], staged.zeros),
        ):
            plgpu.copy_gmem_to_smem(source, target.at[stage], ready.at[stage])

    def accumulate(acc: Ref) -> Array:
        @pl.loop(0, steps)
        def multiply(step: Array) -> None:
            stage = lax.rem(step, stages)
            plgpu.barrier_wait(ready.at[stage])
            for first in range(0, width, _PANEL):
                panel = _dequantize(staged, stage, first, width // blocks)
                plgpu.wgmma(acc, panel, x_smem.at[stage, :, pl.ds(first, _PANEL)].transpose((1, 0)))
            plgpu.wgmma_wait(0)
            plgpu.commit_smem()  # Orders our reads of this stage before the copies into it.
            pl.when(step + stages < steps)(lambda: fetch(step + stages, stage))

        return acc[...]

    for stage in range(stages):
        fetch(stage, stage)
    out_ref[split, outputs] = pl.run_scoped(accumulate, plgpu.ACC((_OUTPUTS, rows), jnp.float32))


def _dequantize(staged: Ref, stage: Array, first: int, block: int) -> Array:
    """The panel of weights from input `first` on."""
    codes = staged.codes.at[stage, :, pl.ds(first, _PANEL)]
    codes = plgpu.load(codes, layout=plgpu.Layout.WGMMA_UPCAST_4X)
    codes = plgpu.layout_cast(codes, plgpu.Layout.WGMMA).astype(staged.scales.dtype)

    def spread(table: Ref) -> Array:
        """Each block's entry, across its columns. The choice is made at compile time."""
        entries = [
            plgpu.load(table.at[stage, index], layout=plgpu.Layout.WGMMA.reduce(1))
            for index in range(first // block, (first + _PANEL) // block)
        ]
        wide, *later = (lax.broadcast_in_dim(entry, codes.shape, [0]) for entry in entries)
        for index, entry in enumerate(later, 1):
            column = plgpu.broadcasted_iota(jnp.int32, codes.shape, 1, layout=plgpu.Layout.WGMMA)
            wide = jnp.where(column >= index * block, entry, wide)
        return wide

    return (codes - spread(staged.zeros)) * spread(staged.scales)


def _swizzled(columns: int, size: int) -> tuple[Any, ...]:
    return plgpu.TilingTransform((8, columns)), plgpu.SwizzleTransform(size)
