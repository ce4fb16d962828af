"""W4A16 for any NVIDIA GPU from Ampere on, in Triton: one kernel for linear layers and experts.

The weights are dequantized in registers and are the matmul's left operand, so that the activations
can be its narrow one. A program takes a tile of rows, 64 or 128 outputs and one split of the
inputs. Splits write separate sums, which are added in a fixed order.

Triton compiles while JAX lowers, ahead of any persistent cache. So the sizes are run-time values,
and layers share their kernels.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int32

from pallas_kernels.gates import Gate
from pallas_kernels.int4_matmul import mxfp4, xla
from pallas_kernels.int4_matmul.mxfp4 import Mxfp4Weights
from pallas_kernels.int4_matmul.weights import PANEL, Int4Weights
from pallas_kernels.jax_internals import triton_call

# Past this, dequantizing once for a plain GEMM is faster. On an H200, a layer of Qwen3-8B takes
# 300 us here at 256 rows and 510 at 384. Dequantizing it takes 250, and the GEMMs 160 at 256 rows.
_MOST_ROWS = 256
_FULL_GRID = {16: 768, 32: 768, 64: 512, 128: 132}  # By the rows in a tile.
_MOST_SPLITS = 8
_PANEL = tl.constexpr(PANEL)
_WORDS = tl.constexpr(PANEL // 4)  # In a panel. Each of its four planes has as many inputs.
_SCALE_OFFSET, _SHORTFALL = tl.constexpr(mxfp4.SCALE_OFFSET), tl.constexpr(mxfp4.SHORTFALL)
_PLACING_PTX = tl.constexpr(tuple(map(mxfp4.placing_ptx, range(4))))


def int4_matmul(x: Array, weights: Int4Weights, gate: Gate | None) -> Array:
    if len(x) > _MOST_ROWS:
        return xla.int4_matmul(x, weights, gate)
    outputs, inputs = weights.shape
    size = 128 if len(x) > 192 else min(max(triton.next_power_of_2(len(x)), 16), 64)
    programs = triton.cdiv(len(x), size) * outputs // _span(size, outputs)
    most_splits = max(1, min(_MOST_SPLITS, _FULL_GRID[size] // programs))
    splits = max(n for n in range(1, most_splits + 1) if inputs // PANEL % n == 0)
    return xla.finish(_launch(x, weights, None, 1, size, splits), gate)


def grouped_matmul(
    x: Array,
    weights: Int4Weights | Mxfp4Weights,
    expert: Array,
    experts: int,
    gate: Gate | None,
    bias: Array | None,
) -> Array:
    (tiles, size, _), inputs = x.shape, weights.shape[1]
    if padding := inputs - x.shape[2]:
        x = jnp.pad(x, ((0, 0), (0, 0), (0, padding)))
    y = _launch(x.reshape(-1, inputs), weights, expert, experts, size, 1)
    return xla.finish_tiles(y.reshape(1, tiles, size, -1), expert, gate, bias)


def _span(size: int, outputs: int) -> int:
    """The outputs of one program. Each warp takes 16."""
    return 128 if size > 64 and outputs % 128 == 0 else 64


def _launch(
    x: Float[Array, "rows inputs"],
    weights: Int4Weights | Mxfp4Weights,
    expert: Int32[Array, " tiles"] | None,
    experts: int,
    size: int,
    splits: int,
) -> Float[Array, "splits rows outputs"]:
    outputs, inputs = weights.shape[0] // experts, weights.shape[1]
    span = _span(size, outputs)
    return triton_call(
        x,
        weights.codes,
        weights.scales,
        weights[-1],  # The zeros. For MXFP4, the kernel never reads this.
        x if expert is None else expert,  # A linear layer's kernel never reads this.
        # Triton would compile another kernel for a count of 1, and for a multiple of 16.
        len(x) * 16,
        outputs,
        inputs,
        kernel=_int4_matmul,
        name="int4_matmul",
        out_type=jax.ShapeDtypeStruct((splits, len(x), outputs), x.dtype),
        grid=(triton.cdiv(len(x), size) * (outputs // span), splits),
        num_warps=span // 16,
        num_stages=4 if size < 64 else 3,
        EXPERTS=0 if expert is None else experts,
        SIZE=size,
        SPAN=span,
        GROUP_SIZE=weights.group_size,
        IS_MXFP4=isinstance(weights, Mxfp4Weights),
    )


@triton.jit
def _int4_matmul(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    expert_ptr: tl.tensor,
    rows_times_16: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    sums_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    IS_MXFP4: tl.constexpr,
) -> None:
    rows, spans, all_steps = rows_times_16 // 16, outputs // SPAN, inputs // _PANEL
    split, steps = tl.program_id(1), all_steps // tl.num_programs(1)
    if EXPERTS:  # Neighbouring programs share a tile, since the next has other weights.
        tile, column = tl.program_id(0) // spans, tl.program_id(0) % spans
        expert = tl.load(expert_ptr + tile)
        if expert >= EXPERTS:
            return
        # In 64 bits, since a layer's experts may exceed 2**31 elements.
        first = expert.to(tl.int64) * outputs
        codes_ptr += first * all_steps * _WORDS
        scales_ptr, zeros_ptr = scales_ptr + first, zeros_ptr + first
        tile, all_outputs = tile.to(tl.int64), EXPERTS * outputs
    else:  # Neighbouring programs share their weights.
        tiles, all_outputs = tl.cdiv(rows, SIZE), outputs
        tile, column = tl.program_id(0) % tiles, tl.program_id(0) // tiles

    row = tile * SIZE + tl.arange(0, SIZE)[None, :]
    output = column * SPAN + tl.arange(0, SPAN)[:, None]
    # Strides are products, so that Triton knows them to be aligned.
    x_ptr += row * (all_steps * _PANEL) + tl.arange(0, _PANEL)[:, None]
    codes_ptr += output * (all_steps * _WORDS) + tl.arange(0, _WORDS)[None, :]

    acc = tl.zeros((SPAN, SIZE), tl.float32)
    for step in range(split * steps, (split + 1) * steps):
        words = tl.load(codes_ptr + step * _WORDS)
        planes: tl.tuple = ()
        for plane in tl.static_range(4):
            # Loading these a step ahead makes Triton pass the weights through shared memory.
            if plane * _WORDS % GROUP_SIZE == 0:
                group = step * (_PANEL // GROUP_SIZE) + plane * _WORDS // GROUP_SIZE
                scale = tl.load(scales_ptr + group * all_outputs + output)
                if not IS_MXFP4:
                    zero = tl.load(zeros_ptr + group * all_outputs + output)
            if IS_MXFP4:
                planes += (_decode_mxfp4(words, plane, scale, x_ptr.dtype.element_ty),)
            else:
                planes += (dequantize_plane(words, plane, scale, zero),)
        weights = _beside(_beside(planes[0], planes[1]), _beside(planes[2], planes[3]))
        acc = tl.dot(weights, tl.load(x_ptr + step * _PANEL, mask=row < rows, other=0.0), acc)

    if IS_MXFP4 and x_ptr.dtype.element_ty == tl.bfloat16:
        acc *= _SHORTFALL
    sums_ptr += (split * rows + row) * outputs + output
    tl.store(sums_ptr, acc.to(sums_ptr.dtype.element_ty), mask=row < rows)


@triton.jit
def _beside(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    pair = tl.permute(tl.join(left, right), (0, 2, 1))
    return tl.reshape(pair, (left.shape[0], 2 * left.shape[1]))


@triton.jit
def _decode_mxfp4(
    words: tl.tensor, plane: tl.constexpr, scale: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    bits = (scale.to(tl.uint16) + _SCALE_OFFSET) << 7
    weights = scale_plane(words, plane, bits.to(tl.bfloat16, bitcast=True))
    if dtype != tl.bfloat16:  # Float16 has no room for the shortfall.
        weights = (weights.to(tl.float32) * _SHORTFALL).to(dtype)
    return weights


@triton.jit
def scale_plane(words: tl.tensor, plane: tl.constexpr, factor: tl.tensor) -> tl.tensor:
    """A plane of MXFP4 codes, placed in bfloat16s and times a factor, for two words at once."""
    ptx: tl.constexpr = _scaling_ptx(plane)
    return tl.inline_asm_elementwise(
        ptx, "=r,r,r", [words, factor], tl.bfloat16, is_pure=True, pack=2
    )


@triton.constexpr_function
def _scaling_ptx(plane: int) -> str:
    return f"""{{
        .reg .b32 minus_zero;
        {_PLACING_PTX.value[plane]}
        mov.b32 minus_zero, 0x80008000;
        fma.rn.bf16x2 $0, $0, $2, minus_zero;
    }}"""


@triton.jit
def dequantize_plane(
    words: tl.tensor, plane: tl.constexpr, scale: tl.tensor, zero: tl.tensor
) -> tl.tensor:
    """(code - zero) x scale, for two words at once. Triton would take them one by one."""
    MANTISSA: tl.constexpr = scale.dtype.fp_mantissa_width
    operands = [words, zero + 2**MANTISSA, scale]
    ptx: tl.constexpr = _dequantizing_ptx(plane, MANTISSA)
    return tl.inline_asm_elementwise(ptx, "=r,r,r,r", operands, scale.dtype, is_pure=True, pack=2)


@triton.constexpr_function
def _dequantizing_ptx(plane: int, mantissa: int) -> str:
    """A code goes into the mantissa of 2 ** mantissa, where each bit counts what it does in an
    integer. Ampere has no other arithmetic on bfloat16 than fma."""
    kind, base, minus_one = (
        ("bf16x2", 0x4300, 0xBF80) if mantissa == 7 else ("f16x2", 0x6400, 0xBC00)
    )
    return f"""{{
        .reg .b32 codes, constant;
        shr.u32 codes, $1, {4 * plane};
        lop3.b32 codes, codes, 0x000f000f, {base * 0x10001:#x}, (0xf0 & 0xcc) | 0xaa;
        mov.b32 constant, {minus_one * 0x10001:#x};
        fma.rn.{kind} codes, $2, constant, codes;
        mov.b32 constant, 0x80008000;
        fma.rn.{kind} $0, codes, $3, constant;
    }}"""
