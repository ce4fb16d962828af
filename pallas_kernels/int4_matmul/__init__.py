"""Activations times weights of four bits that stay packed: one signature, several backends.
The weights are int4 or, for experts, MXFP4. The two share their kernels, and differ in decoding.

With a `gate`, the first half of a matrix's outputs gates the second half.
"""

import importlib
from types import ModuleType

import chex
from jaxtyping import Array, Float, Int32

from pallas_kernels.backends import Backend
from pallas_kernels.gates import Gate
from pallas_kernels.int4_matmul.mxfp4 import GROUP, Mxfp4Weights, kernels_take_mxfp4
from pallas_kernels.int4_matmul.weights import (
    PANEL,
    Int4Weights,
    codes_dtype,
    kernels_take,
    store_codes,
)

__all__ = [
    "Int4Weights",
    "Mxfp4Weights",
    "codes_dtype",
    "int4_grouped_matmul",
    "int4_matmul",
    "kernels_take",
    "kernels_take_mxfp4",
    "mxfp4_grouped_matmul",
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
    bias: Float[Array, " rows"] | None = None,
    backend: Backend = "xla",
) -> Float[Array, "tiles size results"]:
    """Each tile times its expert's weights. The experts lie one below another.
    A `bias` has a value for each row of the weights, and is added before the gate.

    A tile whose expert is past the last is spare, and its result is undefined.
    """
    kernels = _implementation(x, weights, experts * (2 if gate else 1), backend)
    if bias is not None:
        chex.assert_shape(bias, weights.shape[:1])
    return kernels.grouped_matmul(x, weights, expert, experts, gate, bias)


def mxfp4_grouped_matmul(
    x: Float[Array, "tiles size inputs"],
    weights: Mxfp4Weights,
    expert: Int32[Array, " tiles"],
    *,
    experts: int,
    gate: Gate | None = None,
    bias: Float[Array, " rows"] | None = None,
    backend: Backend = "xla",
) -> Float[Array, "tiles size results"]:
    """The same on MXFP4 weights."""
    (rows, padded), inputs, matrices = weights.shape, x.shape[2], experts * (2 if gate else 1)
    chex.assert_equal(padded, inputs + -inputs % PANEL)
    chex.assert_shape(weights.scales, (padded // GROUP, rows))
    chex.assert_is_divisible(rows, matrices)
    if bias is not None:
        chex.assert_shape(bias, (rows,))
    backend = backend if kernels_take_mxfp4(rows // matrices, inputs) else "xla"
    kernels = importlib.import_module(f"{__name__}.{backend}")
    return kernels.grouped_matmul(x, weights, expert, experts, gate, bias)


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
