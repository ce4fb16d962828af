"""One row times quantized weights, for sm_90, in Pallas (Mosaic GPU).

Plain cores would be slower than the memory here, and wgmma needs 64 outputs, so most matrices would
fill the GPU only if thread blocks shared their inputs and another launch added up the sums. Here a
thread block makes 16 or 32 results, and its warps share the inputs: in a *step*, each warp of a
warpgroup multiplies one panel.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels import mosaic
from pallas_kernels.gates import Gate, apply_gate
from pallas_kernels.int4_matmul.weights import PANEL, Int4Weights
from pallas_kernels.matvec import panels
from pallas_kernels.matvec.fragments import COLUMNS, SUMS
from pallas_kernels.matvec.operands import TILE, WARPS, Operands
from pallas_kernels.matvec.panels import Loaded
from pallas_kernels.mosaic import Ref

_HALF_PANEL = PANEL // 2
_THREADS = 128


class Tiling(NamedTuple):
    width: int  # The results of a thread block.
    warpgroups: int
    at_once: int  # The steps whose weights a warpgroup loads together, in one *turn*.


class _Shared(NamedTuple):
    x: Ref  # Padded to whole panels.
    sums: Ref  # [parts, width, all warps]
    prepared: Ref
    summed: Ref


def multiply(
    operands: Operands, result: jax.ShapeDtypeStruct, eps: float, gate: Gate | None
) -> Array:
    weights, parts = panels.fold(operands.weights), 2 if gate else 1
    rows, results = result.shape
    tiling = choose_tiling(operands, rows, results, parts)
    threads: Any = {"num_threads": tiling.warpgroups, "thread_name": "warpgroup"}
    shared = _Shared(
        x=plgpu.SMEM((len(operands.x), weights.codes.shape[1] * PANEL), operands.x.dtype),
        sums=plgpu.SMEM((parts, tiling.width, tiling.warpgroups * WARPS), jnp.float32),
        prepared=plgpu.Barrier(),
        summed=plgpu.Barrier(num_arrivals=tiling.warpgroups),
    )
    return plgpu.kernel(
        lambda *refs: _Block(tiling, eps, gate, *refs).run(),
        out_type=result,
        grid=(result.size // tiling.width,),
        grid_names=("block",),
        scratch_types=[shared],
        compiler_params=mosaic.options(unsafe_no_auto_barriers=True),
        kernel_name="quantized_matvec",
        **(threads if tiling.warpgroups > 1 else {}),
    )(operands._replace(weights=weights))


def choose_tiling(operands: Operands, rows: int, results: int, parts: int) -> Tiling:
    """All thread blocks should run at once, and registers hold about four warpgroups' loads."""
    blocks, room = rows * results // TILE, 4 * mosaic.multiprocessors()
    # The other formats take too many registers for wide blocks.
    if blocks > room and results % (2 * TILE) == 0 and isinstance(operands.weights, Int4Weights):
        return Tiling(2 * TILE, warpgroups=1, at_once=1)
    # For a norm, Pallas can sum a whole array only in a lone warpgroup.
    has_room = 2 * blocks <= room and operands.norm_scale is None
    return Tiling(TILE, warpgroups=2 if has_room else 1, at_once=2 // parts)


@dataclass(frozen=True)
class _Block:
    """What one thread block does."""

    tiling: Tiling
    eps: float
    gate: Gate | None
    refs: Operands
    out_ref: Ref
    smem: _Shared

    def run(self) -> None:
        width, warpgroups, at_once = self.tiling
        warpgroup = lax.axis_index("warpgroup") if warpgroups > 1 else jnp.int32(0)
        turns = pl.cdiv(self._steps, warpgroups * at_once)

        def steps_of(turn: Array | int) -> list[Array]:
            return [(turn * warpgroups + warpgroup) * at_once + i for i in range(at_once)]

        def add(sums: list[Array], turn: Array | int, loaded: list[list[Loaded]]) -> list[Array]:
            for step, parts in zip(steps_of(turn), loaded, strict=True):
                sums = jax.tree.map(jnp.add, sums, self._multiply(step, parts))
            return sums

        def take_turn(turn: Array, carry: Any) -> Any:
            following = list(map(self._load, steps_of(turn + 1)))
            return add(carry[0], turn, carry[1]), following

        # Each turn's weights are on their way during the work before it.
        loaded = list(map(self._load, steps_of(0)))
        pl.when(warpgroup == 0)(self._prepare_x)
        plgpu.barrier_wait(self.smem.prepared)
        sums = [panels.zeros(width)] * self._parts
        if turns > 1:
            sums, loaded = lax.fori_loop(0, turns - 1, take_turn, (sums, loaded))
        for part, y in enumerate(add(sums, turns - 1, loaded)):
            own = self.smem.sums.at[part, :, pl.ds(warpgroup * WARPS, WARPS)]
            mosaic.store(own, y.sum(axis=2) / COLUMNS)
        plgpu.barrier_arrive(self.smem.summed)
        pl.when(warpgroup == 0)(self._finish)

    @property
    def _parts(self) -> int:
        return 2 if self.gate else 1

    @property
    def _steps(self) -> int:
        return self.refs.x.shape[0] * pl.cdiv(self.refs.weights.codes.shape[1], WARPS)

    @property
    def _place(self) -> tuple[Array | int, Array]:
        """The row and the first column of its results."""
        (rows, results), first = self.out_ref.shape, lax.axis_index("block") * self.tiling.width
        return mosaic.divide(first, results) if rows > 1 else (0, first)

    def _outputs(self, row: Array | int) -> list[Any]:
        """The rows of each part's weights that this row of x meets."""
        (own_row, first), choices = self._place, self.refs.choices
        expert = 0 if choices is None else choices.expert[own_row + row]
        parts = (expert * self._parts + part for part in range(self._parts))
        return [pl.ds(first + part * self.out_ref.shape[1], self.tiling.width) for part in parts]

    def _locate(self, step: Array) -> tuple[Array | int, Any, Array]:
        """A step's row of x, its panels, and how many of those an earlier step has taken. The last
        steps move back, so as not to read past the end."""
        rows, count = self.refs.x.shape[0], self.refs.weights.codes.shape[1]
        index, row = mosaic.divide(step, rows) if rows > 1 else (step, 0)
        first = lax.min(index * WARPS, count - WARPS)
        return row, pl.ds(first, WARPS), index * WARPS - first

    def _load(self, step: Array) -> list[Loaded]:
        row, own_panels, _ = self._locate(step)
        return [panels.load(self.refs.weights, each, own_panels) for each in self._outputs(row)]

    def _multiply(self, step: Array, parts: list[Loaded]) -> list[Array]:
        row, own_panels, repeated = self._locate(step)
        ys = panels.multiply(parts, self.smem.x.at[row], own_panels)
        if self.refs.is_mixed:
            ys = [y * self.refs.choices.weight[row] for y in ys]
        is_new = plgpu.broadcasted_iota(jnp.int32, ys[0].shape, 1, layout=SUMS) >= repeated
        return [lax.select(is_new, y, lax.full_like(y, 0)) for y in ys]

    def _prepare_x(self) -> None:
        """Brings x to shared memory, normalised, and with zeros in any padding."""
        refs, smem, (rows, inputs) = self.refs, self.smem, self.refs.x.shape
        spans = _spans(inputs)

        def load(ref: Ref) -> list[Array]:
            return [
                plgpu.load(ref.at[span], layout=layout, optimized=False) for span, layout in spans
            ]

        for row in range(rows):
            pieces = load(refs.x.at[row])
            if refs.norm_scale is not None:
                scales, wide = load(refs.norm_scale), [x.astype(jnp.float32) for x in pieces]
                factor = lax.rsqrt(sum((x * x).sum() for x in wide) / inputs + self.eps)
                pieces = [
                    x * factor * scale.astype(x.dtype)
                    for x, scale in zip(wide, scales, strict=True)
                ]
            for (span, _), x in zip(spans, pieces, strict=True):
                mosaic.store(smem.x.at[row, span], x)
            if inputs % PANEL:
                zeros = plgpu.layout_cast(jnp.zeros(_HALF_PANEL, smem.x.dtype), spans[-1][1])
                mosaic.store(smem.x.at[row, pl.ds(inputs, _HALF_PANEL)], zeros)
        plgpu.barrier_arrive(smem.prepared)

    def _finish(self) -> None:
        refs, (row, first), width = self.refs, self._place, self.tiling.width
        layout, own = mosaic.rows_in_warps(width, lanes=WARPS, run=1), pl.ds(first, width)
        load = partial(mosaic.load_wide, layout=layout.reduce(1))
        # These are loaded while the other warps finish.
        residual = 0 if refs.residual is None else load(refs.residual.at[row, own])
        biases: list[Any] = [0] * self._parts
        for index in range(refs.x.shape[0] if refs.bias is not None else 0):
            share = refs.choices.weight[index] if refs.is_mixed else 1
            for part, outputs in enumerate(self._outputs(index)):
                biases[part] += load(refs.bias.at[outputs]) * share

        plgpu.barrier_wait(self.smem.summed)
        ys = [
            mosaic.load_wide(self.smem.sums.at[part], layout).sum(axis=1) + bias
            for part, bias in enumerate(biases)
        ]
        y = apply_gate(self.gate, *ys) if self.gate else ys[0]
        mosaic.store(self.out_ref.at[row, own], y + residual)


def _spans(inputs: int) -> list[tuple[Any, Any]]:
    """The whole panels of a row, and then any half one, each with its layout."""
    whole = inputs - inputs % PANEL
    strided = plgpu.Layout.WG_STRIDED((whole,), vec_size=math.gcd(8, whole // _THREADS))
    half = pl.ds(whole, _HALF_PANEL), mosaic.rows_in_warps(1, lanes=32, run=2).reduce(0)
    return [(pl.ds(0, whole), strided), *([half] if whole < inputs else [])]
