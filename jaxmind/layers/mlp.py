"""The gated feed-forward layer, with gate and up projections in one matmul."""

from flax import nnx
from jaxtyping import Array, Float

from jaxmind.layers.linear import Linear
from jaxmind.layers.norm import Normed
from jaxmind.layers.sharding import Placement
from pallas_kernels.gates import Gate


class GatedMLP(nnx.Module):
    def __init__(
        self,
        hidden: int,
        width: int,
        placement: Placement,
        *,
        bias: bool = False,
        gate: Gate = "silu",
    ) -> None:
        self.gate = gate
        self.gate_up = Linear(placement, mlp=2 * width, hidden=hidden, bias=bias)
        self.down = Linear(placement, hidden=hidden, mlp=width, bias=bias)

    def __call__(self, x: Normed, residual: Array | None) -> Float[Array, "tokens hidden"]:
        return self.down(self.gate_up(x, gate=self.gate), residual=residual)
