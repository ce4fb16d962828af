"""What the kernels take."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from pallas_kernels.fp8_matmul.weights import Fp8Weights
from pallas_kernels.int4_matmul import Int4Weights, Mxfp4Weights
from pallas_kernels.int4_matmul.weights import PANEL

Quantized = Fp8Weights | Int4Weights | Mxfp4Weights
Weights = Array | Quantized

WARPS = 4  # Of a warpgroup. With quantized weights, each takes one panel at a time.
TILE = 16  # The outputs of a warp's matrix instruction.
_MOST_SHARED_INPUTS = 32768  # Those of quantized weights wait in shared memory.


class Choices(NamedTuple):
    expert: Int32[Array, " top_k"]
    weight: Float32[Array, " top_k"] | None = None


class Operands(NamedTuple):
    """Arrays, or a kernel's refs to them. All but the first two may be None."""

    x: Any
    weights: Any
    norm_scale: Any
    bias: Any
    residual: Any
    choices: Any

    @property
    def is_mixed(self) -> bool:
        """Whether the result is a weighted sum of experts."""
        return self.choices is not None and self.choices.weight is not None


def kernels_take(weights: Weights, results: int, inputs: int, top_k: int = 1) -> bool:
    """`results` are the outputs of one part of one expert. A weighted sum has `top_k` rows of x."""
    match weights:
        case Fp8Weights():
            has_panels = inputs % PANEL == 0 and weights.groups in (1, inputs // PANEL)
        case Int4Weights():
            has_panels = weights.codes.dtype == jnp.uint16
        case Mxfp4Weights():
            has_panels = inputs % 64 == 0
        case _:
            return results % 8 == inputs % 64 == 0
    return (
        has_panels
        and results % TILE == 0
        and WARPS * PANEL <= inputs <= _MOST_SHARED_INPUTS // top_k
    )
