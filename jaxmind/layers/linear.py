"""A dense layer, stored as checkpoints store it: outputs by inputs.

The weight stays a plain matrix, since XLA on a CPU would transpose a higher rank on every step.
"""

from functools import partial

import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxmind.layers.norm import Normed
from jaxmind.layers.projection import Projection
from jaxmind.layers.sharding import Placement
from pallas_kernels.gates import Gate

_FEW_ROWS = 128


class Linear(Projection):
    def __init__(
        self, placement: Placement, *, bias: bool = False, **outputs_then_inputs: int
    ) -> None:
        (axis, outputs), _ = outputs_then_inputs.items()
        self.placement, self.axes = placement, tuple(outputs_then_inputs)
        self.weight = placement.param(**outputs_then_inputs)
        self.bias = placement.param(**{axis: outputs}) if bias else None

    def __call__(
        self,
        x: Array | Normed,
        dtype: DTypeLike | None = None,
        *,
        gate: Gate | None = None,
        residual: Array | None = None,
    ) -> Array:
        rows, scale, eps = x if isinstance(x, Normed) else (x, None, 0)
        outputs, inputs = self.weight.shape
        fits = len(rows) == self.placement.tp == 1 and outputs % 8 == inputs % 64 == 0
        if self.placement.backend != "hopper" or not fits or (gate and self.bias is not None):
            return super().__call__(x, dtype, gate=gate, residual=residual)
        from pallas_kernels.matvec import matvec  # Mosaic GPU is slow to import.

        addend = None if residual is None else residual[0]
        if self.bias is not None:
            addend = self.bias[...] if addend is None else addend + self.bias[...]
        parts = self.weight[...].reshape(2 if gate else 1, -1, inputs)
        dtype = dtype or rows.dtype
        y = matvec(rows[0], parts, dtype, norm_scale=scale, norm_eps=eps, gate=gate, addend=addend)
        return y[None]

    def multiply(self, x: Array, dtype: DTypeLike | None) -> Array:
        # Left alone, a GPU would multiply float32 in TF32.
        precision = "highest" if x.dtype == jnp.float32 else None
        product = partial(jnp.einsum, precision=precision, preferred_element_type=dtype)
        if self.placement.platform == "cpu" and 1 < len(x) <= _FEW_ROWS:
            # A CPU repacks the right operand on each call, so let that be the small one.
            # The barriers stop XLA from swapping them back.
            return barrier(product("oi,it->ot", self.weight[...], barrier(x.T))).T
        return product("ti,oi->to", x, self.weight[...])
