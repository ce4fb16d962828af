"""Self-attention. Each device attends with its own KV heads alone."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from jaxmind.layers import kernel_policy
from jaxmind.layers.batch import BatchPlanner, DenseBatch
from jaxmind.layers.cache_spec import POOL_AXES, KVShape, PagedCacheSpec
from jaxmind.layers.causal import causal_attention
from jaxmind.layers.head_layout import HeadLayout, rotary_order
from jaxmind.layers.linear import Linear
from jaxmind.layers.norm import RMSNorm
from jaxmind.layers.rope import QueryScaling, Rope
from jaxmind.layers.rules import Rule, Rules, Shape, interleave, linear_rules, stack_rows
from jaxmind.layers.shard_layout import PADDING, ShardLayout, pad_indexes
from jaxmind.layers.sharding import Placement, partition
from jaxmind.layers.sublayer import BuildContext, Input, Mixer, MixerSpec
from pallas_kernels.paged_attention import (
    Cache,
    Tiles,
    paged_attention,
    tile_rows,
    tile_size,
    tokens_per_tile,
)
from pallas_kernels.prepare_qkv import (
    HeadNorm,
    Rotation,
    norm_and_rotate,
    prepare_qkv,
    prepare_queries,
)


@dataclass(frozen=True)
class AttentionSpec(MixerSpec):
    path = "attention"
    source = "self_attn"

    rope: Rope
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None  # None attends to every earlier token.
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False  # Whether each query head and key head is normalised.
    joint_qk_norm: bool = False  # In its place, one norm over all queries, and one over all keys.
    value_norm: bool = False  # Whether `qk_norm` also normalises each value head, without scales.
    k_equals_v: bool = False  # Whether K's projection also gives V, before K's scales and RoPE.
    shares_kv: bool = False  # Whether it has only queries, and attends to an earlier layer's KV.
    query_scaling: QueryScaling | None = None
    # Whether a sigmoid gates each head's output. In a checkpoint, its gate follows each query head.
    output_gate: bool = False
    scale: float | None = None  # Multiplies the scores, in place of head_dim ** -0.5.
    sinks: bool = False  # Whether each head's softmax also has a learned score, with no value.
    # How a checkpoint stores Q, K and V: in three tensors, or in one, which holds either each of
    # them whole or one KV head's share of them after another.
    qkv_storage: Literal["separate", "concatenated", "by_kv_head"] = "separate"

    @property
    def padded_dim(self) -> int:
        return kernel_policy.padded_head_dim(self.head_dim, normalised=self.qk_norm)

    @property
    def q_proj_heads(self) -> int:
        """The query heads and their gates."""
        return self.heads * (2 if self.output_gate else 1)

    @property
    def kv_projections(self) -> int:
        """How many of K and V, in that order, have a projection in this layer."""
        return 0 if self.shares_kv else 1 if self.k_equals_v else 2

    @property
    def cache(self) -> PagedCacheSpec:
        return PagedCacheSpec(KVShape(self.kv_heads, self.padded_dim), self.window, self.shares_kv)

    def choose_kernel(self, placement: Placement) -> kernel_policy.KernelChoice:
        return kernel_policy.attention_kernel(placement, self.padded_dim)

    def build(self, context: BuildContext) -> "Attention":
        return Attention(self, context)

    def rules(self, hidden: int, *, stacked: bool) -> Rules:
        q_width, kv_width = self.q_proj_heads * self.head_dim, self.kv_heads * self.head_dim
        by_kv_head = partial(interleave, self.kv_heads)

        def split_by_kv_head(qkv: Any) -> Any:
            return by_kv_head(qkv[:q_width], qkv[q_width:-kv_width], qkv[-kv_width:])

        if self.qkv_storage == "separate":
            kv_names = ("k_proj", "v_proj")[: self.kv_projections]
            sources = {"q_proj": q_width} | dict.fromkeys(kv_names, kv_width)
        else:
            sources = {"qkv_proj": q_width + 2 * kv_width}
        combine = split_by_kv_head if self.qkv_storage == "concatenated" else by_kv_head
        yield from linear_rules("qkv", sources, hidden, self.qkv_bias, combine)
        yield from linear_rules(
            "out", {"o_proj": hidden}, self.heads * self.head_dim, self.out_bias
        )
        if self.qk_norm:
            normalised = "q" if self.shares_kv else "qk"
            norms: dict[str, Shape] = {f"{x}_norm.weight": (self.head_dim,) for x in normalised}
            yield (
                "qk_norm.scale",
                Rule(norms, partial(_scales_by_head, self.heads // self.kv_heads)),
            )
        if self.joint_qk_norm:
            norms = {"q_norm.weight": (self.heads * self.head_dim,), "k_norm.weight": (kv_width,)}
            yield "joint_qk_norm.scale", Rule(norms, by_kv_head)
        if self.sinks:
            yield "sinks", Rule({"sinks": (self.heads,)})

    def weights_read(self, hidden: int, tokens: int) -> float:
        heads = self.q_proj_heads + self.kv_projections * self.kv_heads + self.heads
        return float(heads * self.head_dim * hidden)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttentionMetadata:
    """What attention needs from a batch: cells and tiles if that is paged, or else `dense`."""

    rotation: Rotation
    query_gain: Float[Array, " tokens"] | None
    cells: Int32[Array, " tokens"] | None = None
    tiles: Tiles | None = None
    dense: DenseBatch | None = None


class Attention(Mixer):
    def __init__(self, spec: AttentionSpec, context: BuildContext) -> None:
        placement, hidden, head_dim = context.placement, context.hidden, spec.padded_dim
        self.spec, self.placement = spec, placement
        self.kernel = spec.choose_kernel(placement)
        self.scale = spec.scale or spec.head_dim**-0.5
        self.heads = heads = HeadLayout.fit(spec.heads, spec.kv_heads, placement.tp)
        # Each KV head's rows are its query heads, then any of K, V and the gates.
        kv_width, qkv_heads = heads.kv_heads * head_dim, heads.group + spec.kv_projections
        gates = heads.group if spec.output_gate else 0
        self.qkv = Linear(
            placement, kv_heads=kv_width * (qkv_heads + gates), hidden=hidden, bias=spec.qkv_bias
        )
        self.out = Linear(
            placement, hidden=hidden, kv_heads=kv_width * heads.group, bias=spec.out_bias
        )
        # A row of scales for each query head and for K. The row for V is padding.
        self.qk_norm = (
            RMSNorm(context.norm, placement, qkv_heads=qkv_heads, dim=head_dim)
            if spec.qk_norm
            else None
        )
        self.joint_qk_norm = (
            RMSNorm(context.norm, placement, kv_heads=kv_width * qkv_heads)
            if spec.joint_qk_norm
            else None
        )
        query_heads = heads.kv_heads * heads.group
        self.sinks = placement.param(jnp.float32, kv_heads=query_heads) if spec.sinks else None

    @property
    def tile_tokens(self) -> int:
        return tokens_per_tile(self.heads.group, tile_rows(self.spec.padded_dim))

    def plan(self, planner: BatchPlanner, cache_group: int) -> AttentionMetadata:
        rotation, gain = planner.rotation(self.spec.rope, self.spec.padded_dim), planner.query_gain
        if scaling := self.spec.query_scaling:
            gain = scaling.gain(planner.batch.position) * (1 if gain is None else gain)
        if isinstance(batch := planner.batch, DenseBatch):
            return AttentionMetadata(rotation, gain, dense=batch)
        shape = len(batch.position), self.heads.group, self.spec.padded_dim
        is_plain = not (self.spec.window or self.placement.kv_bits)
        size = tile_size(self.kernel.backend, *shape, is_plain=is_plain)
        tiles = planner.tiles(cache_group, size)
        return AttentionMetadata(rotation, gain, planner.cells(cache_group), tiles)

    def __call__(
        self, x: Input, cache: Any, metadata: AttentionMetadata, residual: Array | None
    ) -> tuple[Float[Array, "tokens hidden"], Any]:
        """A dense batch has no cache. There, a layer that gets `RETURN_KV` returns the batch's keys
        and values as one, for the layers that share them."""
        qkv = self.qkv(x)
        qkv = qkv.reshape(len(qkv), self.heads.kv_heads, -1, self.spec.padded_dim)
        if self.spec.output_gate:
            qkv, gates = jnp.split(qkv, [self.heads.group + self.spec.kv_projections], axis=2)
        if self.joint_qk_norm is not None:
            qkv = self._normalise_jointly(qkv, self.joint_qk_norm)
        norm = None
        if self.qk_norm is not None:
            norm = HeadNorm(self.qk_norm.factors, self.qk_norm.eps, self.spec.value_norm)
        sinks = None if self.sinks is None else self.sinks[...]
        if metadata.dense is not None:
            qkv = self._prepare_densely(qkv, norm, metadata.rotation, cache)
            if cache is not None and not self.spec.shares_kv:
                cache = qkv[:, :, -2:]
            if metadata.query_gain is not None:
                qkv = qkv.at[:, :, :-2].set(_scale_queries(qkv[:, :, :-2], metadata.query_gain))
            attended = causal_attention(qkv, metadata.dense, self.spec.window, self.scale, sinks)
        else:
            heads, pool = partition("tokens", "kv_heads"), partition(*POOL_AXES)
            inputs = heads, partition(), partition("kv_heads"), pool, partition()
            attended, cache = self.placement.on_each_device(
                self._attend_locally, inputs, (heads, pool)
            )(qkv, norm, sinks, cache, metadata)
        if self.spec.output_gate:
            shares = jax.nn.sigmoid(gates.astype(jnp.float32)).reshape(attended.shape)
            attended = (attended * shares).astype(attended.dtype)
        return self.out(attended, residual=residual), cache

    def shard_layouts(self) -> dict[str, ShardLayout]:
        spec, heads = self.spec, self.heads
        dim, padded_dim, group = spec.head_dim, spec.padded_dim, spec.heads // spec.kv_heads
        rotary = partial(rotary_order, rotary_dim=spec.rope.dim, padded_dim=padded_dim)

        # Indexes are [kv_heads, heads of each, head_dim].
        rows = np.arange((spec.q_proj_heads + spec.kv_projections * spec.kv_heads) * dim)
        first_k = spec.q_proj_heads // spec.kv_heads
        q, k, v = np.split(rows.reshape(spec.kv_heads, -1, dim), [first_k, first_k + 1], axis=1)
        gates = []
        if spec.output_gate:
            q, gates = q[:, ::2], [heads.deal_queries(pad_indexes(q[:, 1::2], padded_dim))]
        kv = heads.repeat_kv(np.hstack([rotary(k), pad_indexes(v, padded_dim)]))
        qkv = ShardLayout(rows=np.hstack([heads.deal_queries(rotary(q)), kv, *gates]).ravel())

        scales = np.arange(spec.kv_heads * (group + 1) * dim).reshape(spec.kv_heads, -1, dim)
        q, k = np.split(rotary(scales), [group], axis=1)
        kv = heads.repeat_kv(np.hstack([k, np.full_like(k, PADDING)]))
        joint_scales = ShardLayout(rows=np.hstack([heads.deal_queries(q), kv]).ravel())

        norm_rows = [0] * heads.group + ([] if spec.shares_kv else [group])
        columns = np.arange(spec.heads * dim).reshape(spec.kv_heads, group, dim)
        attended = heads.deal_queries(pad_indexes(columns, padded_dim))
        sinks = heads.deal_queries(np.arange(spec.heads).reshape(spec.kv_heads, group, 1))
        return {
            "sinks": ShardLayout(rows=sinks.ravel()),
            "qkv.weight": qkv,
            "qkv.bias": qkv,
            # The scales must follow the elements of Q and K to their new places.
            "qk_norm.scale": ShardLayout(rows=np.array(norm_rows), columns=rotary(np.arange(dim))),
            "joint_qk_norm.scale": joint_scales,
            "out.weight": ShardLayout(
                columns=attended.ravel(), column_run=math.gcd(dim, padded_dim)
            ),
        }

    def _normalise_jointly(
        self, qkv: Float[Array, "tokens kv_heads qkv_heads head_dim"], norm: RMSNorm
    ) -> Float[Array, "tokens kv_heads qkv_heads head_dim"]:
        """The sums span the devices. Padding adds nothing to them, but K's repeats all count."""
        spec, wide = self.spec, qkv.astype(jnp.float32)
        member = np.arange(qkv.shape[2])
        is_query, is_value = member < self.heads.group, member == member[-1]
        squares = (wide * wide).sum(axis=(1, 3))
        q_mean = squares[:, :-2].sum(axis=1, keepdims=True) / (spec.heads * spec.head_dim)
        k_mean = squares[:, -2:-1] / (spec.kv_heads * self.heads.repeats * spec.head_dim)
        wide *= jax.lax.rsqrt(jnp.where(is_query, q_mean, k_mean) + norm.eps)[:, None, :, None]
        wide *= norm.factors.reshape(qkv.shape[1:])
        return jnp.where(is_value[:, None], qkv, wide.astype(qkv.dtype))

    def _prepare_densely(
        self, qkv: Array, norm: HeadNorm | None, rotation: Rotation, shared_kv: Any
    ) -> Float[Array, "tokens kv_heads qkv_heads head_dim"]:
        if not self.spec.shares_kv:
            return norm_and_rotate(qkv, norm, rotation, k_equals_v=self.spec.k_equals_v)
        q = prepare_queries(qkv, norm, rotation).reshape(qkv.shape)
        return jnp.concatenate([q, shared_kv], axis=2)

    def _attend_locally(
        self,
        qkv: Array,
        norm: HeadNorm | None,
        sinks: Array | None,
        cache: Cache,
        metadata: AttentionMetadata,
    ) -> tuple[Array, Cache]:
        backend, cells, tiles = self.kernel.backend, metadata.cells, metadata.tiles
        assert cells is not None and tiles is not None
        if self.spec.shares_kv:
            q = prepare_queries(qkv, norm, metadata.rotation, backend=backend)
        else:
            prepare = partial(prepare_qkv, k_equals_v=self.spec.k_equals_v, backend=backend)
            q, cache = prepare(qkv, norm, metadata.rotation, cache, cells)
        if metadata.query_gain is not None:
            q = _scale_queries(q, metadata.query_gain)
        out = paged_attention(
            q, cache, tiles, window=self.spec.window, scale=self.scale, sinks=sinks, backend=backend
        )
        return out.reshape(len(q), -1), cache


def _scales_by_head(group: int, q: Any, *k: Any) -> Any:
    """A row for each of a KV head's query heads, and one for any K."""
    return stack_rows(*[q[None]] * group, *(scales[None] for scales in k))


def _scale_queries(
    q: Float[Array, "tokens ... head_dim"], gain: Float[Array, " tokens"]
) -> Float[Array, "tokens ... head_dim"]:
    return (q * jnp.expand_dims(gain, range(1, q.ndim))).astype(q.dtype)
