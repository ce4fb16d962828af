"""Rounds tiles of activations to FP8 as `quantize_rows` does, for sm_90, in Pallas (Mosaic GPU).

A warp takes one row. Unlike XLA's code, this reads a row once, and skips the spare tiles.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32, Shaped

from pallas_kernels import mosaic
from pallas_kernels.fp8_matmul.weights import FP8, FP8_MAX, SMALLEST_SCALE
from pallas_kernels.mosaic import Ref

_ROWS = 4
_FEWEST_SCALES = 32  # A copy to shared memory moves a multiple of 128 bytes.


def quantize_tiles(
    x: Float[Array, "tiles size inputs"], expert: Int32[Array, " tiles"], experts: int, groups: int
) -> tuple[Shaped[Array, "tiles size inputs"], Float32[Array, "tiles groups padded_size"]]:
    tiles, size, _ = x.shape
    return plgpu.kernel(
        partial(_kernel, experts),
        out_type=(
            jax.ShapeDtypeStruct(x.shape, FP8),
            jax.ShapeDtypeStruct((tiles, groups, max(size, _FEWEST_SCALES)), jnp.float32),
        ),
        grid=(tiles * size // _ROWS,),
        grid_names=("block",),
        compiler_params=mosaic.options(unsafe_no_auto_barriers=True),
        kernel_name="quantize_tiles",
    )(x, expert)


def _kernel(experts: int, x_ref: Ref, expert_ref: Ref, values_ref: Ref, scales_ref: Ref) -> None:
    (_, size, inputs), groups = x_ref.shape, scales_ref.shape[1]
    tile, first = mosaic.divide(lax.axis_index("block") * _ROWS, size)
    rows, width = pl.ds(first, _ROWS), inputs // groups
    layout = mosaic.rows_in_warps(_ROWS, lanes=32, run=math.gcd(8, width // 32))

    @pl.when(expert_ref[tile] < experts)
    def quantize() -> None:
        # All loads come first, since none could be moved ahead of a store.
        spans = [pl.ds(group * width, width) for group in range(groups)]
        runs = [mosaic.load_wide(x_ref.at[tile, rows, span], layout) for span in spans]
        for group, (span, run) in enumerate(zip(spans, runs, strict=True)):
            scale = jnp.maximum(abs(run).max(axis=1) / FP8_MAX, SMALLEST_SCALE)
            inverse = mosaic.along_rows(1 / scale, run, layout)
            mosaic.store(values_ref.at[tile, rows, span], run * inverse)
            mosaic.store(scales_ref.at[tile, group, rows], scale)
