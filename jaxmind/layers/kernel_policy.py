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


def uses_matvec(placement: Placement, rows: int, outputs: int, inputs: int) -> bool:
    """Whether a dense matmul runs in the kernel that also does the small operations around it."""
    is_one_row = rows == 1 and placement.tp == 1
    return placement.backend == "hopper" and is_one_row and outputs % 8 == 0 and inputs % 64 == 0


def uses_skinny_matmul(placement: Placement, rows: int, outputs: int, inputs: int) -> bool:
    """The same for a few rows."""
    has_few_rows = rows <= _MOST_SKINNY_ROWS and placement.tp == 1
    return (
        placement.backend == "hopper" and has_few_rows and outputs % 32 == 0 and inputs % 256 == 0
    )


def fuses_dense_gate(placement: Placement, rows: int, outputs: int, inputs: int) -> bool:
    """Whether a gated 16-bit matmul runs in the fused kernel. That multiplies only as fast as
    cuBLAS, so it wins where it saves a pass over many rows, and leaves few multiprocessors idle."""
    if placement.backend != "hopper" or not fused_matmul.kernels_take(outputs, inputs):
        return False
    # The sizes at which it measured faster.
    is_measured = (rows in (128, 256) or rows >= 512) and inputs % 128 == 0
    return is_measured and fused_matmul.gated_utilization(rows, outputs, inputs) > 0.9


def puts_weight_first(placement: Placement, rows: int) -> bool:
    """A CPU repacks a matmul's right operand on each call, so that should be the smaller one."""
    return placement.platform == "cpu" and 1 < rows <= _FEW_CPU_ROWS
