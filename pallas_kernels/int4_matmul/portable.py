"""W4A16 for any NVIDIA GPU from Ampere on, in Triton.

The weights are dequantized in registers and are the matmul's left operand, so that the activations
can be its narrow one. A program takes 64 outputs, up to 64 rows and one split of the inputs.
Splits write separate sums, which are added in a fixed order.

Triton compiles while JAX lowers, ahead of any persistent cache. So the sizes are run-time values,
and layers share their kernels.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float

from pallas_kernels.int4_matmul.weights import PANEL, Int4Weights
from pallas_kernels.jax_internals import triton_call
from pallas_kernels.triton_codes import UNIT, decode_plane

_OUTPUTS = 64
_FULL_GRID = 512
_MAX_SPLITS = 8
_PLANES = tl.constexpr(4)  # Codes in a word.


def int4_matmul(
    x: Float[Array, "rows inputs"], weights: Int4Weights
) -> Float[Array, "rows outputs"]:
    outputs, inputs = weights.shape
    rows = 16 if len(x) <= 16 else 32 if len(x) <= 32 else 64
    tiles = triton.cdiv(len(x), rows), outputs // _OUTPUTS
    most_splits = max(1, min(_MAX_SPLITS, _FULL_GRID // (tiles[0] * tiles[1])))
    splits = max(n for n in range(1, most_splits + 1) if inputs // PANEL % n == 0)

    sums = triton_call(
        x,
        *weights,
        x.size,  # Not the row count: Triton would compile another kernel for a value of 1.
        inputs,
        kernel=_int4_matmul,
        name="int4_matmul",
        out_type=jax.ShapeDtypeStruct((splits, len(x), outputs), jnp.float32),
        grid=(*tiles, splits),
        num_warps=4,
        num_stages=4 if rows < 64 else 3,
        ROWS=rows,
        OUTPUTS=_OUTPUTS,
        WIDTH=PANEL,
        GROUP_SIZE=weights.group_size,
    )
    return sums.sum(axis=0).astype(x.dtype)


@triton.jit
def _int4_matmul(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    x_size: tl.tensor,
    inputs: tl.tensor,
    sums_ptr: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> None:
    WORDS: tl.constexpr = WIDTH // _PLANES
    rows, outputs, all_steps = x_size // inputs, tl.num_programs(1) * OUTPUTS, inputs // WIDTH
    all_words = all_steps * WORDS  # As a product, so that Triton knows it to be aligned.
    split, steps = tl.program_id(2), all_steps // tl.num_programs(2)
    first_step, last_step = split * steps, (split + 1) * steps

    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    word = tl.arange(0, WORDS)
    x_ptr += row * _PLANES * all_words + word[:, None]
    codes_ptr += output * all_words + word[None, :]

    # Scales and zeros are too small for Triton to fetch ahead, so the loop does that itself.
    entry = first_step * (WIDTH // GROUP_SIZE) * outputs + output
    next_ranges = _load_ranges(scales_ptr + entry, zeros_ptr + entry, outputs, WIDTH // GROUP_SIZE)
    acc = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for step in range(first_step, last_step):
        words, ranges = tl.load(codes_ptr + step * WORDS), next_ranges
        entry = tl.minimum(step + 1, last_step - 1) * (WIDTH // GROUP_SIZE) * outputs + output
        next_ranges = _load_ranges(
            scales_ptr + entry, zeros_ptr + entry, outputs, WIDTH // GROUP_SIZE
        )
        for plane in tl.static_range(_PLANES):
            scale, zero = ranges[plane * WORDS // GROUP_SIZE]
            x = tl.load(x_ptr + step * WIDTH + plane * WORDS, mask=row < rows, other=0.0)
            centred = decode_plane(words, plane, zero, x.dtype, 4)
            acc = tl.dot(centred * (scale * (1 / UNIT)), x, acc)

    tl.store(sums_ptr + (split * rows + row) * outputs + output, acc, mask=row < rows)


@triton.jit
def _load_ranges(
    scales_ptr: tl.tensor, zeros_ptr: tl.tensor, stride: tl.tensor, GROUPS: tl.constexpr
) -> tl.tuple:
    """A column of scales and one of zeros, for each group in a step."""
    ranges: tl.tuple = ()
    for group in tl.static_range(GROUPS):
        ranges += ((tl.load(scales_ptr + group * stride), tl.load(zeros_ptr + group * stride)),)
    return ranges
