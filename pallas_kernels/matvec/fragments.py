"""Matrices that each warp multiplies for itself, with the tensor cores' older instruction.

An array of them is [outputs, warps, inputs]. Eight outputs lie across a warp's threads, four
threads to each. A product is the same in any order of its inputs, so a thread may hold a *run* of
neighbours, which it loads at once.
"""

from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.int4_matmul.weights import PANEL
from pallas_kernels.jax_internals import multiply_in_warps
from pallas_kernels.matvec.operands import WARPS
from pallas_kernels.mosaic import Ref, tiled_layout

COLUMNS = 8  # The instruction makes so many, and with one row they are all equal.


def layout(run: int) -> Any:
    return tiled_layout(((8, WARPS, 4 * run), (run,)), warp_dims=(-3,), lane_dims=(-4, -2))


SUMS = layout(COLUMNS // 4)


def load_factors(table: Ref) -> Array:
    """A number for each output and warp, from a table of [warps, outputs]."""
    return plgpu.load(table.transpose((1, 0)), layout=SUMS.reduce(2), optimized=False)


def load_vectors(x: Ref, panels: Any, inputs: slice, run: int) -> Float[Array, "warps inputs"]:
    """These `inputs` of each warp's panel."""
    by_panel = x.reshape(x.size // PANEL, PANEL)
    return plgpu.load(by_panel.at[panels, inputs], layout=layout(run).reduce(0), optimized=False)


def add_product(
    sums: Float32[Array, "outputs warps columns"],
    matrices: Float[Array, "outputs warps inputs"],
    vectors: Float[Array, "warps inputs"],
    run: int,
) -> Float32[Array, "outputs warps columns"]:
    result = plgpu.ShapeDtypeStruct(sums.shape, sums.dtype, layout=SUMS)

    @plgpu.inline_mgpu(arg_types=(SUMS, layout(run), layout(run).reduce(0)), return_type=result)
    def multiply(_: Any, *arrays: Any) -> Any:
        return multiply_in_warps(*arrays)

    return multiply(sums, matrices, vectors)
