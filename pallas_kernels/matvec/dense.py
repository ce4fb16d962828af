"""One row times 16-bit weights, for sm_90, in Pallas (Mosaic GPU).

That has no use for tensor cores. A warp makes one output.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels import mosaic
from pallas_kernels.gates import Gate, apply_gate
from pallas_kernels.matvec.operands import Operands
from pallas_kernels.mosaic import Ref

_OUTPUTS = 4
_IN_FLIGHT = 2048  # Weights that a warp loads at once.
_WIDEST_LOAD = 256  # Weights that a warp reads in one instruction.


def multiply(
    operands: Operands, result: jax.ShapeDtypeStruct, eps: float, gate: Gate | None
) -> Array:
    return plgpu.kernel(
        partial(_kernel, eps, gate),
        out_type=result,
        grid=(result.size // _OUTPUTS,),
        grid_names=("block",),
        compiler_params=mosaic.options(unsafe_no_auto_barriers=True),
        kernel_name="matvec",
    )(operands)


def _kernel(eps: float, gate: Gate | None, refs: Operands, out_ref: Ref) -> None:
    (rows, results), inputs, choices = out_ref.shape, refs.x.shape[1], refs.choices
    first = lax.axis_index("block") * _OUTPUTS
    row, first = mosaic.divide(first, results) if rows > 1 else (0, first)
    own, parts = pl.ds(first, _OUTPUTS), 2 if gate else 1
    load = partial(mosaic.load_wide, layout=_layout(inputs).reduce(1))

    def project(x_ref: Ref, expert: Array | int) -> Array:
        outputs = [pl.ds(first + (expert * parts + i) * results, _OUTPUTS) for i in range(parts)]
        # Loaded now, so that they arrive during the products.
        biases = [] if refs.bias is None else [load(refs.bias.at[each]) for each in outputs]
        *ys, squares = _sums([refs.weights.at[each] for each in outputs], x_ref, refs.norm_scale)
        if refs.norm_scale is not None:
            ys = [y * lax.rsqrt(squares / inputs + eps) for y in ys]
        if biases:
            ys = [y + bias for y, bias in zip(ys, biases, strict=True)]
        return apply_gate(gate, *ys) if gate else ys[0]

    terms = [] if refs.residual is None else [load(refs.residual.at[row, own])]
    if not refs.is_mixed:
        terms.append(project(refs.x.at[0], 0 if choices is None else choices.expert[row]))
    else:
        for choice in range(refs.x.shape[0]):
            y = project(refs.x.at[choice], choices.expert[choice])
            terms.append(y * choices.weight[choice])
    mosaic.store(out_ref.at[row, own], sum(terms[1:], terms[0]))


def _sums(parts: list[Ref], x_ref: Ref, scale_ref: Ref) -> list[Array]:
    """The products of each part's rows with x times any scales, and then the sum of x's squares."""
    [inputs] = x_ref.shape
    # Narrow loads take many registers. In a long row, only the last few inputs get those.
    odd = inputs % _WIDEST_LOAD if inputs > _IN_FLIGHT else 0
    even = inputs - odd

    def add(sums: list[Any], first: Array | int, width: int, layout: Any) -> list[Array]:
        columns, shape = pl.ds(first, width), (_OUTPUTS, width)
        matrices = [mosaic.load_wide(part.at[:, columns], layout) for part in parts]
        scaled = x = mosaic.load_row(x_ref.at[columns], shape, layout)
        if scale_ref is not None:
            scaled *= mosaic.load_row(scale_ref.at[columns], shape, layout)
        terms = [*(matrix * scaled for matrix in matrices), x * x]
        return [total + term.sum(axis=1) for total, term in zip(sums, terms, strict=True)]

    layout = _layout(even)
    zeros = plgpu.layout_cast(jnp.zeros(_OUTPUTS, jnp.float32), layout.reduce(1))
    width, sums = _IN_FLIGHT // len(parts), [zeros] * (len(parts) + 1)
    if steps := even // width:
        sums = lax.fori_loop(0, steps, lambda i, sums: add(sums, i * width, width, layout), sums)
    if rest := even % width:
        sums = add(sums, even - rest, rest, layout)
    return add(sums, even, odd, _layout(odd)) if odd else sums


def _layout(inputs: int) -> Any:
    return mosaic.rows_in_warps(_OUTPUTS, lanes=32, run=math.gcd(_WIDEST_LOAD, inputs) // 32)
