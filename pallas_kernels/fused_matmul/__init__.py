"""A linear layer on Hopper, in 16 bits or in FP8, with the small operations around it.

It is two kernels. One normalises and quantizes the activations, if they need either. The other
multiplies, and applies the scales, the bias, the gate and the residual to its sums.
"""

import chex
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.fp8_matmul.weights import BLOCK, FP8, Fp8Weights
from pallas_kernels.fused_matmul.tiling import NARROWEST, Matmul, choose_tiling
from pallas_kernels.gates import Gate


def kernels_take(outputs: int, inputs: int, groups: int = 1) -> bool:
    """`groups` is that of FP8 weights."""
    has_whole_tiles = outputs % (2 * NARROWEST) == 0 and inputs % 64 == 0
    return has_whole_tiles and (groups == 1 or inputs == groups * BLOCK)


def gated_utilization(rows: int, outputs: int, inputs: int) -> float:
    """The share of the multiprocessors' turns that have a tile, in a gated 16-bit matmul."""
    from pallas_kernels.mosaic import multiprocessors  # Mosaic GPU is slow to import.

    count = multiprocessors()
    tiling = choose_tiling(Matmul(rows, outputs, 2 * inputs, groups=0, panels=2), count)
    return tiling.tiles / (tiling.turns(count) * count)


def fused_matmul(
    x: Float[Array, "rows inputs"],
    weights: Float[Array, "outputs inputs"] | Fp8Weights,
    *,
    norm_scale: Float[Array, " inputs"] | None = None,
    norm_eps: float = 0,
    bias: Float[Array, " outputs"] | None = None,
    gate: Gate | None = None,
    residual: Float[Array, "rows results"] | None = None,
    more_weights: Float[Array, "more inputs"] | None = None,
) -> Float[Array, "rows results"]:
    """With a `norm_scale`, x is RMS-normalised first. With a `gate`, the first half of the outputs
    gates the second. FP8 weights meet activations that are rounded to FP8, in the same groups.

    `more_weights` are multiplied in the same launch, if all are 16-bit and there is no gate or
    residual. Their products follow the outputs, and any values pad those to a multiple of 64.
    """
    from pallas_kernels import mosaic  # Mosaic GPU is slow to import.
    from pallas_kernels.fused_matmul import activations, hopper

    values, scales = weights if isinstance(weights, Fp8Weights) else (weights, None)
    groups = 0 if scales is None else len(scales)
    outputs, inputs = values.shape
    chex.assert_shape(x, (None, inputs))
    chex.assert_type(values, FP8 if groups else x.dtype)
    assert x.dtype.itemsize == 2 and kernels_take(outputs, inputs, groups or 1)
    more = 0 if more_weights is None else len(more_weights)
    assert not more or (not groups and gate is None and residual is None)

    row_bytes = inputs * values.dtype.itemsize
    matmul = Matmul(len(x), outputs, row_bytes, groups, 2 if gate else 1, more)
    tiling = choose_tiling(matmul, mosaic.multiprocessors())
    if bias is not None:
        bias = jnp.pad(bias, (0, tiling.grid[1] * tiling.columns - outputs))
    prepared, x_scales = activations.prepare(x, norm_scale, norm_eps, tiling)
    operands = hopper.Operands(prepared, values, x_scales, scales, bias, residual, more_weights)
    return hopper.multiply(operands, tiling, x.dtype, gate)
