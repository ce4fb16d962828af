"""One token times a matrix of any format, or times the experts that it chose, on Hopper.

The launches of the small operations around such a product take as long as the product does. So
these kernels take them over. Both read the weights straight into registers.
"""

import chex
import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.gates import Gate
from pallas_kernels.matvec.operands import Choices, Operands, Quantized, Weights, kernels_take

__all__ = ["Choices", "Quantized", "Weights", "kernels_take", "matvec"]


def matvec(
    x: Float[Array, "rows inputs"],
    weights: Weights,
    dtype: DTypeLike,
    *,
    norm_scale: Float[Array, " inputs"] | None = None,
    norm_eps: float = 0,
    bias: Float[Array, " outputs"] | None = None,
    gate: Gate | None = None,
    residual: Float[Array, "result_rows results"] | None = None,
    choices: Choices | None = None,
    experts: int = 1,
) -> Float[Array, "result_rows results"]:
    """x has one row. With a `norm_scale`, it is RMS-normalised first. It is never rounded to FP8.
    With a `gate`, the first half of the outputs gates the second.

    With `choices`, the weights and the bias are those of so many `experts`, one below another, and
    the result has a row for each choice. But if the choices have weights, then x has a row for
    each, and the result is their weighted sum, which takes no norm or gate.
    """
    from pallas_kernels.matvec import dense, quantized  # Mosaic GPU is slow to import.

    operands = Operands(x, weights, norm_scale, bias, residual, choices)
    rows, top_k = 1, len(choices.expert) if choices else 1
    if operands.is_mixed:
        chex.assert_shape(x, (top_k, None))
        assert norm_scale is None and gate is None
    else:
        chex.assert_shape(x, (1, None))
        rows = top_k
    results = weights.shape[0] // experts // (2 if gate else 1)
    assert kernels_take(weights, results, x.shape[1], len(x))
    kernel = quantized if isinstance(weights, Quantized) else dense
    return kernel.multiply(operands, jax.ShapeDtypeStruct((rows, results), dtype), norm_eps, gate)
