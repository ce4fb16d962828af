"""A mixture of experts. Every device holds its share of each expert's width or, under expert
parallelism, some of the experts whole. Either way it routes all tokens, and computes a part of
each one's result."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int32

from jaxmind.layers.formats.base import DeviceWeight, Epilogue, MatrixSpec
from jaxmind.layers.formats.dense import DenseWeight
from jaxmind.layers.formats.matvec import run_matvec, suits_matvec
from jaxmind.layers.kernel_policy import padded_expert_width
from jaxmind.layers.linear import Linear
from jaxmind.layers.mlp import GatedMLP, GatedMLPSpec, gate_up_layout
from jaxmind.layers.norm import Normed
from jaxmind.layers.rules import Rule, Rules, Shape, linear_rules, nested, stack_rows
from jaxmind.layers.shard_layout import PADDING, ShardLayout
from jaxmind.layers.sharding import TP, partition, round_up
from jaxmind.layers.sigmoid_routing import SigmoidRouting
from jaxmind.layers.sublayer import MLP, BuildContext, Input, MLPSpec
from pallas_kernels import routing
from pallas_kernels.gates import Gate
from pallas_kernels.matvec import Choices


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
    gate: Gate = "silu"
    bias: bool = False  # Whether the router and each expert's projections add one.
    expert_scales: bool = False  # Whether a learned factor multiplies each expert's routing weight.
    router_source: str = "gate"  # The router's name in a checkpoint.
    # Whether a checkpoint stacks the experts inputs by outputs, with gate and up columns in turn.
    interleaved: bool = False

    def build(self, context: BuildContext) -> "Experts":
        return Experts(self, context)

    def rules(self, hidden: int, *, stacked: bool) -> Rules:
        router, count = self.router_source, self.count
        yield from linear_rules("router", {router: count}, hidden, self.bias)
        if self.sigmoid:
            yield "router_bias", Rule({f"{router}.e_score_correction_bias": (count,)})
        if self.expert_scales:
            yield "expert_scales", Rule({f"{router}.per_expert_scale": (count,)})
        yield "gate_up", self._rule(("gate", "up"), self.width, hidden, stacked)
        yield "down", self._rule(("down",), hidden, self.width, stacked)
        if self.bias:
            yield "gate_up_bias", Rule({"experts.gate_up_proj_bias": (count, 2 * self.width)})
            yield "down_bias", Rule({"experts.down_proj_bias": (count, hidden)})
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
        if stacked or self.interleaved:
            name, shape = f"experts.{'_'.join(parts)}_proj", (self.count, len(parts) * outputs)
            rule = Rule({name: (*shape, inputs)}, _merge_first_axes, quantizable=True)
            return replace(rule, transposed=self.interleaved)
        names = (f"experts.{i}.{part}_proj.weight" for i in range(self.count) for part in parts)
        sources: dict[str, Shape] = dict.fromkeys(names, (outputs, inputs))
        return Rule(sources, stack_rows, quantizable=True, experts=self.count)


@jax.tree_util.register_dataclass
@dataclass
class ExpertChoices:
    """Goes with one call of a layer, which follows any `replayed`, and fills in `made`."""

    replayed: Int32[Array, "tokens top_k"] | None = None  # Negative where the router is to choose.
    made: Int32[Array, "tokens top_k"] | None = None  # Undefined for padding.


class _Projection(NamedTuple):
    """The arrays of one grouped matmul or, for `shard_map`, their partitions."""

    operands: Any
    bias: Any  # [experts, outputs], or None.


class Experts(MLP):
    """The experts lie one below another in plain matrices, which load as any other layer's do."""

    def __init__(self, spec: ExpertsSpec, context: BuildContext) -> None:
        placement, hidden, count = context.placement, context.hidden, spec.count
        self.spec, self.placement = spec, placement
        multiple = context.weight_format.input_multiple(spec.width, for_experts=True)
        self.width = width = padded_expert_width(placement, spec.width, multiple)
        self.router = Linear(placement, experts=count, hidden=hidden, bias=spec.bias)
        # Its values differ by less than 16 bits can tell apart.
        self.router_bias = placement.param(jnp.float32, experts=count) if spec.sigmoid else None
        self.expert_scales = placement.param(experts=count) if spec.expert_scales else None
        if placement.expert_parallel:
            padded = round_up(count, placement.tp)  # With experts of zeros, which no token chooses.
            self.held = padded // placement.tp
            gate_up = MatrixSpec.of(placement, whole_experts=padded * 2 * width, hidden=hidden)
            down = MatrixSpec.of(placement, whole_experts=padded * hidden, width=width)
            self._bias_axes = ("whole_experts", "width"), ("whole_experts", "hidden")
        else:
            self.held = count
            gate_up = MatrixSpec.of(placement, mlp=count * 2 * width, hidden=hidden)
            down = MatrixSpec.of(placement, hidden=count * hidden, mlp=width)
            self._bias_axes = ("experts", "mlp"), ("experts", "hidden")
        self.gate_up: DeviceWeight = DenseWeight(replace(gate_up, experts=self.held, parts=2))
        self.down: DeviceWeight = DenseWeight(replace(down, experts=self.held))
        self.gate_up_bias, self.down_bias = (
            placement.param(**{rows: count, columns: outputs}) if spec.bias else None
            for (rows, columns), outputs in zip(self._bias_axes, (2 * width, hidden), strict=True)
        )
        self.shared = spec.shared.build(context) if spec.shared else None
        is_gated = spec.shared and spec.shared_gate
        self.shared_gate = Linear(placement, experts=1, hidden=hidden) if is_gated else None

    def __call__(
        self,
        x: Input,
        residual: Array | None,
        live: Bool[Array, " tokens"] | None = None,
        choices: ExpertChoices | None = None,
        router_input: Input | None = None,
    ) -> Float[Array, "tokens hidden"]:
        """With a `router_input`, the router reads that in place of `x`."""
        rows = x.value() if isinstance(x, Normed) else x
        logits, scores = self.router(x if router_input is None else router_input, jnp.float32), None
        if self.spec.sigmoid and self.router_bias is not None:
            scores = jax.nn.sigmoid(logits)
            logits = self.spec.sigmoid.priorities(scores, self.router_bias[...])
        if self._suits_matvec(x, choices):
            if self.shared is not None:
                residual = self._run_shared(self.shared, x, rows, residual)
            return self._mix_for_one_token(x, logits, scores, residual, choices)
        projections, partitions = self._projections()
        whole, live = partition(), jnp.ones(len(rows), bool) if live is None else live
        # With no all-reduce to wait for, the kernel that sums the experts can add the residual.
        early, late = (residual, None) if self.placement.tp == 1 else (None, residual)
        by_device, made = self.placement.on_each_device(
            self._mix_locally,
            (whole, whole, whole, whole, whole, whole, *partitions, whole),
            (partition("mlp"), whole),
        )(rows, logits, scores, _value(self.expert_scales), live, early, *projections, choices)
        if choices:
            choices.made = made
        # The all-reduce. XLA makes one of this and the shared expert's if their dtypes agree.
        merges = self.shared is not None and self.placement.tp > 1
        y = by_device.sum(axis=0, dtype=by_device.dtype if merges else None)
        if self.shared is not None:
            y = self._run_shared(self.shared, x, rows, y)
        return y if late is None else late + y

    def shard_layouts(self) -> dict[str, ShardLayout]:
        spec, shared = self.spec, self.shared.shard_layouts() if self.shared else {}
        slices = self.placement.shards(self.down.matrix.axes[1])

        def gate_up_order(experts: int) -> np.ndarray | None:
            order = gate_up_layout(spec.width, self.width, slices, experts).rows
            if order is None or not spec.interleaved:
                return order
            stored = np.arange(experts * 2 * spec.width).reshape(experts, -1, 2).mT.ravel()
            return np.where(order == PADDING, PADDING, stored[order])

        return {
            "gate_up": ShardLayout(rows=gate_up_order(spec.count)),
            "gate_up_bias": ShardLayout(columns=gate_up_order(1)),
            **{f"shared.{path}": layout for path, layout in shared.items()},
        }

    def _projections(self) -> tuple[list[_Projection], list[_Projection]]:
        """The arrays of `gate_up` and of `down`, and then their partitions."""
        arrays, partitions = [], []
        weights, biases = (self.gate_up, self.down), (self.gate_up_bias, self.down_bias)
        for weight, bias, bias_axes in zip(weights, biases, self._bias_axes, strict=True):
            operands, operand_partitions = weight.operands()
            arrays.append(_Projection(operands, _value(bias)))
            partitions.append(_Projection(operand_partitions, partition(*bias_axes)))
        return arrays, partitions

    def _run_shared(self, shared: GatedMLP, x: Input, rows: Array, addend: Array | None) -> Array:
        if self.shared_gate is None:
            return shared(x, addend)
        weight = jax.nn.sigmoid(self.shared_gate(rows))
        if self.placement.tp > 1:
            # With nothing between its all-reduce and the experts', XLA on a GPU merges the two.
            return shared.down(weight * shared.gate_up(x, gate=shared.spec.gate), residual=addend)
        y = weight * shared(x, None)
        return y if addend is None else addend + y

    def _suits_matvec(self, x: Input, choices: ExpertChoices | None) -> bool:
        top_k, is_replayed = self.spec.top_k, choices is not None and choices.replayed is not None
        return (
            not is_replayed
            and routing.kernel_chooses(self.spec.count)
            and suits_matvec(self.gate_up, x, gated=True, top_k=top_k)
            and suits_matvec(self.down, x, gated=False, top_k=top_k)
        )

    def _mix_for_one_token(
        self,
        x: Input,
        logits: Float[Array, "1 experts"],
        scores: Float[Array, "1 experts"] | None,
        residual: Float[Array, "1 hidden"] | None,
        choices: ExpertChoices | None,
    ) -> Float[Array, "1 hidden"]:
        """One token needs no tiles, so the matmuls do all but choose."""
        spec = self.spec
        chosen, weight = routing.choose_for_one(
            logits, top_k=spec.top_k, normalised=spec.normalised, scores=scores
        )
        if choices:
            choices.made = chosen[None]
        mix = Choices(chosen, self._scaled(weight, chosen, _value(self.expert_scales)))
        biases = jax.tree.map(jnp.ravel, (_value(self.gate_up_bias), _value(self.down_bias)))
        y = run_matvec(self.gate_up, x, None, Epilogue(biases[0], spec.gate, None), Choices(chosen))
        return run_matvec(self.down, y, None, Epilogue(biases[1], None, residual), mix)

    def _scaled(self, weight: Array, chosen: Array, scales: Array | None) -> Array:
        """Routing weights, times any factors of the layer and of their experts."""
        if self.spec.sigmoid and self.spec.sigmoid.scale != 1:
            weight *= self.spec.sigmoid.scale
        return weight if scales is None else weight * scales.at[chosen].get(mode="clip")

    def _mix_locally(
        self,
        x: Float[Array, "tokens hidden"],
        logits: Float[Array, "tokens experts"],
        scores: Float[Array, "tokens experts"] | None,
        scales: Float[Array, " experts"] | None,
        live: Bool[Array, " tokens"],
        residual: Float[Array, "tokens hidden"] | None,
        gate_up: _Projection,
        down: _Projection,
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
        routes = routes._replace(weight=self._scaled(routes.weight, routes.chosen, scales))
        first_bias, last_bias = jax.tree.map(jnp.ravel, (gate_up.bias, down.bias))
        if last_bias is not None and held is None and self.placement.tp > 1:
            # The devices' results are summed, and the sum must have the bias only once.
            last_bias = jnp.where(jax.lax.axis_index(TP) == 0, last_bias, 0)
        y = self.gate_up.grouped_matmul(
            y, gate_up.operands, routes.expert, gate=spec.gate, bias=first_bias
        )
        y = self.down.grouped_matmul(y, down.operands, routes.expert, bias=last_bias)
        return routing.combine(y, routes, residual, backend=backend)[None], made


def _value(param: nnx.Param | None) -> Array | None:
    return None if param is None else param[...]


def _merge_first_axes(tensor: Any) -> Any:
    return tensor.reshape(-1, *tensor.shape[2:])
