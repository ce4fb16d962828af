"""The grouped matmul for any NVIDIA GPU from Ampere on, in Triton.

A program takes one tile and two panels of its expert's outputs: a gate and what it gates, or else
two neighbours.
"""

import jax
import triton
import triton.language as tl
from jaxtyping import Array

from pallas_kernels.grouped_matmul.groups import PANEL
from pallas_kernels.jax_internals import triton_call


def grouped_matmul(x: Array, weights: Array, expert: Array) -> Array:
    (tiles, size, inputs), (experts, parts, outputs, _) = x.shape, weights.shape
    return triton_call(
        x,
        weights,
        expert,
        kernel=_grouped_matmul,
        name="grouped_matmul",
        out_type=jax.ShapeDtypeStruct((tiles, size, outputs), x.dtype),
        grid=(tiles * parts * outputs // (2 * PANEL),),
        num_warps=8 if size > 64 else 4,
        num_stages=3 if size > 32 else 4,
        EXPERTS=experts,
        PARTS=parts,
        OUTPUTS=outputs,
        INPUTS=inputs,
        SIZE=size,
        PANEL=PANEL,
    )


@triton.jit
def _grouped_matmul(
    x_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    expert_ptr: tl.tensor,
    out_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    PARTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SIZE: tl.constexpr,
    PANEL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = PARTS * OUTPUTS // (2 * PANEL)
    APART: tl.constexpr = OUTPUTS if PARTS == 2 else PANEL  # From the first panel to the second.
    tile, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    expert = tl.load(expert_ptr + tile)
    if expert >= EXPERTS:
        return

    # In 64 bits, since a layer's experts may exceed 2**31 elements.
    within = tl.arange(0, PANEL)
    row = tile.to(tl.int64) * SIZE + tl.arange(0, SIZE)[:, None]
    output = block * (2 // PARTS * PANEL) + within[None, :]
    x_ptr += row * INPUTS + within[None, :]
    weights_ptr += (expert.to(tl.int64) * (PARTS * OUTPUTS) + output) * INPUTS + within[:, None]
    first, second = tl.zeros((SIZE, PANEL), tl.float32), tl.zeros((SIZE, PANEL), tl.float32)
    for column in range(0, INPUTS, PANEL):
        x = tl.load(x_ptr + column)
        first = tl.dot(x, tl.load(weights_ptr + column), first)
        second = tl.dot(x, tl.load(weights_ptr + APART * INPUTS + column), second)

    out_ptr += row * OUTPUTS + output
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    if PARTS == 2:
        tl.store(out_ptr, (first / (1 + tl.exp(-first)) * second).to(dtype))
    else:
        tl.store(out_ptr, first.to(dtype))
        tl.store(out_ptr + PANEL, second.to(dtype))
