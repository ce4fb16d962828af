"""Rounds weights to MXFP4 with JAX. Each row is rounded on its own, without calibration data."""

from functools import cache
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int32

from jaxmind.layers.formats.mxfp4.device import Mxfp4Weight, as_stored
from jaxmind.layers.formats.mxfp4.host import Mxfp4Matrix
from pallas_kernels.int4_matmul.mxfp4 import round_rows
from pallas_kernels.nibbles import pack_nibbles

_ROWS = 4096  # How many rows of a host's matrix are rounded at once.


def quantize(weight: Float[np.ndarray, "outputs inputs"]) -> Mxfp4Matrix:
    starts = range(0, len(weight), _ROWS)
    parts = [jax.device_get(_round(weight[row : row + _ROWS])) for row in starts]
    return Mxfp4Matrix(*map(np.concatenate, zip(*parts, strict=True)))


def write_rows(
    weight: Mxfp4Weight, indexes: Int32[np.ndarray, " rows"], rows: Float[Array, "rows inputs"]
) -> None:
    codes, scales = weight.codes.get_value(), weight.scales.get_value()
    put = _in_place(codes.sharding, scales.sharding)
    codes, scales = put(codes, scales, indexes, rows, weight.matrix.local_shape[1])
    weight.codes.set_value(codes)
    weight.scales.set_value(scales)


@jax.jit
def _round(rows: Array) -> tuple[Array, Array]:
    codes, scales = round_rows(rows)
    return pack_nibbles(codes), scales


@cache
def _in_place(*shardings: Any) -> Any:
    """Left to infer the results' shardings, JAX may rename them, and compile a second time."""
    return jax.jit(_put, out_shardings=shardings, static_argnums=4, donate_argnums=(0, 1))


def _put(
    codes: Array, scales: Array, indexes: Array, rows: Array, share: int
) -> tuple[Array, Array]:
    new_codes, new_scales = as_stored(*round_rows(rows), share)
    return (
        codes.at[indexes].set(new_codes, unique_indices=True),
        scales.at[:, indexes].set(new_scales, unique_indices=True),
    )
