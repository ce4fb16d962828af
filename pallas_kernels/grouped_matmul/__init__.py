"""Rows times the weights of the experts that they chose: one signature, several backends."""

import importlib

import chex
from jaxtyping import Array, Float, Int32

from pallas_kernels.backends import Backend
from pallas_kernels.fp8_matmul.weights import BLOCK, FP8, Fp8Weights
from pallas_kernels.gates import Gate
from pallas_kernels.grouped_matmul.groups import PANEL, Groups, plan_groups, tile_shape

__all__ = [
    "PANEL",
    "Groups",
    "fp8_grouped_matmul",
    "grouped_matmul",
    "kernels_take",
    "plan_groups",
    "tile_shape",
]


def grouped_matmul(
    x: Float[Array, "tiles size inputs"],
    weights: Float[Array, "experts parts outputs inputs"],
    expert: Int32[Array, " tiles"],
    *,
    gate: Gate = "silu",
    bias: Float[Array, " rows"] | None = None,
    backend: Backend = "xla",
) -> Float[Array, "tiles size outputs"]:
    """Each tile times its expert's weights. Two parts are a `gate` and what it gates.
    A `bias` has a value for each row of the weights, and is added before the gate.

    A tile whose expert is past the last is spare: it reads no weights, and its result is undefined.
    Spare tiles must come last.
    """
    experts, parts, outputs, inputs = weights.shape
    chex.assert_shape(x, (len(expert), None, inputs))
    chex.assert_shape(weights, (None, {1, 2}, None, None))
    chex.assert_type(weights, x.dtype)
    if bias is not None:
        chex.assert_shape(bias, (experts * parts * outputs,))
    backend = backend if kernels_take(outputs, inputs) else "xla"
    module = importlib.import_module(f"{__name__}.{backend}")
    return module.grouped_matmul(x, weights, expert, gate if parts == 2 else None, bias)


def fp8_grouped_matmul(
    x: Float[Array, "tiles size inputs"],
    weights: Fp8Weights,
    expert: Int32[Array, " tiles"],
    *,
    experts: int,
    parts: int,
    gate: Gate = "silu",
    bias: Float[Array, " rows"] | None = None,
    backend: Backend = "xla",
) -> Float[Array, "tiles size outputs"]:
    """The same on FP8 weights, whose experts and parts lie one below another. Hopper's kernel
    rounds the activations to FP8 too, in the weights' groups. The others dequantize the weights."""
    rows, inputs = weights.shape
    chex.assert_shape(x, (len(expert), None, inputs))
    chex.assert_shape(weights.scales, (None, rows))
    chex.assert_is_divisible(rows, experts * parts)
    chex.assert_is_divisible(inputs, weights.groups)
    chex.assert_type(weights.values, FP8)
    if bias is not None:
        chex.assert_shape(bias, (rows,))
    values = weights.values.reshape(experts, parts, -1, inputs)
    backend = backend if kernels_take(values.shape[2], inputs, weights.groups) else "xla"
    module = importlib.import_module(f"{__name__}.{backend}")
    return module.fp8_grouped_matmul(
        x, values, weights.scales, expert, gate if parts == 2 else None, bias
    )


def kernels_take(outputs: int, inputs: int, groups: int = 1) -> bool:
    """Whether one part of an expert's weights has a shape that the kernels take.
    FP8 weights have so many `groups` of scales."""
    return outputs % PANEL == inputs % PANEL == 0 and (groups == 1 or inputs == groups * BLOCK)
