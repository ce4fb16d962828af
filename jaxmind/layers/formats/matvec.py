"""Runs one token's linear layer, or its experts, in Hopper's `matvec`."""

from jax.typing import DTypeLike
from jaxtyping import Array

from jaxmind.layers import kernel_policy
from jaxmind.layers.formats.base import DeviceWeight, Epilogue
from jaxmind.layers.norm import Normed, split_norm
from pallas_kernels.matvec import Choices, kernels_take, matvec


def suits_matvec(weight: DeviceWeight, x: Array | Normed, *, gated: bool, top_k: int = 1) -> bool:
    matrix = weight.matrix
    if not kernel_policy.uses_matvec(matrix.placement, len(split_norm(x)[0])):
        return False
    (outputs, inputs), weights = matrix.shape, weight.for_matvec()
    results = outputs // max(matrix.experts, 1) // (2 if gated else 1)
    return weights is not None and kernels_take(weights, results, inputs, top_k)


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
