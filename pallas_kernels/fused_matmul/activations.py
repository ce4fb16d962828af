"""Normalises activations and rounds them to FP8, in one pass. A warpgroup takes one row."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels import mosaic
from pallas_kernels.fp8_matmul.weights import FP8, FP8_MAX, SMALLEST_SCALE
from pallas_kernels.fused_matmul.tiling import Tiling
from pallas_kernels.mosaic import Ref

_WARPS = 4


def prepare(
    x: Array, norm_scale: Array | None, norm_eps: float, tiling: Tiling
) -> tuple[Array, Array | None]:
    """The rows as the matmul reads them, and in FP8 their scales, [groups, rows]. Both are padded
    with rows of any value."""
    (rows, inputs), groups, padded = x.shape, tiling.matmul.groups, tiling.padded_rows
    if norm_scale is None and not groups:
        return jnp.pad(x, ((0, padded - rows), (0, 0))), None
    lines = groups if groups > 1 else _WARPS
    folded = lines, inputs // lines
    outputs = [jax.ShapeDtypeStruct((padded, *folded), FP8 if groups else x.dtype)]
    if groups:
        outputs.append(jax.ShapeDtypeStruct((groups, max(padded, tiling.rows)), jnp.float32))
    values, *scales = plgpu.kernel(
        partial(_kernel, norm_eps),
        out_type=outputs,
        grid=(rows,),
        grid_names=("row",),
        compiler_params=mosaic.options(),
        kernel_name="prepare_activations",
    )(x.reshape(rows, *folded), None if norm_scale is None else norm_scale.reshape(folded))
    return values.reshape(padded, inputs), scales[0] if groups else None


def _kernel(eps: float, x_ref: Ref, norm_ref: Ref, out_ref: Ref, scales_ref: Ref = None) -> None:
    row, (_, lines, width) = lax.axis_index("row"), x_ref.shape
    lanes = 16 if lines % 8 == 0 or width % 32 else 32
    layout = mosaic.rows_in_warps(lines, lanes=lanes, run=math.gcd(8, width // lanes))
    x, factor = mosaic.load_wide(x_ref.at[row], layout), jnp.float32(1)
    if norm_ref is not None:
        norm_scale = mosaic.load_wide(norm_ref, layout)
        factor = lax.rsqrt((x * x).sum(axis=1).sum() / (lines * width) + eps)
        x *= norm_scale
    if scales_ref is None:
        mosaic.store(out_ref.at[row], x * factor)
        return

    # The norm's factor is the same along the row, so it changes only the scales.
    scales = jnp.maximum(jnp.abs(x).max(axis=1) / FP8_MAX, SMALLEST_SCALE)
    if scales_ref.shape[0] == 1:
        scale = scales.max()
        mosaic.store(out_ref.at[row], x * (1 / scale))
        scales_ref[0, row] = scale * factor
    else:
        mosaic.store(out_ref.at[row], x * mosaic.along_rows(1 / scales, x, layout))
        mosaic.store(scales_ref.at[:, row], scales * factor)
