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

from pallas_kernels.int4_matmul.weights import Int4Weights
from pallas_kernels.triton_call import triton_call
from pallas_kernels.triton_codes import UNIT, decode_plane

_OUTPUTS, _WIDTH = 64, 128  # The weights that one step multiplies.
_FULL_GRID = 512
_MAX_SPLITS = 8
_PLANES = tl.constexpr(4)  # Codes in a word.
_RUN = tl.constexpr(32)  # Inputs that share a scale and a zero, whatever the size of a block.


def int4_matmul(
    x: Float[Array, "rows inputs"], weights: Int4Weights
) -> Float[Array, "rows outputs"]:
    outputs, inputs = weights.shape
    rows = 16 if len(x) <= 16 else 32 if len(x) <= 32 else 64
    tiles = triton.cdiv(len(x), rows), outputs // _OUTPUTS
    most_splits = max(1, min(_MAX_SPLITS, _FULL_GRID // (tiles[0] * tiles[1])))
    splits = max(n for n in range(1, most_splits + 1) if inputs // _WIDTH % n == 0)

    sums = triton_call(
        x.reshape(len(x), -1, _PLANES.value).swapaxes(1, 2),
        *weights,
        x.size,  # And not its rows, since a scalar of 1 would get a kernel of its own.
        inputs,
        kernel=_int4_matmul,
        name="int4_matmul",
        out_type=jax.ShapeDtypeStruct((splits, len(x), outputs), jnp.float32),
        grid=(*tiles, splits),
        num_warps=4,
        num_stages=4 if rows < 64 else 3,
        ROWS=rows,
        OUTPUTS=_OUTPUTS,
        WIDTH=_WIDTH,
        BLOCK=weights.block,
    )
    return sums.sum(axis=0).astype(x.dtype)


@triton.jit
def _int4_matmul(
    x_ptr: tl.tensor,  # [rows, planes, words]
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor,
    x_size: tl.tensor,
    inputs: tl.tensor,
    sums_ptr: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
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
    words_ptr = codes_ptr.to(tl.pointer_type(tl.uint16)) + output * all_words + word[None, :]
    block = (first_step * WIDTH + tl.arange(0, WIDTH // _RUN)[None, :] * _RUN) // BLOCK
    entry = block * outputs + output

    # Scales and zeros are too small for Triton to fetch ahead, so the loop does that itself.
    next_scales, next_zeros = tl.load(scales_ptr + entry), tl.load(zeros_ptr + entry)
    acc = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for step in range(first_step, last_step):
        # Flipping its sign bit makes a two's complement nibble count from 0, and so adds 8.
        words = tl.load(words_ptr + step * WORDS) ^ 0x8888
        scales, zeros = _spread(next_scales * (1 / UNIT), WORDS), _spread(next_zeros + 8, WORDS)
        entry += WIDTH // BLOCK * outputs
        next_scales = tl.load(scales_ptr + entry, mask=step + 1 < last_step)
        next_zeros = tl.load(zeros_ptr + entry, mask=step + 1 < last_step)
        for plane in tl.static_range(_PLANES):
            x = tl.load(x_ptr + plane * all_words + step * WORDS, mask=row < rows, other=0.0)
            acc = tl.dot(decode_plane(words, plane, zeros, x.dtype, 4) * scales, x, acc)

    tl.store(sums_ptr + (split * rows + row) * outputs + output, acc, mask=row < rows)


@triton.jit
def _spread(entries: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    """Each run's entry, across its words."""
    OUTPUTS: tl.constexpr = entries.shape[0]
    RUNS: tl.constexpr = entries.shape[1]
    repeated = tl.broadcast_to(entries[:, :, None], (OUTPUTS, RUNS, WORDS // RUNS))
    return tl.reshape(repeated, (OUTPUTS, WORDS))
