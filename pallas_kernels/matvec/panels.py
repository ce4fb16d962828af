"""Loads a panel of quantized weights for each warp, and multiplies them by x."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels import mosaic
from pallas_kernels.fp8_matmul.weights import FP8
from pallas_kernels.int4_matmul.decoding import decode, shortfall
from pallas_kernels.int4_matmul.weights import PANEL
from pallas_kernels.matvec import fragments
from pallas_kernels.matvec.fragments import COLUMNS, SUMS
from pallas_kernels.matvec.operands import WARPS, Quantized
from pallas_kernels.mosaic import Ref

_PLANES = 4
_LOAD_BYTES = 16


class Folded(NamedTuple):
    """Weights with an axis for their panels. Arrays, or a kernel's refs to them."""

    codes: Any  # [outputs, panels, codes or FP8 values]
    tables: list[Any]  # The scales, and any zeros: [panels or 1, groups of a panel, outputs].


class Loaded(NamedTuple):
    codes: Array
    tables: list[list[Array]]  # For each group of a panel.


def fold(weights: Quantized) -> Folded:
    (codes, *tables), (outputs, inputs) = weights, weights.shape
    panels = inputs // PANEL
    return Folded(
        codes.reshape(outputs, panels, -1),
        [table.reshape(min(len(table), panels), -1, outputs) for table in tables],
    )


def load(weights: Folded, outputs: Any, panels: Any) -> Loaded:
    def load_table(table: Ref, group: int) -> Array:
        if table.shape[0] > 1:
            return fragments.load_factors(table.at[panels, group, outputs])
        by_output = mosaic.load_wide(table.at[0, group, outputs], SUMS.reduce((1, 2)))
        spread = lax.broadcast_in_dim(by_output, (outputs.size, WARPS), [0])
        return plgpu.layout_cast(spread, SUMS.reduce(2))

    layout, groups = fragments.layout(_run(weights.codes)), weights.tables[0].shape[1]
    return Loaded(
        plgpu.load(weights.codes.at[outputs, panels], layout=layout, optimized=False),
        [[load_table(table, group) for table in weights.tables] for group in range(groups)],
    )


def multiply(
    parts: list[Loaded], x_ref: Ref, panels: Any
) -> list[Float32[Array, "outputs warps columns"]]:
    run, dtype = _run(parts[0].codes), x_ref.dtype
    layout, sums = fragments.layout(run), [zeros(len(parts[0].codes))] * len(parts)

    def add(matrices: list[Array], inputs: Any) -> list[Array]:
        x = fragments.load_vectors(x_ref, panels, inputs, run)
        return [fragments.add_product(*both, x, run) for both in zip(sums, matrices, strict=True)]

    if parts[0].codes.dtype == FP8:
        # The hardware converts FP8 to float16 alone.
        halves = [part.codes.astype(jnp.float16) for part in parts]
        if dtype != jnp.float16:
            halves = [each.astype(jnp.float32).astype(dtype) for each in halves]
        sums = add(halves, slice(None))
        return [
            y * mosaic.along_rows(part.tables[0][0], y, SUMS)
            for y, part in zip(sums, parts, strict=True)
        ]
    for plane in range(_PLANES):
        group, width = plane * len(parts[0].tables) // _PLANES, PANEL // _PLANES
        matrices = [decode(part.codes, plane, part.tables[group], dtype, layout) for part in parts]
        sums = add(matrices, slice(plane * width, (plane + 1) * width))
    return [y * shortfall(parts[0].tables[0], dtype) for y in sums]


def zeros(outputs: int) -> Float32[Array, "outputs warps columns"]:
    return plgpu.layout_cast(jnp.zeros((outputs, WARPS, COLUMNS), jnp.float32), SUMS)


def _run(codes: Array | Ref) -> int:
    return _LOAD_BYTES // codes.dtype.itemsize
