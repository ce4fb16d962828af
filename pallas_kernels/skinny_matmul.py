"""A few rows times a dense matrix, for sm_90, in Pallas (Mosaic GPU).

Such a product waits for its weights, and each small operation around it would add a launch during
which none are read. So this kernel takes over the norm, the bias, the gate and the residual.

The weights are wgmma's 64 rows, and the activations its columns. With 64 outputs for each thread
block, most matrices would leave multiprocessors idle. So a block takes fewer, and fills the rows
with several *segments* of their inputs. Each segment's activations are columns of their own, and
only the products of equal segments are kept.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels import mosaic
from pallas_kernels.gates import Gate, apply_gate
from pallas_kernels.mosaic import Ref, swizzled

_SIDE = 64
_SHARED_BYTES = 226 * 1024
_SPARE_BYTES = 2048  # Of each thread block, for barriers and alignment.
_MOST_RESIDENT = 3  # Thread blocks that share a multiprocessor.
_LEAST_STAGES = 3
_LEAST_BUSY = 0.7  # The share of the multiprocessors that it takes to saturate the memory.


class Tiling(NamedTuple):
    width: int  # The results of a thread block.
    segments: int
    depth: int  # The inputs of a segment, in one step.
    stages: int


class _Operands(NamedTuple):
    """Arrays, or the kernel's refs to them. All but the first two may be None."""

    x: Any
    weights: Any
    more_weights: Any
    norm_scale: Any
    bias: Any
    residual: Any


class _Shared(NamedTuple):
    weights: Ref  # This and the next four have a slot for each stage.
    x: Ref
    norm_scale: Ref
    weights_ready: Ref
    x_ready: Ref
    columns: Ref  # A step's activations, as wgmma reads them.
    sums: Ref
    squares: Ref


def skinny_matmul(
    x: Float[Array, "rows inputs"],
    weights: Float[Array, "outputs inputs"],
    dtype: DTypeLike,
    *,
    norm_scale: Float[Array, " inputs"] | None = None,
    norm_eps: float = 0,
    bias: Float[Array, " outputs"] | None = None,
    gate: Gate | None = None,
    residual: Float[Array, "rows results"] | None = None,
    more_weights: Float[Array, "more inputs"] | None = None,
) -> Float[Array, "padded_rows results"]:
    """Takes what `fused_matmul` does. x meets the norm's scales before its factor, so a norm needs
    the range of bfloat16. With `more_weights`, any values pad the rows to a multiple of 8."""
    (rows, inputs), outputs, parts = x.shape, len(weights), 2 if gate else 1
    more = 0 if more_weights is None else len(more_weights)
    assert outputs % 32 == 0 and inputs % 256 == 0 and more % 16 == 0
    assert norm_scale is None or x.dtype == jnp.bfloat16
    assert not more or (gate is None and residual is None)
    tiling = choose_tiling(rows, outputs, inputs, parts, more)
    blocks = pl.cdiv(outputs // parts + more, tiling.width)
    results = blocks * tiling.width

    if norm_scale is not None:
        norm_scale = norm_scale.reshape(-1, tiling.depth)
    if bias is not None:
        bias = jnp.pad(bias, (0, parts * results - outputs)).reshape(parts, -1)
    x, weights = x.reshape(rows, -1, tiling.depth), weights.reshape(parts, -1, inputs)
    operands = _Operands(x, weights, more_weights, norm_scale, bias, residual)
    shape = (_padded(rows), pl.cdiv(results, 64) * 64) if more else (rows, results)
    return plgpu.kernel(
        lambda *refs: _Block(tiling, norm_eps, gate, *refs).run(),
        out_type=jax.ShapeDtypeStruct(shape, dtype),
        grid=(blocks,),
        grid_names=("block",),
        scratch_types=[_shared_memory(tiling, operands)],
        compiler_params=mosaic.options(unsafe_no_auto_barriers=True, reduction_scratch_bytes=0),
        kernel_name="skinny_matmul",
    )(operands)


def choose_tiling(rows: int, outputs: int, inputs: int, parts: int, more: int) -> Tiling:
    """The widest results that still make enough thread blocks, and then the deepest steps."""
    multiprocessors = mosaic.multiprocessors()

    def suits(width: int) -> bool:
        is_whole = outputs % (parts * width) == 0 and (more < width or more % width == 0)
        return is_whole and outputs // (parts * width) >= _LEAST_BUSY * multiprocessors

    width = next((width for width in (64 // parts, 32) if suits(width)), 16)
    segments = _SIDE // (parts * width)
    columns, blocks = segments * _padded(rows), pl.cdiv(outputs // parts + more, width)
    room = _SHARED_BYTES // min(pl.cdiv(blocks, multiprocessors), _MOST_RESIDENT) - _SPARE_BYTES
    for depth in (depth for depth in (256, 128, 64) if inputs % (segments * depth) == 0):
        steps = inputs // (segments * depth)
        stage_bytes = 2 * depth * (_SIDE + columns + 2 * segments)  # Weights, x and float32 scales.
        other_bytes = columns * (2 * depth + 4 * _SIDE)  # The columns, and the sums.
        stages = min(steps, (room - other_bytes) // stage_bytes)
        if stages >= min(steps, _LEAST_STAGES):
            break
    return Tiling(width, segments, depth, stages)


def _padded(rows: int) -> int:
    return pl.cdiv(rows, 8) * 8  # A wgmma's columns come in eights.


def _shared_memory(tiling: Tiling, operands: _Operands) -> _Shared:
    (_, segments, depth, stages), scale = tiling, operands.norm_scale
    rows, dtype = _padded(len(operands.x)), operands.x.dtype
    plain = partial(plgpu.SMEM, transforms=())
    per_stage = partial(plgpu.Barrier, num_barriers=stages)
    return _Shared(
        weights=swizzled((stages, _SIDE, depth), dtype),
        x=plain((stages, rows, segments, depth), dtype),
        norm_scale=None if scale is None else plain((stages, segments, depth), scale.dtype),
        weights_ready=per_stage(num_arrivals=len(operands.weights) * segments),
        x_ready=per_stage(num_arrivals=1 if scale is None else 2),
        columns=swizzled((segments * rows, depth), dtype),
        sums=plain((segments * rows, _SIDE), jnp.float32),
        squares=plain((rows,), jnp.float32),
    )


@dataclass(frozen=True)
class _Block:
    """What one thread block does."""

    tiling: Tiling
    eps: float
    gate: Gate | None
    refs: _Operands
    out_ref: Ref
    smem: _Shared

    @property
    def _steps(self) -> int:
        return self.refs.x.shape[1] // self.tiling.segments

    @property
    def _own(self) -> Any:
        return pl.ds(lax.axis_index("block") * self.tiling.width, self.tiling.width)

    def run(self) -> None:
        refs, smem, (width, segments, _, stages) = self.refs, self.smem, self.tiling
        rows, padded, parts = self.out_ref.shape[0], smem.x.shape[1], refs.weights.shape[0]
        pl.loop(0, stages)(self._fetch)
        layout = mosaic.rows_in_warps(rows, lanes=16, run=width // 16)
        # Loaded now, so that they arrive during the products.
        results: list[Any] = [0] * parts
        if refs.bias is not None:
            results = [
                mosaic.load_row(refs.bias.at[part, self._own], (rows, width), layout)
                for part in range(parts)
            ]
        residual: Any = 0
        if refs.residual is not None:
            residual = mosaic.load_wide(refs.residual.at[:, self._own], layout)

        sums = pl.run_scoped(self._multiply, plgpu.ACC((_SIDE, segments * padded), jnp.float32))
        mosaic.store_transposed(smem.sums, sums)
        plgpu.commit_smem()

        for part in range(parts):
            y: Any = sum(
                mosaic.load_wide(
                    smem.sums.at[pl.ds(segment * padded, rows), self._place(part, segment)], layout
                )
                for segment in range(segments)
            )
            if refs.norm_scale is not None:
                squares = mosaic.load_wide(smem.squares.at[pl.ds(0, rows)], layout.reduce(1))
                factor = lax.rsqrt(squares / refs.weights.shape[2] + self.eps)
                y *= mosaic.along_rows(factor, y, layout)
            results[part] += y
        y = apply_gate(self.gate, *results) if self.gate else results[0]
        mosaic.store(self.out_ref.at[:, self._own], y + residual)

    def _place(self, part: int, segment: int) -> Any:
        """Among the rows of the product."""
        return pl.ds((part * self.tiling.segments + segment) * self.tiling.width, self.tiling.width)

    def _fetch(self, step: Array) -> None:
        refs, smem, (width, segments, depth, stages) = self.refs, self.smem, self.tiling
        stage, own_segments = lax.rem(step, stages), pl.ds(step * segments, segments)
        copy = partial(plgpu.copy_gmem_to_smem, barrier=smem.x_ready.at[stage])
        # The rows past the last stay as they are. Their results are never read.
        copy(refs.x.at[:, own_segments], smem.x.at[stage, pl.ds(0, refs.x.shape[0])])
        if refs.norm_scale is not None:
            copy(refs.norm_scale.at[own_segments], smem.norm_scale.at[stage])

        def copy_weights(ref: Ref, first: Array, part: int = 0) -> None:
            count = min(width, ref.shape[0])
            for segment in range(segments):
                inputs = pl.ds((step * segments + segment) * depth, depth)
                target = smem.weights.at[stage, pl.ds(self._place(part, segment).start, count)]
                source = ref.at[pl.ds(first, count), inputs]
                plgpu.copy_gmem_to_smem(source, target, smem.weights_ready.at[stage])

        first, (parts, outputs, _) = self._own.start, refs.weights.shape
        if refs.more_weights is None:
            for part in range(parts):
                copy_weights(refs.weights.at[part], first, part)
        else:
            pl.when(first < outputs)(lambda: copy_weights(refs.weights.at[0], first))
            pl.when(first >= outputs)(lambda: copy_weights(refs.more_weights, first - outputs))

    def _multiply(self, acc: Ref) -> Array:
        smem, (_, segments, depth, stages) = self.smem, self.tiling
        padded = smem.x.shape[1]
        layout = mosaic.rows_in_warps(padded, lanes=16, run=min(8, depth // 16))

        def take_step(step: Array, squares: Array) -> Array:
            stage = lax.rem(step, stages)
            plgpu.barrier_wait(smem.x_ready.at[stage])
            for segment in range(segments):
                x = plgpu.load(smem.x.at[stage, :, segment], layout=layout, optimized=False)
                if smem.norm_scale is not None:
                    # The norm's factor is the same along a row, so it waits for the sums.
                    x = x.astype(jnp.float32)
                    squares += (x * x).sum(axis=1)
                    x *= mosaic.load_row(smem.norm_scale.at[stage, segment], x.shape, layout)
                mosaic.store(smem.columns.at[pl.ds(segment * padded, padded)], x)
            plgpu.commit_smem()
            plgpu.barrier_wait(smem.weights_ready.at[stage])
            plgpu.wgmma(acc, smem.weights.at[stage], smem.columns.transpose((1, 0)))
            plgpu.wgmma_wait(0)
            plgpu.commit_smem()  # Every warp is now done with the stage and the columns.
            pl.when(step + stages < self._steps)(lambda: self._fetch(step + stages))
            return squares

        zeros = plgpu.layout_cast(jnp.zeros(padded, jnp.float32), layout.reduce(1))
        mosaic.store(smem.squares, lax.fori_loop(0, self._steps, take_step, zeros))
        return acc[...]
