"""Gated DeltaNet: linear attention, which keeps a state of fixed size in place of keys and values.

Every parameter is ordered by key head, and each device holds whole ones with their value heads.
Heads of zeros fill what does not divide, so no parameter needs a shard layout.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

from jaxmind.layers import kernel_policy
from jaxmind.layers.batch import BatchPlanner, DenseBatch
from jaxmind.layers.cache_spec import RecurrentCacheSpec, StateArray
from jaxmind.layers.linear import Linear
from jaxmind.layers.rules import Rule, Rules, interleave, linear_rules
from jaxmind.layers.shard_layout import ShardLayout
from jaxmind.layers.sharding import Placement, partition, round_up
from jaxmind.layers.sublayer import BuildContext, Input, Mixer, MixerSpec
from pallas_kernels.gated_delta import (
    DeltaPlan,
    DeltaShape,
    DeltaState,
    DeltaWeights,
    Pending,
    Runs,
    VerifyPlan,
    commit_delta,
    gated_delta,
    gated_delta_sequences,
    kernels_take,
    plan_delta,
    plan_verify,
    verify_delta,
)

# The arrays of a `DeltaState`. While drafts are verified, those of a `Pending` follow.
Pools = tuple[Array, ...]

_BY_HEAD, _HEADS, _WHOLE = partition("tokens", "kv_heads"), partition("kv_heads"), partition()
_PARAMS = partition("conv_width", "kv_heads"), _HEADS, _HEADS, _WHOLE
_STATE = partition("entries", "kv_heads"), partition("entries", "history", "kv_heads")
_PENDING_AXES = "rows", "width", "kv_heads"
_STATE_AND_PENDING = *_STATE, partition(*_PENDING_AXES), partition(*_PENDING_AXES)


@dataclass(frozen=True)
class DeltaNetSpec(MixerSpec):
    path = "delta_net"
    source = "linear_attn"

    rope: None = field(default=None, kw_only=True)
    shape: DeltaShape

    @property
    def cache(self) -> RecurrentCacheSpec:
        shape = self.shape
        recurrent = zip(("kv_heads", "value_dim", "key_dim"), shape.recurrent, strict=True)
        history = zip(("history", "kv_heads"), shape.history, strict=True)
        arrays = StateArray(tuple(recurrent), "float32"), StateArray(tuple(history))
        return RecurrentCacheSpec(arrays, heads=shape.key_heads)

    def choose_kernel(self, placement: Placement) -> kernel_policy.KernelChoice:
        _, _, key_dim, value_dim, conv_width = self.shape
        sizes = {"key_dim": key_dim, "value_dim": value_dim, "conv_width": conv_width}
        return kernel_policy.choose_kernel(placement, "DeltaNet", kernels_take, **sizes)

    def build(self, context: BuildContext) -> "DeltaNet":
        return DeltaNet(self, context)

    def rules(self, hidden: int, *, stacked: bool) -> Rules:
        shape = self.shape
        keys, values = shape.key_heads * shape.key_dim, shape.value_heads * shape.value_dim
        by_key_head = partial(interleave, shape.key_heads)

        def split_by_key_head(qkv: Any, *z: Any) -> Any:
            return by_key_head(qkv[:keys], qkv[keys:-values], qkv[-values:], *z)

        qkvz = {"in_proj_qkv": shape.channels, "in_proj_z": values}
        yield from linear_rules("qkvz", qkvz, hidden, combine=split_by_key_head)
        ba = {"in_proj_b": shape.value_heads, "in_proj_a": shape.value_heads}
        yield from linear_rules("ba", ba, hidden, combine=by_key_head)
        yield from linear_rules("out", {"out_proj": hidden}, values)
        filters = shape.channels, 1, shape.conv_width
        yield "conv", Rule({"conv1d.weight": filters}, lambda x: split_by_key_head(x[:, 0]))
        yield "a_log", Rule({"A_log": (shape.value_heads,)})
        yield "dt_bias", Rule({"dt_bias": (shape.value_heads,)})
        yield "scale", Rule({"norm.weight": (shape.value_dim,)})

    def weights_read(self, hidden: int, tokens: int) -> float:
        shape = self.shape
        outputs = shape.channels + 2 * shape.value_heads * (shape.value_dim + 1)
        return float(outputs * hidden + shape.channels * shape.conv_width)


class DeltaNet(Mixer):
    taps: nnx.Param | None = None  # `conv` as the kernels read it.

    def __init__(self, spec: DeltaNetSpec, context: BuildContext) -> None:
        placement, hidden = context.placement, context.hidden
        self.placement, self.eps = placement, context.norm.eps
        self.kernel = spec.choose_kernel(placement)
        self.key_heads = key_heads = round_up(spec.shape.key_heads, placement.tp)
        shape = spec.shape._replace(key_heads=key_heads, value_heads=key_heads * spec.shape.group)
        self.shape, values = shape, shape.value_heads * shape.value_dim
        self.qkvz = Linear(placement, kv_heads=shape.channels + values, hidden=hidden)
        # Apart from `qkvz`, since it stays dense where that is quantized.
        self.ba = Linear(placement, kv_heads=2 * shape.value_heads, hidden=hidden)
        self.out = Linear(placement, hidden=hidden, kv_heads=values)
        self.conv = placement.param(kv_heads=shape.channels, conv_width=shape.conv_width)
        # An error in the decay compounds with every token. Checkpoints have these in float32.
        self.a_log = placement.param(jnp.float32, kv_heads=shape.value_heads)
        self.dt_bias = placement.param(jnp.float32, kv_heads=shape.value_heads)
        # The output's norm, which unlike the model's others adds no offset to its scales.
        self.scale = placement.param(jnp.float32, value_dim=shape.value_dim)

    def precompute(self) -> None:
        self.taps = nnx.data(nnx.Param(self.conv[...].T))

    def plan(self, planner: BatchPlanner, cache_group: int) -> DeltaPlan | VerifyPlan | DenseBatch:
        if isinstance(batch := planner.batch, DenseBatch):
            return batch
        assert batch.state_entries is not None
        is_fresh = batch.kv_lens == (1 if batch.query_lens is None else batch.query_lens)
        tokens = len(batch.position)
        if batch.accepted is None:
            return plan_delta(batch.query_lens, batch.state_entries, is_fresh, tokens=tokens)
        lens = jnp.ones_like(batch.kv_lens) if batch.query_lens is None else batch.query_lens
        start, length = jnp.cumsum(lens) - lens, jnp.where(batch.kv_lens > 0, lens, 0)
        runs = Runs(start, length, batch.state_entries, is_fresh)
        return plan_verify(runs, batch.accepted, tokens=tokens)

    def __call__(
        self,
        x: Input,
        cache: Pools | None,
        metadata: DeltaPlan | VerifyPlan | DenseBatch,
        residual: Array | None,
    ) -> tuple[Float[Array, "tokens hidden"], Pools | None]:
        qkvz, ba = (y.reshape(len(y), self.key_heads, -1) for y in (self.qkvz(x), self.ba(x)))
        params = self._params()
        if isinstance(metadata, DenseBatch):
            qkvz, ba = (y.reshape(-1, metadata.seq_len, *y.shape[1:]) for y in (qkvz, ba))
            mixed = gated_delta_sequences(qkvz, ba, self._weights(params), metadata.segment_ids)
            mixed = mixed.reshape(len(metadata.position), -1)
        else:
            pools = _STATE_AND_PENDING if isinstance(metadata, VerifyPlan) else _STATE
            mixed, cache = self.placement.on_each_device(
                self._mix_locally, (_BY_HEAD, _BY_HEAD, _PARAMS, pools, _WHOLE), (_BY_HEAD, pools)
            )(qkvz, ba, params, cache, metadata)
        return self.out(mixed, residual=residual), cache

    def with_pending(self, cache: Pools, rows: int, width: int) -> Pools:
        """The cache for passes that verify up to `width` tokens of each row."""
        pending = Pending.zeros(rows, width, self.shape, self.placement.dtype)
        if sharding := self.placement.sharding(*_PENDING_AXES):
            pending = jax.lax.with_sharding_constraint(pending, sharding)
        return *cache, *pending

    def commit(
        self, cache: Pools, entries: Int32[Array, " rows"], accepted: Int32[Array, " rows"]
    ) -> Pools:
        """The ordinary cache again, once it has taken in the accepted of its pending tokens."""

        def commit_locally(
            params: tuple[Array, ...], pools: Pools, entries: Array, accepted: Array
        ) -> Pools:
            operands = self._weights(params), DeltaState(*pools[:2]), Pending(*pools[2:])
            return tuple(commit_delta(*operands, entries, accepted, backend=self.kernel.backend))

        inputs = _PARAMS, _STATE_AND_PENDING, _WHOLE, _WHOLE
        commit = self.placement.on_each_device(commit_locally, inputs, _STATE)
        return commit(self._params(), cache, entries, accepted)

    def shard_layouts(self) -> dict[str, ShardLayout]:
        return {}

    def _params(self) -> tuple[Array, ...]:
        taps = self.conv[...].T if self.taps is None else self.taps[...]
        return taps, self.a_log[...], self.dt_bias[...], self.scale[...]

    def _weights(self, params: tuple[Array, ...]) -> DeltaWeights:
        conv, a_log, dt_bias, scale = params
        return DeltaWeights(conv, a_log, dt_bias, scale, self.eps)

    def _mix_locally(
        self,
        qkvz: Array,
        ba: Array,
        params: tuple[Array, ...],
        pools: Pools,
        plan: DeltaPlan | VerifyPlan,
    ) -> tuple[Array, Pools]:
        operands = qkvz, ba, self._weights(params), DeltaState(*pools[:2])
        backend = self.kernel.backend
        if isinstance(plan, DeltaPlan):
            mixed, state = gated_delta(*operands, plan, backend=backend)
            return mixed, tuple(state)
        mixed, state, pending = verify_delta(*operands, Pending(*pools[2:]), plan, backend=backend)
        return mixed, (*state, *pending)
