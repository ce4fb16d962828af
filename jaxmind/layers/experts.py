"""A mixture of experts. Every device holds its share of each expert's width or, under expert
parallelism, some of the experts whole. Either way it routes all tokens, and computes a part of
each one's result."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxmind.layers.formats.base import DeviceWeight, MatrixSpec
from jaxmind.layers.formats.dense import DenseWeight
from jaxmind.layers.kernel_policy import padded_expert_width
from jaxmind.layers.linear import Linear
from jaxmind.layers.mlp import GatedMLP, GatedMLPSpec, gate_up_layout
from jaxmind.layers.norm import Normed
from jaxmind.layers.rules import Rule, Rules, Shape, linear_rules, nested, stack_rows
from jaxmind.layers.shard_layout import ShardLayout
from jaxmind.layers.sharding import TP, partition, round_up
from jaxmind.layers.sigmoid_routing import SigmoidRouting
from jaxmind.layers.sublayer import MLP, BuildContext, Input, MLPSpec
from pallas_kernels import routing


@dataclass(frozen=True)
class ExpertsSpec(MLPSpec):
    path = "experts"
    source = "mlp"

    count: int
    top_k: int  # How many experts each token uses.
    width: int
    normalised: bool  # Whether the routing weights of a token's experts add up to one.
    shared: GatedMLPSpec | None = None  # An expert that every token uses.
    shared_gate: bool = True  # Whether a sigmoid of the token weighs the shared expert.
    shared_source: str = "shared_expert"  # Its name in a checkpoint.
    sigmoid: SigmoidRouting | None = None  # None weighs the experts by a softmax.

    def build(self, context: BuildContext) -> "Experts":
        return Experts(self, context)

    def rules(self, hidden: int, *, stacked: bool) -> Rules:
        yield from linear_rules("router", {"gate": self.count}, hidden)
        if self.sigmoid:
            yield "router_bias", Rule({"gate.e_score_correction_bias": (self.count,)})
        yield "gate_up", self._rule(("gate", "up"), self.width, hidden, stacked)
        yield "down", self._rule(("down",), hidden, self.width, stacked)
        if self.shared:
            shared = self.shared.rules(hidden, stacked=stacked)
            yield from nested(shared, "shared", self.shared_source)
        if self.shared and self.shared_gate:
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
        sources: dict[str, Shape] = dict.fromkeys(names, (outputs, inputs))
        return Rule(sources, stack_rows, quantizable=True, experts=self.count)


@jax.tree_util.register_dataclass
@dataclass
class ExpertChoices:
    """Goes with one call of a layer, which follows any `replayed`, and fills in `made`."""

    replayed: Int32[Array, "tokens top_k"] | None = None  # Negative where the router is to choose.
    made: Int32[Array, "tokens top_k"] | None = None  # Undefined for padding.


class Experts(MLP):
    """The experts lie one below another in plain matrices, which load as any other layer's do."""

    def __init__(self, spec: ExpertsSpec, context: BuildContext) -> None:
        placement, hidden, count = context.placement, context.hidden, spec.count
        self.spec, self.placement = spec, placement
        multiple = context.weight_format.input_multiple(spec.width, for_experts=True)
        self.width = width = padded_expert_width(placement, spec.width, multiple)
        self.router = Linear(placement, experts=count, hidden=hidden)
        # Its values differ by less than 16 bits can tell apart.
        self.router_bias = placement.param(jnp.float32, experts=count) if spec.sigmoid else None
        if placement.expert_parallel:
            padded = round_up(count, placement.tp)  # With experts of zeros, which no token chooses.
            self.held = padded // placement.tp
            gate_up = MatrixSpec.of(placement, whole_experts=padded * 2 * width, hidden=hidden)
            down = MatrixSpec.of(placement, whole_experts=padded * hidden, width=width)
        else:
            self.held = count
            gate_up = MatrixSpec.of(placement, mlp=count * 2 * width, hidden=hidden)
            down = MatrixSpec.of(placement, hidden=count * hidden, mlp=width)
        self.gate_up: DeviceWeight = DenseWeight(replace(gate_up, experts=self.held, parts=2))
        self.down: DeviceWeight = DenseWeight(replace(down, experts=self.held))
        self.shared = spec.shared.build(context) if spec.shared else None
        is_gated = spec.shared and spec.shared_gate
        self.shared_gate = Linear(placement, experts=1, hidden=hidden) if is_gated else None

    def __call__(
        self,
        x: Input,
        residual: Array | None,
        live: Bool[Array, " tokens"] | None = None,
        choices: ExpertChoices | None = None,
    ) -> Float[Array, "tokens hidden"]:
        rows = x.value() if isinstance(x, Normed) else x
        logits, scores = self.router(x, jnp.float32), None
        if self.spec.sigmoid and self.router_bias is not None:
            scores = jax.nn.sigmoid(logits)
            logits = self.spec.sigmoid.priorities(scores, self.router_bias[...])
        gate_up, gate_up_partitions = self.gate_up.operands()
        down, down_partitions = self.down.operands()
        whole, live = partition(), jnp.ones(len(rows), bool) if live is None else live
        # With no all-reduce to wait for, the kernel that sums the experts can add the residual.
        early, late = (residual, None) if self.placement.tp == 1 else (None, residual)
        by_device, made = self.placement.on_each_device(
            self._mix_locally,
            (whole, whole, whole, whole, whole, gate_up_partitions, down_partitions, whole),
            (partition("mlp"), whole),
        )(rows, logits, scores, live, early, gate_up, down, choices)
        if choices:
            choices.made = made
        # The all-reduce. XLA makes one of this and the shared expert's if their dtypes agree.
        merges = self.shared is not None and self.placement.tp > 1
        y = by_device.sum(axis=0, dtype=by_device.dtype if merges else None)
        if self.shared is not None:
            y += self._run_shared(self.shared, x, rows)
        return y if late is None else late + y

    def shard_layouts(self) -> dict[str, ShardLayout]:
        spec, shared = self.spec, self.shared.shard_layouts() if self.shared else {}
        slices = self.placement.shards(self.down.matrix.axes[1])
        gate_up = gate_up_layout(spec.width, self.width, slices, spec.count)
        return {"gate_up": gate_up} | {f"shared.{path}": x for path, x in shared.items()}

    def _run_shared(self, shared: GatedMLP, x: Input, rows: Array) -> Array:
        if self.shared_gate is None:
            return shared(x, None)
        weight = jax.nn.sigmoid(self.shared_gate(rows))
        if self.placement.tp == 1:
            return weight * shared(x, None)
        # With nothing between its all-reduce and the experts', XLA on a GPU makes one of the two.
        return shared.down(weight * shared.gate_up(x, gate=shared.spec.gate))

    def _mix_locally(
        self,
        x: Float[Array, "tokens hidden"],
        logits: Float[Array, "tokens experts"],
        scores: Float[Array, "tokens experts"] | None,
        live: Bool[Array, " tokens"],
        residual: Float[Array, "tokens hidden"] | None,
        gate_up: Any,
        down: Any,
        choices: ExpertChoices | None,
    ) -> tuple[Float[Array, "1 tokens hidden"], Int32[Array, "tokens top_k"] | None]:
        spec, backend = self.spec, self.placement.backend
        held = None
        if self.placement.expert_parallel:
            held = routing.HeldExperts(jax.lax.axis_index(TP) * self.held, self.held)
        y, routes = routing.dispatch(
            x,
            logits,
            live,
            top_k=spec.top_k,
            normalised=spec.normalised,
            scores=scores,
            replayed=choices.replayed if choices else None,
            held=held,
            backend=backend,
        )
        made = routes.chosen if choices else None
        if spec.sigmoid and spec.sigmoid.scale != 1:
            routes = routes._replace(weight=routes.weight * spec.sigmoid.scale)
        y = self.gate_up.grouped_matmul(y, gate_up, routes.expert)
        y = self.down.grouped_matmul(y, down, routes.expert)
        return routing.combine(y, routes, residual, backend=backend)[None], made


def _merge_first_axes(tensor: Any) -> Any:
    return tensor.reshape(-1, *tensor.shape[2:])
