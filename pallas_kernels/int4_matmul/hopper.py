"""W4A16 for sm_90, in Pallas (Mosaic GPU).

The weights are dequantized in registers and are wgmma's wide operand, so that the activations
can be its narrow one: they are padded to 8 rows and not to 64. A warpgroup takes 64 outputs and
one split of the inputs. Whatever reads the product adds up the splits, in the same XLA fusion.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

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
# The most panels in a split. Fetching all their scales and zeros at once saves a tenth of the time.
_MAX_PANELS = 32
_PLANE = PANEL // 4


def _plan(rows: int, outputs: int, inputs: int) -> tuple[int, int, int]:
    """The inputs in a step, the steps in flight, and the steps in a split."""
    width = 2 * PANEL if inputs % (2 * PANEL) == 0 and rows <= 32 else PANEL
    # Each split writes sums of its own, which cost more the more rows there are.
    splits = max(1, min(8 if rows == 8 else 4, _FULL_GRID * _OUTPUTS // outputs))
    steps = min(pl.cdiv(inputs // width, splits), _MAX_PANELS * PANEL // width)
    return width, min(steps, 3 if rows <= 64 else 2), steps


def int4_matmul(
    x: Float[Array, "rows inputs"], weights: Int4Weights
) -> Float[Array, "rows outputs"]:
    outputs, inputs = weights.shape
    rows = pl.cdiv(len(x), 8) * 8
    width, stages, steps = _plan(rows, outputs, inputs)
    splits = pl.cdiv(inputs, steps * width)
    sums = plgpu.kernel(
        partial(_multiply, steps),
        out_type=jax.ShapeDtypeStruct(
            (splits, rows, outputs), x.dtype if splits == 1 else jnp.float32
        ),
        grid=(outputs // _OUTPUTS, splits),
        grid_names=("outputs", "split"),
        scratch_types=[
            swizzled((stages, rows, width), x.dtype),
            _staging(weights, stages, width, steps * width),
            plgpu.Barrier(num_arrivals=2, num_barriers=stages),
            plgpu.Barrier(num_arrivals=2),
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
        grid=(outputs // _OUTPUTS * inputs // PANEL,),
        grid_names=("tile",),
        scratch_types=[
            swizzled((_OUTPUTS, PANEL), weights.scales.dtype),
            _staging(weights, 1, PANEL, PANEL),
            plgpu.Barrier(num_arrivals=3),
        ],
        compiler_params=mosaic.options(),
        kernel_name="int4_dequantize",
    )(weights)


def _multiply(
    share: int,
    x_ref: Ref,
    weights: Ref,
    out_ref: Ref,
    x_smem: Ref,
    staged: Ref,
    ready: Ref,
    tables_ready: Ref,
) -> None:
    (stages, rows, width), split = x_smem.shape, lax.axis_index("split")
    outputs = pl.ds(lax.axis_index("outputs") * _OUTPUTS, _OUTPUTS)
    groups = staged.scales.shape[0] // share  # The groups in one step.
    # The last split may be short. Its tables then start early, as copies have one size.
    steps = jnp.minimum(share, x_ref.shape[1] // width - split * share)
    _fetch_tables(weights, outputs, ((split - 1) * share + steps) * groups, staged, tables_ready)

    def fetch(step: Array | int, stage: Array | int) -> None:
        @pl.when(step < steps)
        def copy() -> None:
            inputs, words = (pl.ds((split * share + step) * n, n) for n in (width, width // 4))
            for source, ring in (
                (weights.codes.at[outputs, words], staged.codes),
                (x_ref.at[:, inputs], x_smem),
            ):
                plgpu.copy_gmem_to_smem(source, ring.at[stage], ready.at[stage])

    def accumulate(acc: Ref) -> Array:
        @pl.loop(0, steps)
        def multiply(step: Array) -> None:
            stage = lax.rem(step, stages)
            plgpu.barrier_wait(ready.at[stage])
            panels = _panels(staged, stage, (step + share - steps) * groups, width // groups)
            for index, panel in enumerate(panels):
                x = x_smem.at[stage, :, pl.ds(index * PANEL, PANEL)]
                plgpu.wgmma(acc, panel, x.transpose((1, 0)))
            plgpu.wgmma_wait(0)
            plgpu.commit_smem()  # Orders every warp's reads of this stage before the next copies.
            fetch(step + stages, stage)

        return acc[...]

    for stage in range(stages):
        fetch(stage, stage)
    plgpu.barrier_wait(tables_ready)
    sums = pl.run_scoped(accumulate, plgpu.ACC((_OUTPUTS, rows), jnp.float32))
    mosaic.store_transposed(out_ref.at[split, :, outputs], sums)


def _dequantize(weights: Ref, out_ref: Ref, out_smem: Ref, staged: Ref, ready: Ref) -> None:
    tile, panel = mosaic.divide(lax.axis_index("tile"), out_ref.shape[1] // PANEL)
    outputs, groups = pl.ds(tile * _OUTPUTS, _OUTPUTS), staged.scales.shape[0]
    words = weights.codes.at[outputs, pl.ds(panel * _PLANE, _PLANE)]
    plgpu.copy_gmem_to_smem(words, staged.codes.at[0], ready)
    _fetch_tables(weights, outputs, panel * groups, staged, ready)
    plgpu.barrier_wait(ready)
    [out_smem[...]] = _panels(staged, 0, 0, PANEL // groups)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(out_smem, out_ref.at[outputs, pl.ds(panel * PANEL, PANEL)])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _staging(weights: Int4Weights, stages: int, width: int, all_inputs: int) -> tuple[Any, ...]:
    table = plgpu.SMEM((all_inputs // weights.group_size, _OUTPUTS), weights.scales.dtype)
    return Int4Weights(swizzled((stages, _OUTPUTS, width // 4), jnp.uint16), table, table)


def _fetch_tables(weights: Ref, outputs: Any, first: Array, staged: Ref, ready: Ref) -> None:
    for source, target in ((weights.scales, staged.scales), (weights.zeros, staged.zeros)):
        plgpu.copy_gmem_to_smem(source.at[pl.ds(first, target.shape[0]), outputs], target, ready)


def _panels(
    staged: Ref, stage: Array | int, first_group: Array | int, group_size: int
) -> Iterator[Array]:
    """A stage's weights, as floats."""
    words = plgpu.load(staged.codes.at[stage], layout=MATRIX)
    for panel in range(words.shape[1] // _PLANE):
        own, planes = words[:, panel * _PLANE : (panel + 1) * _PLANE], []
        for plane in range(4):
            index, within = divmod(panel * PANEL + plane * _PLANE, group_size)
            if within == 0:
                scale, zero = (
                    plgpu.load(t.at[first_group + index], layout=COLUMN) for t in staged[1:]
                )
            planes.append(mosaic.decode_plane(own, plane, 4, zero) * per_row(scale, own))
        yield jnp.concatenate(planes, axis=1)
