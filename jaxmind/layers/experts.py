"""A mixture of experts. Every device holds its share of each expert's width."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from jaxmind.layers.formats.base import DeviceWeight, MatrixSpec
from jaxmind.layers.formats.dense import DenseWeight
from jaxmind.layers.kernel_policy import padded_expert_width
from jaxmind.layers.linear import Linear
from jaxmind.layers.mlp import GatedMLPSpec, gate_up_layout
from jaxmind.layers.norm import Normed
from jaxmind.layers.rules import Rule, Rules, linear_rules, nested, stack_rows
from jaxmind.layers.shard_layout import ShardLayout
from jaxmind.layers.sharding import partition
from jaxmind.layers.sublayer import MLP, BuildContext, MLPSpec, Workspace
from pallas_kernels.grouped_matmul import plan_groups


@dataclass(frozen=True)
class ExpertsSpec(MLPSpec):
    path = "experts"
    source = "mlp"

    count: int
    top_k: int  # How many experts each token uses.
    width: int
    normalised: bool  # Whether the routing weights of a token's experts add up to one.
    shared: GatedMLPSpec | None = None  # An expert that every token uses, behind its own gate.

    def build(self, context: BuildContext) -> "Experts":
        return Experts(self, context)

    def rules(self, hidden: int, *, stacked: bool) -> Rules:
        yield from linear_rules("router", {"gate": self.count}, hidden)
        yield "gate_up", self._rule(("gate", "up"), self.width, hidden, stacked)
        yield "down", self._rule(("down",), hidden, self.width, stacked)
        if self.shared:
            yield from nested(self.shared.rules(hidden, stacked=stacked), "shared", "shared_expert")
            yield from linear_rules("shared_gate", {"shared_expert_gate": 1}, hidden)

    def weights_read(self, hidden: int, tokens: int) -> float:
        """If the tokens choose their experts at random."""
        unused_share = (1 - self.top_k / self.count) ** tokens
        routed = self.count * (1 - unused_share) * 3 * self.width * hidden
        shared = self.shared.weights_read(hidden, tokens) if self.shared else 0
        return self.count * hidden + routed + shared

    def _rule(self, parts: tuple[str, ...], outputs: int, inputs: int, stacked: bool) -> Rule:
        if stacked:
            name, shape = f"experts.{'_'.join(parts)}_proj", (self.count, len(parts) * outputs)
            return Rule({name: (*shape, inputs)}, _merge_first_axes, quantizable=True)
        names = (f"experts.{i}.{part}_proj.weight" for i in range(self.count) for part in parts)
        return Rule(dict.fromkeys(names, (outputs, inputs)), stack_rows, quantizable=True)


class Experts(MLP):
    """The experts lie one below another in plain matrices, which load as any other layer's do."""

    def __init__(self, spec: ExpertsSpec, context: BuildContext) -> None:
        placement, hidden, count = context.placement, context.hidden, spec.count
        self.spec, self.placement, self.hidden = spec, placement, hidden
        multiple = context.weight_format.input_multiple(spec.width)
        self.width = width = padded_expert_width(placement, spec.width, multiple)
        self.router = Linear(placement, experts=count, hidden=hidden)
        gate_up = MatrixSpec.of(placement, mlp=count * 2 * width, hidden=hidden)
        down = MatrixSpec.of(placement, hidden=count * hidden, mlp=width)
        self.gate_up: DeviceWeight = DenseWeight(replace(gate_up, experts=count, parts=2))
        self.down: DeviceWeight = DenseWeight(replace(down, experts=count))
        self.shared = spec.shared.build(context) if spec.shared else None
        self.shared_gate = Linear(placement, experts=1, hidden=hidden) if spec.shared else None

    def __call__(self, x: Normed, residual: Array | None) -> Float[Array, "tokens hidden"]:
        rows, logits = x.value(), self.router(x, jnp.float32)
        best, chosen = jax.lax.top_k(logits, self.spec.top_k)
        total = jax.nn.logsumexp(best if self.spec.normalised else logits, axis=1, keepdims=True)
        gate_up, gate_up_partitions = self.gate_up.operands()
        down, down_partitions = self.down.operands()
        whole = partition()
        by_device = self.placement.on_each_device(
            self._mix_locally,
            (whole, whole, whole, gate_up_partitions, down_partitions),
            partition("mlp"),
        )(rows, chosen, jnp.exp(best - total), gate_up, down)
        y = by_device.sum(axis=0)  # The all-reduce.
        if self.shared is not None and self.shared_gate is not None:
            y += jax.nn.sigmoid(self.shared_gate(rows)) * self.shared(x, None)
        return y if residual is None else residual + y

    def shard_layouts(self) -> dict[str, ShardLayout]:
        spec, shared = self.spec, self.shared.shard_layouts() if self.shared else {}
        gate_up = gate_up_layout(spec.width, self.width, self.placement.tp, spec.count)
        return {"gate_up": gate_up} | {f"shared.{path}": x for path, x in shared.items()}

    def workspace(self) -> Workspace:
        routing = 8 * self.spec.count
        routed = self.spec.top_k * 3 * (self.hidden + self.width // self.placement.tp)
        scratch = self.gate_up.scratch_bytes + self.down.scratch_bytes
        shared = self.shared.workspace() if self.shared else Workspace(0, 0)
        return Workspace(routing + routed + shared.values_per_token, scratch + shared.scratch_bytes)

    def _mix_locally(
        self,
        x: Float[Array, "tokens hidden"],
        chosen: Int32[Array, "tokens top_k"],
        routing_weights: Float[Array, "tokens top_k"],
        gate_up: Any,
        down: Any,
    ) -> Float[Array, "1 tokens hidden"]:
        groups = plan_groups(chosen, self.spec.count, self.placement.backend)
        y = x.at[groups.token].get(mode="promise_in_bounds")
        y = self.gate_up.grouped_matmul(y, gate_up, groups.expert)
        y = self.down.grouped_matmul(y, down, groups.expert)
        y = y.reshape(-1, self.hidden).at[groups.row].get(mode="promise_in_bounds")
        return (y * routing_weights[..., None]).sum(axis=1).astype(x.dtype)[None]


def _merge_first_axes(tensor: Any) -> Any:
    return tensor.reshape(-1, *tensor.shape[2:])
