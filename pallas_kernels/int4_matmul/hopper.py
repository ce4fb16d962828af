"""W4A16 for sm_90, in Pallas (Mosaic GPU).

The weights are dequantized in registers and are wgmma's wide operand, so that the activations
can be its narrow one: they are padded to 8 rows and not to 64. A warpgroup takes 64 outputs and
one split of the inputs. Whatever reads the product adds up the splits, in the same XLA fusion.
"""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels import mosaic
from pallas_kernels.int4_matmul.weights import PANEL, Int4Weights
from pallas_kernels.mosaic import COLUMN, MATRIX, Ref, per_row, swizzled

_OUTPUTS = 64
_FULL_GRID = 512
_PLANE = PANEL // 4


def _plan(rows: int, outputs: int, inputs: int) -> tuple[int, int, int]:
    """The inputs in a step, the steps in flight, and the splits."""
    width = 2 * PANEL if inputs % (2 * PANEL) == 0 and rows <= 32 else PANEL
    # Each split writes sums of its own, which cost more the more rows there are.
    most_splits = max(1, min(8 if rows == 8 else 4, _FULL_GRID * _OUTPUTS // outputs))
    splits = max(n for n in range(1, most_splits + 1) if inputs // width % n == 0)
    return width, 4 if rows <= 16 else 3 if rows <= 64 else 2, splits


def int4_matmul(
    x: Float[Array, "rows inputs"], weights: Int4Weights
) -> Float[Array, "rows outputs"]:
    outputs, inputs = weights.shape
    rows = pl.cdiv(len(x), 8) * 8
    width, stages, splits = _plan(rows, outputs, inputs)
    steps = inputs // width // splits
    stages = min(stages, steps)
    sums = plgpu.kernel(
        partial(_multiply, steps),
        out_type=jax.ShapeDtypeStruct((splits, rows, outputs), jnp.float32),
        grid=(outputs // _OUTPUTS, splits),
        grid_names=("outputs", "split"),
        scratch_types=[
            swizzled((stages, rows, width), x.dtype),
            _staging(weights, stages, width),
            plgpu.Barrier(num_arrivals=4, num_barriers=stages),
        ],
        compiler_params=mosaic.options(unsafe_no_auto_barriers=True),
        kernel_name="int4_matmul",
    )(jnp.pad(x, ((0, rows - len(x)), (0, 0))), weights)
    return sums[:, : len(x)].sum(axis=0).astype(x.dtype)


def dequantize(weights: Int4Weights) -> Float[Array, "outputs inputs"]:
    outputs, inputs = weights.shape
    return plgpu.kernel(
        _dequantize,
        out_type=jax.ShapeDtypeStruct(weights.shape, weights.scales.dtype),
        grid=(outputs // _OUTPUTS, inputs // PANEL),
        grid_names=("outputs", "panel"),
        scratch_types=[
            swizzled((_OUTPUTS, PANEL), weights.scales.dtype),
            _staging(weights, 1, PANEL),
            plgpu.Barrier(num_arrivals=3, num_barriers=1),
        ],
        compiler_params=mosaic.options(),
        kernel_name="int4_dequantize",
    )(weights)


def _multiply(
    steps: int, x_ref: Ref, weights: Ref, out_ref: Ref, x_smem: Ref, staged: Ref, ready: Ref
) -> None:
    (stages, rows, width), split = x_smem.shape, lax.axis_index("split")

    def fetch(step: Array | int, stage: Array | int) -> None:
        _fetch_weights(weights, split * steps + step, staged, stage, ready)
        inputs = pl.ds((split * steps + step) * width, width)
        plgpu.copy_gmem_to_smem(x_ref.at[:, inputs], x_smem.at[stage], ready.at[stage])

    def accumulate(acc: Ref) -> Array:
        @pl.loop(0, steps)
        def multiply(step: Array) -> None:
            stage = lax.rem(step, stages)
            plgpu.barrier_wait(ready.at[stage])
            for index, panel in enumerate(_panels(staged, stage)):
                x = x_smem.at[stage, :, pl.ds(index * PANEL, PANEL)]
                plgpu.wgmma(acc, panel, x.transpose((1, 0)))
            plgpu.wgmma_wait(0)
            plgpu.commit_smem()  # Orders every warp's reads of this stage before the next copies.
            pl.when(step + stages < steps)(lambda: fetch(step + stages, stage))

        return acc[...]

    for stage in range(stages):
        fetch(stage, stage)
    sums = pl.run_scoped(accumulate, plgpu.ACC((_OUTPUTS, rows), jnp.float32))
    by_output = out_ref.at[split, :, _own_outputs()].transpose((1, 0))
    by_output[...] = plgpu.layout_cast(sums, plgpu.Layout.WGMMA_TRANSPOSED)


def _dequantize(weights: Ref, out_ref: Ref, out_smem: Ref, staged: Ref, ready: Ref) -> None:
    index = lax.axis_index("panel")
    _fetch_weights(weights, index, staged, 0, ready)
    plgpu.barrier_wait(ready.at[0])
    [out_smem[...]] = _panels(staged, 0)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(out_smem, out_ref.at[_own_outputs(), pl.ds(index * PANEL, PANEL)])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _staging(weights: Int4Weights, stages: int, width: int) -> Int4Weights:
    table = plgpu.SMEM((stages, width // weights.block, _OUTPUTS), weights.scales.dtype)
    return Int4Weights(swizzled((stages, _OUTPUTS, width // 4), jnp.uint16), table, table)


def _own_outputs() -> pl.Slice:
    return pl.ds(lax.axis_index("outputs") * _OUTPUTS, _OUTPUTS)


def _fetch_weights(weights: Ref, step: Array, staged: Ref, stage: Array | int, ready: Ref) -> None:
    words, blocks = (pl.ds(step * n, n) for n in (staged.codes.shape[2], staged.scales.shape[1]))
    for source, target in (
        (weights.codes.at[_own_outputs(), words], staged.codes),
        (weights.scales.at[blocks, _own_outputs()], staged.scales),
        (weights.zeros.at[blocks, _own_outputs()], staged.zeros),
    ):
        plgpu.copy_gmem_to_smem(source, target.at[stage], ready.at[stage])


def _panels(staged: Ref, stage: Array | int) -> Iterator[Array]:
    """A stage's weights, as floats."""
    words = plgpu.load(staged.codes.at[stage], layout=MATRIX)
    planes_per_block = 4 * words.shape[1] // _PLANE // staged.scales.shape[1]
    for panel in range(words.shape[1] // _PLANE):
        own, planes = words[:, panel * _PLANE : (panel + 1) * _PLANE], []
        for plane in range(4):
            block, within = divmod(4 * panel + plane, planes_per_block)
            if within == 0:
                scale, zero = (plgpu.load(t.at[stage, block], layout=COLUMN) for t in staged[1:])
            planes.append(mosaic.decode_plane(own, plane, 4, zero) * per_row(scale, own))
        yield jnp.concatenate(planes, axis=1)
