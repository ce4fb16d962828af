"""One row times a dense matrix, for sm_90, in Pallas (Mosaic GPU).

One row has no use for tensor cores, and the launches of the small operations around a product take
as long as the product does. So this kernel takes them over. A warp makes one output.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels import mosaic
from pallas_kernels.gates import Gate, apply_gate
from pallas_kernels.mosaic import Ref

_OUTPUTS = 4
_IN_FLIGHT = 2048  # Weights that a warp loads at once.
_WIDEST_LOAD = 256  # Weights that a warp reads in one instruction.


def matvec(
    x: Float[Array, " inputs"],
    weights: Float[Array, "parts outputs inputs"],
    dtype: DTypeLike,
    *,
    norm_scale: Float[Array, " inputs"] | None = None,
    norm_eps: float = 0,
    gate: Gate | None = None,
    addend: Float[Array, " outputs"] | None = None,
) -> Float[Array, " outputs"]:
    """With a `norm_scale`, x is RMS-normalised first. With a `gate` there are two parts."""
    _, outputs, inputs = weights.shape
    assert outputs % _OUTPUTS == 0 and inputs % 64 == 0
    return plgpu.kernel(
        partial(_kernel, norm_eps, gate),
        out_type=jax.ShapeDtypeStruct((outputs,), dtype),
        grid=(outputs // _OUTPUTS,),
        grid_names=("outputs",),
        compiler_params=mosaic.options(unsafe_no_auto_barriers=True),
        kernel_name="matvec",
    )(x, weights, norm_scale, addend)


def _kernel(
    eps: float,
    gate: Gate | None,
    x_ref: Ref,
    weights_ref: Ref,
    scale_ref: Ref,
    addend_ref: Ref,
    out_ref: Ref,
) -> None:
    parts, _, inputs = weights_ref.shape
    outputs = pl.ds(lax.axis_index("outputs") * _OUTPUTS, _OUTPUTS)
    # Narrow loads take many registers. In a long row, only the last few inputs get those.
    odd = inputs % _WIDEST_LOAD if inputs > _IN_FLIGHT else 0
    even = inputs - odd

    def add(sums: list[Any], first: Array | int, width: int, layout: Any) -> list[Array]:
        """Add `width` more inputs to the sums: one for each part, then one of x's squares."""
        columns, shape = pl.ds(first, width), (_OUTPUTS, width)
        load = partial(mosaic.load_wide, layout=layout)
        matrices = [load(weights_ref.at[part, outputs, columns]) for part in range(parts)]
        x = mosaic.load_row(x_ref.at[columns], shape, layout)
        scaled = (
            x if scale_ref is None else x * mosaic.load_row(scale_ref.at[columns], shape, layout)
        )
        terms = [*(matrix * scaled for matrix in matrices), x * x]
        return [total + term.sum(axis=1) for total, term in zip(sums, terms, strict=True)]

    layout = _layout(even)
    zeros = plgpu.layout_cast(jnp.zeros(_OUTPUTS, jnp.float32), layout.reduce(1))
    addend = (
        zeros if addend_ref is None else mosaic.load_wide(addend_ref.at[outputs], layout.reduce(1))
    )
    width, sums = _IN_FLIGHT // parts, [zeros] * (parts + 1)
    if steps := even // width:
        sums = lax.fori_loop(0, steps, lambda i, sums: add(sums, i * width, width, layout), sums)
    if rest := even % width:
        sums = add(sums, even - rest, rest, layout)
    if odd:
        sums = add(sums, even, odd, _layout(odd))

    *products, squares = sums
    if scale_ref is not None:
        products = [product * lax.rsqrt(squares / inputs + eps) for product in products]
    y = apply_gate(gate, *products) if gate else products[0]
    mosaic.store(out_ref.at[outputs], y + addend)


def _layout(inputs: int) -> Any:
    return mosaic.rows_in_warps(_OUTPUTS, lanes=32, run=math.gcd(_WIDEST_LOAD, inputs) // 32)
