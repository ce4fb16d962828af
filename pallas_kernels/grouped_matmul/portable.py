"""The grouped matmul for any NVIDIA GPU from Ampere on, in Triton.

A program takes one tile and two panels of its expert's outputs: a gate and what it gates, or else
two neighbours. FP8 weights are dequantized in registers.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from pallas_kernels.grouped_matmul.groups import PANEL
from pallas_kernels.jax_internals import triton_call


def grouped_matmul(x: Array, weights: Array, expert: Array) -> Array:
    return _launch(x, weights, weights, expert, groups=0)


def fp8_grouped_matmul(x: Array, values: Array, scales: Array, expert: Array) -> Array:
    # Triton has no e4m3 type on Ampere, so the kernel takes bytes.
    return _launch(x, values.view(jnp.uint8), scales, expert, groups=len(scales))


def _launch(x: Array, weights: Array, scales: Array, expert: Array, groups: int) -> Array:
    """Without groups, `scales` is not read."""
    (tiles, size, inputs), (experts, parts, outputs, _) = x.shape, weights.shape
    return triton_call(
        x,
        weights,
        scales,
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
        GROUPS=groups,
        SIZE=size,
        PANEL=PANEL,
    )


@triton.jit
def _grouped_matmul(
    x_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    expert_ptr: tl.tensor,
    out_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    PARTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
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
    scales_ptr += expert * (PARTS * OUTPUTS) + output
    first, second = tl.zeros((SIZE, PANEL), tl.float32), tl.zeros((SIZE, PANEL), tl.float32)
    for column in range(0, INPUTS, PANEL):
        x = tl.load(x_ptr + column)
        left, right = tl.load(weights_ptr + column), tl.load(weights_ptr + APART * INPUTS + column)
        if GROUPS:
            own_ptr = scales_ptr + column // (INPUTS // GROUPS) * (EXPERTS * PARTS * OUTPUTS)
            left = _dequantize(left, tl.load(own_ptr)).to(x.dtype)
            right = _dequantize(right, tl.load(own_ptr + APART)).to(x.dtype)
        first, second = tl.dot(x, left, first), tl.dot(x, right, second)

    out_ptr += row * OUTPUTS + output
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    if PARTS == 2:
        tl.store(out_ptr, (first / (1 + tl.exp(-first)) * second).to(dtype))
    else:
        tl.store(out_ptr, first.to(dtype))
        tl.store(out_ptr + PANEL, second.to(dtype))


@triton.jit
def _dequantize(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """In the place of a float16's bits, an e4m3's stand for 1/256 of its value, even subnormal."""
    bits = codes.to(tl.uint16)
    bits = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * (256 * scales)
