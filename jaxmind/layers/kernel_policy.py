"""Decides which code runs each layer, and which padding lets a kernel take it.

A placement names the best backend for its device and dtype. Each operation uses that backend if
its kernels take the layer's shape, and XLA otherwise. A choice of XLA records why, for a warning.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from jaxmind.layers.sharding import Placement, round_up
from pallas_kernels import fused_matmul, grouped_matmul, paged_attention
from pallas_kernels.backends import Backend

_FEW_CPU_ROWS = 128
_MOST_SKINNY_ROWS = 16
_MOST_DECODED = 2**27  # On more weights, wgmma gains more time than the added launches take.
_MOST_ADAPTED_ROWS = 256
_MOST_RANKS_READ = 768  # More are slower than XLA, and one tile's would overflow shared memory.
_MOST_SPLIT_ROWS, _SPLIT_INPUTS = 512, 512


@dataclass(frozen=True)
class KernelChoice:
    backend: Backend
    obstacle: str | None = None  # Why this is not the placement's backend.


def choose_kernel(
    placement: Placement, operation: str, kernels_take: Callable[..., bool], **sizes: int
) -> KernelChoice:
    """`kernels_take` is the operation's own test of `sizes`, which are those on one device."""
    if placement.backend == "xla" or kernels_take(**sizes):
        return KernelChoice(placement.backend)
    shape = ", ".join(f"{name}={size}" for name, size in sizes.items())
    return KernelChoice("xla", f"no {operation} kernel takes {shape}")


def attention_kernel(placement: Placement, head_dim: int) -> KernelChoice:
    return choose_kernel(placement, "attention", paged_attention.kernels_take, head_dim=head_dim)


def grouped_matmul_kernel(placement: Placement, outputs: int, inputs: int) -> KernelChoice:
    return choose_kernel(
        placement, "grouped matmul", grouped_matmul.kernels_take, outputs=outputs, inputs=inputs
    )


def fp8_matmul_kernel(placement: Placement, outputs: int, inputs: int, groups: int) -> KernelChoice:
    if placement.backend != "hopper":  # The others dequantize, at any shape.
        return KernelChoice(placement.backend)
    sizes = {"outputs": outputs, "inputs": inputs, "groups": groups}
    return choose_kernel(placement, "FP8 matmul", fused_matmul.kernels_take, **sizes)


def fp8_grouped_matmul_kernel(
    placement: Placement, outputs: int, inputs: int, groups: int
) -> KernelChoice:
    sizes = {"outputs": outputs, "inputs": inputs, "groups": groups}
    return choose_kernel(placement, "FP8 grouped matmul", grouped_matmul.kernels_take, **sizes)


def padded_head_dim(head_dim: int, *, normalised: bool) -> int:
    """Zeros bring a head such as Phi-3's, of 96, to a size that the kernels take. A normalised
    head is left alone, because the zeros would change its mean square."""
    return 128 if 64 < head_dim < 128 and not normalised else head_dim


def padded_expert_width(placement: Placement, width: int, multiple: int) -> int:
    """A width that gives each device an equal share: a `multiple` that the weight format needs,
    and whole panels if a kernel reads them."""
    panel = 1 if placement.backend == "xla" else grouped_matmul.PANEL
    slices = 1 if placement.expert_parallel else placement.tp
    return round_up(width, slices * math.lcm(panel, multiple))


def uses_matvec(placement: Placement, rows: int, quantized_weights: int) -> bool:
    """Whether a matmul that reads so many quantized weights runs in a kernel that also does the
    small operations around it, provided that one takes its shape."""
    is_one_row = rows == 1 and placement.tp == 1
    return placement.backend == "hopper" and is_one_row and quantized_weights <= _MOST_DECODED


def uses_skinny_matmul(placement: Placement, rows: int, outputs: int, inputs: int) -> bool:
    """Whether a dense matmul runs in the kernel that does for a few rows what `matvec` does."""
    has_few_rows = rows <= _MOST_SKINNY_ROWS and placement.tp == 1
    return (
        placement.backend == "hopper" and has_few_rows and outputs % 32 == 0 and inputs % 256 == 0
    )


def fuses_dense(placement: Placement, rows: int, outputs: int, inputs: int, gated: bool) -> bool:
    """Whether a 16-bit matmul runs in the fused kernel. With many rows that is only as fast as
    cuBLAS, so it wins where it saves a gate's pass, and leaves few multiprocessors idle."""
    if placement.backend != "hopper" or not fused_matmul.kernels_take(outputs, inputs):
        return False
    # The sizes at which it measured faster. Others would take a launch to be padded, or are too
    # many for each multiprocessor to read by itself.
    if placement.tp == 1 and ((rows <= 64 and rows % 8 == 0) or rows == 128):
        return True
    is_measured = gated and (rows in (128, 256) or rows >= 512) and inputs % 128 == 0
    return is_measured and fused_matmul.gated_utilization(rows, outputs, inputs) > 0.9


def fuses_adapters(
    placement: Placement, rows: int, outputs: int, inputs: int, ranks: int, bands: int, gated: bool
) -> bool:
    """Whether a dense matmul also multiplies by the adapters' A, and one more kernel does the rest.
    `ranks` are a band's. That kernel reads them anew for every 64 rows, and for both
    halves of a gate."""
    if placement.backend != "hopper" or placement.tp > 1 or rows > _MOST_ADAPTED_ROWS:
        return False
    if rows % 8 and not uses_skinny_matmul(placement, rows, outputs, inputs):
        return False
    is_whole = outputs % (64 * math.lcm(2, bands)) == 0 and inputs % 64 == 0 and ranks % 16 == 0
    return is_whole and -(-rows // 64) * max(bands, 1 + gated) * ranks <= _MOST_RANKS_READ


def shrink_splits(placement: Placement, rows: int, inputs: int) -> int:
    """Into how many parts to cut the inputs of the adapters' A. With so few outputs, cuBLAS would
    give all the inputs to a handful of multiprocessors."""
    is_few = placement.backend != "xla" and placement.tp == 1 and rows <= _MOST_SPLIT_ROWS
    return inputs // _SPLIT_INPUTS if is_few and inputs % _SPLIT_INPUTS == 0 else 1


def puts_weight_first(placement: Placement, rows: int) -> bool:
    """A CPU repacks a matmul's right operand on each call, so that should be the smaller one."""
    return placement.platform == "cpu" and 1 < rows <= _FEW_CPU_ROWS
