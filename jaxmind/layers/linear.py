"""A dense layer, stored as checkpoints store it: outputs by inputs.

The weight stays a plain matrix, since XLA on a CPU would transpose a higher rank on every step.
"""

from functools import partial

import jax.numpy as jnp
from flax import nnx
from jax.lax import optimization_barrier as barrier
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxmind.layers.sharding import Placement

_FEW_ROWS = 128


class Linear(nnx.Module):
    def __init__(self, on: Placement, *, bias: bool = False, **outputs_then_inputs: int) -> None:
        (axis, outputs), _ = outputs_then_inputs.items()
        self.axes = tuple(outputs_then_inputs)
        self.on_cpu = on.platform == "cpu"
        self.weight = on.param(**outputs_then_inputs)
        self.bias = on.param(**{axis: outputs}) if bias else None

    def __call__(
        self, x: Float[Array, "tokens inputs"], dtype: DTypeLike | None = None
    ) -> Float[Array, "tokens outputs"]:
        # Left alone, a GPU would multiply float32 in TF32.
        precision = "highest" if x.dtype == jnp.float32 else None
        product = partial(jnp.einsum, precision=precision, preferred_element_type=dtype)
        if self.on_cpu and 1 < len(x) <= _FEW_ROWS:
            # A CPU repacks the right operand on each call, so let that be the small one.
            # The barriers stop XLA from swapping them back.
            y = barrier(product("oi,it->ot", self.weight[...], barrier(x.T))).T
        else:
            y = product("ti,oi->to", x, self.weight[...])
        return y if self.bias is None else y + self.bias[...]
