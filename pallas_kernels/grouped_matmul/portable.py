"""The grouped matmul for any NVIDIA GPU from Ampere on, in Triton.

A program takes one tile and two panels of its expert's outputs: a gate and what it gates, or else
two neighbours. FP8 weights are dequantized in registers.
"""

import math

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from pallas_kernels.gates import ClampedGate, Gate
from pallas_kernels.grouped_matmul.groups import PANEL
from pallas_kernels.jax_internals import triton_call

_GELU_SLOPE = tl.constexpr(math.sqrt(8 / math.pi))


def grouped_matmul(
    x: Array, weights: Array, expert: Array, gate: Gate | None, bias: Array | None
) -> Array:
    return _launch(x, weights, weights, expert, gate, bias, groups=0)


def fp8_grouped_matmul(
    x: Array, values: Array, scales: Array, expert: Array, gate: Gate | None, bias: Array | None
) -> Array:
    # Triton has no e4m3 type on Ampere, so the kernel takes bytes.
    return _launch(x, values.view(jnp.uint8), scales, expert, gate, bias, groups=len(scales))


def _launch(
    x: Array,
    weights: Array,
    scales: Array,
    expert: Array,
    gate: Gate | None,
    bias: Array | None,
    groups: int,
) -> Array:
    """Without groups, `scales` is not read."""
    (tiles, size, inputs), (experts, parts, outputs, _) = x.shape, weights.shape
    clamp = gate if isinstance(gate, ClampedGate) else None
    return triton_call(
        x,
        weights,
        scales,
        expert,
        x if bias is None else bias,
        kernel=_grouped_matmul,
        name="grouped_matmul",
        out_type=jax.ShapeDtypeStruct((tiles, size, outputs), x.dtype),
        grid=(tiles * triton.cdiv(parts * outputs, 2 * PANEL),),
        num_warps=8 if size > 64 else 4,
        num_stages=3 if size > 32 else 4,
        EXPERTS=experts,
        PARTS=parts,
        OUTPUTS=outputs,
        INPUTS=inputs,
        GROUPS=groups,
        SIZE=size,
        PANEL=PANEL,
        HAS_BIAS=bias is not None,
        IS_GELU=gate == "gelu",
        IS_CLAMPED=clamp is not None,
        LIMIT=clamp.limit if clamp else 0.0,
        SLOPE=clamp.slope if clamp else 0.0,
    )


@triton.jit
def _grouped_matmul(
    x_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    expert_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    PARTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    PANEL: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    IS_GELU: tl.constexpr,
    IS_CLAMPED: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (PARTS * OUTPUTS + PANEL) // (2 * PANEL)
    tile, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    expert = tl.load(expert_ptr + tile)
    if expert >= EXPERTS:
        return

    APART: tl.constexpr = OUTPUTS if PARTS == 2 else PANEL  # From the first panel to the second.
    IS_ODD: tl.constexpr = PARTS * OUTPUTS % (2 * PANEL) != 0
    # The last of an odd number of panels has no neighbour, and is taken twice.
    apart = tl.where(block < BLOCKS - 1, APART, 0) if IS_ODD else APART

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
        left, right = tl.load(weights_ptr + column), tl.load(weights_ptr + apart * INPUTS + column)
        if GROUPS:
            own_ptr = scales_ptr + column // (INPUTS // GROUPS) * (EXPERTS * PARTS * OUTPUTS)
            left = _dequantize(left, tl.load(own_ptr)).to(x.dtype)
            right = _dequantize(right, tl.load(own_ptr + apart)).to(x.dtype)
        first, second = tl.dot(x, left, first), tl.dot(x, right, second)

    if HAS_BIAS:
        bias_ptr += expert * (PARTS * OUTPUTS) + output
        first += tl.load(bias_ptr).to(tl.float32)
        second += tl.load(bias_ptr + apart).to(tl.float32)
    out_ptr += row * OUTPUTS + output
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    if PARTS == 2:
        tl.store(out_ptr, _apply_gate(first, second, IS_GELU, IS_CLAMPED, LIMIT, SLOPE).to(dtype))
    else:
        tl.store(out_ptr, first.to(dtype))
        tl.store(out_ptr + apart, second.to(dtype))


@triton.jit
def _apply_gate(
    gate: tl.tensor,
    up: tl.tensor,
    IS_GELU: tl.constexpr,
    IS_CLAMPED: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
) -> tl.tensor:
    """As `gates.apply_gate`. Each kind is the gate times a sigmoid, times what it gates."""
    logit = gate
    if IS_GELU:
        logit = (gate + 0.044715 * gate * gate * gate) * _GELU_SLOPE
    if IS_CLAMPED:
        gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
        logit, up = SLOPE * gate, tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL) + 1
    return gate / (1 + tl.exp(-logit)) * up


@triton.jit
def _dequantize(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """In the place of a float16's bits, an e4m3's stand for 1/256 of its value, even subnormal."""
    bits = codes.to(tl.uint16)
    bits = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * (256 * scales)
