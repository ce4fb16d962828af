"""A mixture of experts. Every device holds its share of each expert's width."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

from jaxmind.layers.linear import Linear
from jaxmind.layers.mlp import GatedMLP
from jaxmind.layers.norm import Normed
from jaxmind.layers.sharding import Placement, partition, round_up
from pallas_kernels.grouped_matmul import PANEL, grouped_matmul, kernels_take, plan_groups


@dataclass(frozen=True)
class ExpertSpec:
    count: int
    chosen: int  # By each token.
    width: int
    normalised: bool  # Whether the chosen experts' shares add up to one.
    shared_width: int = 0  # Of an expert that every token uses, behind a gate of its own.

    def padded_width(self, placement: Placement) -> int:
        return round_up(self.width, placement.tp * (1 if placement.backend == "xla" else PANEL))


class Experts(nnx.Module):
    """The experts lie one below another in plain matrices, which load as any other layer's do."""

    def __init__(self, spec: ExpertSpec, hidden: int, placement: Placement) -> None:
        self.spec, self.placement, width = spec, placement, spec.padded_width(placement)
        self.router = Linear(placement, experts=spec.count, hidden=hidden)
        self.gate_up = placement.param(mlp=spec.count * 2 * width, hidden=hidden)
        self.down = placement.param(hidden=spec.count * hidden, mlp=width)
        self.has_kernel = kernels_take(hidden, width // placement.tp)
        shared = round_up(spec.shared_width, placement.tp)
        self.shared = GatedMLP(hidden, shared, placement) if shared else None
        self.shared_gate = Linear(placement, experts=1, hidden=hidden) if shared else None

    def __call__(self, x: Normed, residual: Array | None) -> Float[Array, "tokens hidden"]:
        rows, logits = x.value(), self.router(x, jnp.float32)
        best, chosen = jax.lax.top_k(logits, self.spec.chosen)
        total = jax.nn.logsumexp(best if self.spec.normalised else logits, axis=1, keepdims=True)
        whole = partition()
        by_device = self.placement.on_each_device(
            self._mix_locally,
            (whole, whole, whole, partition("mlp", "hidden"), partition("hidden", "mlp")),
            partition("mlp"),
        )(rows, chosen, jnp.exp(best - total), self.gate_up[...], self.down[...])
        y = by_device.sum(axis=0)  # The all-reduce.
        if self.shared is not None and self.shared_gate is not None:
            y += jax.nn.sigmoid(self.shared_gate(rows)) * self.shared(x, None)
        return y if residual is None else residual + y

    def _mix_locally(
        self,
        x: Float[Array, "tokens hidden"],
        chosen: Int32[Array, "tokens chosen"],
        shares: Float[Array, "tokens chosen"],
        gate_up: Array,
        down: Array,
    ) -> Float[Array, "1 tokens hidden"]:
        count, hidden, backend = self.spec.count, x.shape[1], self.placement.backend
        groups = plan_groups(chosen, count, backend)
        y = x.at[groups.token].get(mode="promise_in_bounds")
        for weights in (gate_up.reshape(count, 2, -1, hidden), down.reshape(count, 1, hidden, -1)):
            y = grouped_matmul(y, weights, groups.expert, backend=backend)
        y = y.reshape(-1, hidden).at[groups.row].get(mode="promise_in_bounds")
        return (y * shares[..., None]).sum(axis=1).astype(x.dtype)[None]
