"""Runs one token's linear layer, or its experts, in Hopper's `matvec`."""

from jax.typing import DTypeLike
from jaxtyping import Array

from jaxmind.layers import kernel_policy
from jaxmind.layers.formats.base import DeviceWeight, Epilogue
from jaxmind.layers.norm import Normed, split_norm
from pallas_kernels.matvec import Choices, Quantized, kernels_take, matvec


def suits_matvec(weight: DeviceWeight, x: Array | Normed, *, gated: bool, top_k: int = 1) -> bool:
    """`top_k` counts the experts that a token chooses."""
    matrix, weights = weight.matrix, weight.for_matvec()
    outputs, inputs = matrix.shape[0] // max(matrix.experts, 1), matrix.shape[1]
    decoded = top_k * outputs * inputs if isinstance(weights, Quantized) else 0
    return (
        weights is not None
        and kernel_policy.uses_matvec(matrix.placement, len(split_norm(x)[0]), decoded)
        and kernels_take(weights, outputs // (2 if gated else 1), inputs, top_k)
    )


def run_matvec(
    weight: DeviceWeight,
    x: Array | Normed,
    dtype: DTypeLike | None,
    epilogue: Epilogue,
    choices: Choices | None = None,
) -> Array:
    weights = weight.for_matvec()
    assert weights is not None
    rows, scale, eps = split_norm(x)
    return matvec(
        rows,
        weights,
        dtype or rows.dtype,
        norm_scale=scale,
        norm_eps=eps,
        choices=choices,
        experts=max(weight.matrix.experts, 1),
        **epilogue._asdict(),
    )
