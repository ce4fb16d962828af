"""The gated feed-forward layer, with gate and up projections in one matmul."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Array, Float

from jaxmind.layers.linear import Linear
from jaxmind.layers.rules import Rules, linear_rules
from jaxmind.layers.shard_layout import ShardLayout, pad_indexes
from jaxmind.layers.sharding import round_up
from jaxmind.layers.sublayer import MLP, BuildContext, Input, MLPSpec
from pallas_kernels.gates import Gate


@dataclass(frozen=True)
class GatedMLPSpec(MLPSpec):
    path = "mlp"
    source = "mlp"

    width: int
    bias: bool = False
    gate: Gate = "silu"
    fused_gate_up: bool = False  # Whether a checkpoint stores the two projections in one tensor.

    def build(self, context: BuildContext) -> "GatedMLP":
        return GatedMLP(self, context)

    def rules(self, hidden: int, *, stacked: bool) -> Rules:
        if self.fused_gate_up:
            sources = {"gate_up_proj": 2 * self.width}
        else:
            sources = {"gate_proj": self.width, "up_proj": self.width}
        yield from linear_rules("gate_up", sources, hidden, self.bias)
        yield from linear_rules("down", {"down_proj": hidden}, self.width, self.bias)

    def weights_read(self, hidden: int, tokens: int) -> float:
        return float(3 * self.width * hidden)


class GatedMLP(MLP):
    def __init__(self, spec: GatedMLPSpec, context: BuildContext) -> None:
        placement, hidden = context.placement, context.hidden
        multiple = placement.tp * context.weight_format.input_multiple(spec.width)
        self.spec, self.tp, self.width = spec, placement.tp, round_up(spec.width, multiple)
        self.gate_up = Linear(placement, mlp=2 * self.width, hidden=hidden, bias=spec.bias)
        self.down = Linear(placement, hidden=hidden, mlp=self.width, bias=spec.bias)

    def __call__(
        self, x: Input, residual: Array | None, live: Array | None = None
    ) -> Float[Array, "tokens hidden"]:
        return self.down(self.gate_up(x, gate=self.spec.gate), residual=residual)

    def shard_layouts(self) -> dict[str, ShardLayout]:
        layout = gate_up_layout(self.spec.width, self.width, self.tp)
        return {"gate_up.weight": layout, "gate_up.bias": layout}


def gate_up_layout(width: int, padded_width: int, tp: int, experts: int = 1) -> ShardLayout:
    """Each device gets its share of the gate, then of the up projection, for each expert."""
    projections = pad_indexes(np.arange(2 * experts * width).reshape(-1, width), padded_width)
    by_device = projections.reshape(2 * experts, tp, -1).swapaxes(0, 1)
    return ShardLayout(rows=by_device.ravel())
