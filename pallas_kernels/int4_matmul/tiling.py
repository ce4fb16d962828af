"""Chooses how the Hopper kernel divides a matmul among its thread blocks.

A linear layer takes the tiling that is fastest by a small model of the kernel's time. The model's
constants are fitted to kernel times on an H200, at Qwen3-8B's shapes.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from pallas_kernels.int4_matmul.weights import PANEL

SIDE = 64  # The outputs of a warpgroup, and the inputs of one wgmma call.

_MULTIPROCESSORS = 132
_SHARED_BYTES = 226 * 1024
_MOST_STAGES = 4
_MOST_SPLITS = 8
_MOST_REPEATED = 0.07  # The share of an expert's outputs that two thread blocks may both compute.
_BLOCK_MICROS = 2.5  # Filling a thread block's pipeline, and writing its results.
_PASS_MICROS = 2.5  # Launching the pass that adds up splits or applies the gate.
_PASS_MICROS_PER_VALUE = 0.7e-6


class Tiling(NamedTuple):
    """A thread block takes a tile of `size` rows, SIDE outputs for each of its `warpgroups`, and
    one of the `splits` of the inputs. It reads them in steps of `width`, `stages` at a time."""

    size: int
    warpgroups: int
    splits: int
    width: int
    stages: int
    has_producer: bool  # Whether one more warpgroup starts the copies, or all take turns.
    applies_gate: bool


@cache
def tile_linear(rows: int, outputs: int, inputs: int, group_size: int, gated: bool) -> Tiling:
    """`outputs` counts both halves of a gated matrix."""

    def micros(tiling: Tiling) -> float:
        size, warpgroups, splits, width, *_ = tiling
        blocks = _ceil(rows, size) * outputs // (warpgroups * SIDE) * splits
        panels = _ceil(inputs // width, splits) * width // PANEL
        # Dequantizing sets the pace for few rows, and the tensor cores do for many.
        panel = max(0.14 + 0.0014 * size, 0.0025 * size)
        total = _ceil(blocks, _MULTIPROCESSORS) * (panels * warpgroups * panel + _BLOCK_MICROS)
        if splits > 1 or gated != tiling.applies_gate:
            total += _PASS_MICROS + splits * rows * outputs * _PASS_MICROS_PER_VALUE
        if rows % size:  # Padding copies the inputs and the results.
            total += _PASS_MICROS + 2 * rows * (inputs + outputs) * _PASS_MICROS_PER_VALUE
        return total

    return min(_linear_tilings(rows, outputs, inputs, group_size, gated), key=micros)


def tile_experts(size: int, outputs: int, group_size: int, gated: bool) -> Tiling:
    """Experts make many short thread blocks. Without a producer, more of them share a
    multiprocessor, and hide each other's start and end."""
    counts = (4, 2, 1) if 64 < size <= 128 else (2, 1)
    warpgroups = next(n for n in counts if -outputs % (n * SIDE) <= _MOST_REPEATED * outputs)
    stages = 3 if 32 < size <= 64 else _stages(size, warpgroups, PANEL, group_size)
    return Tiling(size, warpgroups, 1, PANEL, stages, False, gated)


def _linear_tilings(
    rows: int, outputs: int, inputs: int, group_size: int, gated: bool
) -> Iterator[Tiling]:
    # A lone warpgroup leaves the tensor cores idle while it waits.
    counts = [count for count in (2, 3) if outputs % (count * SIDE) == 0] or [1]
    for most_rows in (256, 192, 128, 64):
        size = _ceil(_ceil(rows, _ceil(rows, most_rows)), 8) * 8
        width = 2 * PANEL if size <= 32 and inputs % (2 * PANEL) == 0 else PANEL
        steps = inputs // width
        for warpgroups in counts:
            # Registers: three warpgroups can hold the sums of 192 rows, or of 128 with a producer.
            if warpgroups == 3 and size > 192:
                continue
            has_producer = warpgroups < 3 or size <= 128
            stages = _stages(size, warpgroups, width, group_size)
            for splits in range(1, _MOST_SPLITS + 1):
                if (splits - 1) * _ceil(steps, splits) < steps:  # No split is empty.
                    applies_gate = gated and warpgroups == 2 and splits == 1
                    yield Tiling(
                        size, warpgroups, splits, width, stages, has_producer, applies_gate
                    )


def _stages(size: int, warpgroups: int, width: int, group_size: int) -> int:
    weight_bytes = width // 2 + 4 * width // group_size  # Codes, scales and zeros of one output.
    stage_bytes = 2 * size * width + warpgroups * SIDE * weight_bytes
    return min(_MOST_STAGES, _SHARED_BYTES // stage_bytes)


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
