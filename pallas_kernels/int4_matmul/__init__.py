"""Activations times int4 weights that stay packed: one signature, several backends.

With a `gate`, the first half of a matrix's outputs gates the second half.
"""

import importlib
from types import ModuleType

import chex
from jaxtyping import Array, Float, Int32

from pallas_kernels.backends import Backend
from pallas_kernels.gates import Gate
from pallas_kernels.int4_matmul.weights import Int4Weights, codes_dtype, kernels_take, store_codes

__all__ = [
    "Int4Weights",
    "codes_dtype",
    "int4_grouped_matmul",
    "int4_matmul",
    "kernels_take",
    "store_codes",
]


def int4_matmul(
    x: Float[Array, "rows inputs"],
    weights: Int4Weights,
    *,
    gate: Gate | None = None,
    backend: Backend = "xla",
) -> Float[Array, "rows results"]:
    return _implementation(x, weights, 1, backend).int4_matmul(x, weights, gate)


def int4_grouped_matmul(
    x: Float[Array, "tiles size inputs"],
    weights: Int4Weights,
    expert: Int32[Array, " tiles"],
    *,
    experts: int,
    gate: Gate | None = None,
    backend: Backend = "xla",
) -> Float[Array, "tiles size results"]:
    """Each tile times its expert's weights. The experts lie one below another.

    A tile whose expert is past the last is spare, and its result is undefined.
    """
    kernels = _implementation(x, weights, experts * (2 if gate else 1), backend)
    return kernels.int4_grouped_matmul(x, weights, expert, experts, gate)


def _implementation(x: Array, weights: Int4Weights, matrices: int, backend: Backend) -> ModuleType:
    outputs, inputs = weights.shape
    shape = outputs // matrices, inputs, weights.group_size
    chex.assert_shape(x, (..., inputs))
    chex.assert_shape([weights.scales, weights.zeros], (None, outputs))
    chex.assert_is_divisible(inputs, len(weights.scales))
    chex.assert_is_divisible(outputs, matrices)
    chex.assert_type([weights.scales, weights.zeros], x.dtype)
    chex.assert_type(weights.codes, codes_dtype(backend, *shape))
    return importlib.import_module(f"{__name__}.{backend if kernels_take(*shape) else 'xla'}")
