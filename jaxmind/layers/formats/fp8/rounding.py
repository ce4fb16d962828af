"""Rounds weights to FP8, always with JAX, since NumPy takes many times as long. Each row is
rounded on its own, and needs no calibration data."""

from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from jaxmind.layers.formats.fp8.device import Fp8Weight
from jaxmind.layers.formats.fp8.host import Fp8Matrix
from pallas_kernels.fp8_matmul import FP8, quantize_rows

_ROWS = 4096  # How many rows of a host's matrix are rounded at once.


def quantize(weight: Float[np.ndarray, "outputs inputs"]) -> Fp8Matrix:
    starts = range(0, len(weight), _ROWS)
    parts = [jax.device_get(_round(weight[row : row + _ROWS])) for row in starts]
    bits = np.concatenate([values.view(np.uint8) for values, _ in parts])
    return Fp8Matrix(bits, np.concatenate([scales.T for _, scales in parts]), None)


def write_rows(
    weight: Fp8Weight, indexes: Int32[np.ndarray, " rows"], rows: Float[Array, "rows inputs"]
) -> None:
    """The weight keeps its groups, so that the compiled programs still fit it."""
    values, scales = weight.values.get_value(), weight.scales.get_value()
    values, scales = _in_place(values.sharding, scales.sharding)(values, scales, indexes, rows)
    weight.values.set_value(values)
    weight.scales.set_value(scales)


@jax.jit
def _round(rows: Array) -> tuple[Array, Array]:
    return quantize_rows(rows, 1)


@cache
def _in_place(*shardings: Any) -> Any:
    """Left to infer the results' shardings, JAX may rename them, and compile a second time."""
    return jax.jit(_put, out_shardings=shardings, donate_argnums=(0, 1))


def _put(values: Array, scales: Array, indexes: Array, rows: Array) -> tuple[Array, Array]:
    new_values, new_scales = quantize_rows(rows, len(scales))
    new_scales *= rows.any(axis=1)  # So padding is the same whether or not it has been written.
    # Bytes are scattered in place. For FP8, XLA would first widen the whole matrix.
    bits = values.view(jnp.uint8).at[indexes].set(new_values.view(jnp.uint8), unique_indices=True)
    scales = scales.at[:, indexes].set(new_scales, unique_indices=True)
    return bits.view(FP8), scales
