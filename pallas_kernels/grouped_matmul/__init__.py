"""Rows times the weights of the experts that they chose: one signature, several backends."""

import importlib

import chex
from jaxtyping import Array, Float, Int32

from pallas_kernels.backends import Backend
from pallas_kernels.grouped_matmul.groups import PANEL, Groups, plan_groups

__all__ = ["PANEL", "Groups", "grouped_matmul", "kernels_take", "plan_groups"]


def grouped_matmul(
    x: Float[Array, "tiles size inputs"],
    weights: Float[Array, "experts parts outputs inputs"],
    expert: Int32[Array, " tiles"],
    *,
    backend: Backend = "xla",
) -> Float[Array, "tiles size outputs"]:
    """Each tile times its expert's weights. Two parts are a SiLU gate and what it gates.

    A tile whose expert is past the last is spare: it reads no weights, and its result is undefined.
    """
    _, parts, outputs, inputs = weights.shape
    chex.assert_shape(x, (len(expert), None, inputs))
    chex.assert_shape(weights, (None, {1, 2}, None, None))
    chex.assert_type(weights, x.dtype)
    backend = backend if kernels_take(parts * outputs, inputs) else "xla"
    return importlib.import_module(f"{__name__}.{backend}").grouped_matmul(x, weights, expert)


def kernels_take(rows: int, inputs: int) -> bool:
    """Whether an expert's weights, of all parts together, have a shape that the kernels take."""
    return rows % (2 * PANEL) == inputs % PANEL == 0
