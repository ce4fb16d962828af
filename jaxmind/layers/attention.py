"""Self-attention. Each device attends with its own KV heads alone."""

from dataclasses import dataclass, field

import jax
from flax import nnx
from jaxtyping import Array, Float, Int32

from jaxmind.layers.batch import BatchPlanner, DenseBatch
from jaxmind.layers.causal import causal_attention
from jaxmind.layers.linear import Linear
from jaxmind.layers.norm import Normed, NormSpec, RMSNorm
from jaxmind.layers.rope import Rope
from jaxmind.layers.sharding import HeadLayout, Placement, partition
from pallas_kernels.paged_attention import Cache, Tiles, cache_shapes, paged_attention
from pallas_kernels.prepare_qkv import HeadNorm, Rotation, norm_and_rotate, prepare_qkv

_CACHE_AXES = ("cells", "kv_heads", "head_dim")


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    scale: float | None = None  # Of the scores, in place of head_dim ** -0.5.

    def layout(self, tp: int) -> HeadLayout:
        return HeadLayout.fit(self.heads, self.kv_heads, tp)

    @property
    def padded_dim(self) -> int:
        """Zeros bring a head such as Phi-3's, of 96, to a size that the kernels take. They would
        change a norm."""
        return 128 if 64 < self.head_dim < 128 and not self.qk_norm else self.head_dim


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttentionMetadata:
    """What attention needs from a batch: cells and tiles if that is paged, or else `seq_len`."""

    rotation: Rotation
    query_gain: Float[Array, " tokens"] | None
    cells: Int32[Array, " tokens"] | None = None
    tiles: Tiles | None = None
    seq_len: int | None = field(default=None, metadata={"static": True})


class Attention(nnx.Module):
    def __init__(
        self,
        spec: AttentionSpec,
        hidden: int,
        window: int | None,
        norm: NormSpec,
        placement: Placement,
    ) -> None:
        self.placement, self.window, self.scale = (
            placement,
            window,
            spec.scale or spec.head_dim**-0.5,
        )
        layout = spec.layout(placement.tp)
        self.kv_heads, self.head_dim = layout.kv_heads, spec.padded_dim
        self.group = layout.group
        width = layout.kv_heads * self.head_dim
        # Each KV head's rows are its query heads, then K, then V.
        self.qkv = Linear(
            placement, kv_heads=width * (layout.group + 2), hidden=hidden, bias=spec.qkv_bias
        )
        self.out = Linear(
            placement, hidden=hidden, kv_heads=width * layout.group, bias=spec.out_bias
        )
        # A row of scales for each member; that of V is padding.
        self.qk_norm = (
            RMSNorm(norm, placement, qkv_heads=layout.group + 2, dim=self.head_dim)
            if spec.qk_norm
            else None
        )

    def __call__(
        self, x: Normed, cache: Cache | None, metadata: AttentionMetadata, residual: Array | None
    ) -> tuple[Float[Array, "tokens hidden"], Cache | None]:
        qkv = self.qkv(x).reshape(len(x.x), self.kv_heads, -1, self.head_dim)
        norm = None if self.qk_norm is None else HeadNorm(self.qk_norm.factors, self.qk_norm.eps)
        if metadata.seq_len is not None:
            qkv = norm_and_rotate(qkv, norm, metadata.rotation)
            seqs = qkv.reshape(-1, metadata.seq_len, *qkv.shape[1:])
            attended = causal_attention(seqs, self.window, self.scale).reshape(len(qkv), -1)
        else:
            heads, pool = partition("tokens", "kv_heads"), partition(*_CACHE_AXES)
            attended, cache = self.placement.on_each_device(
                self._attend_locally, (heads, partition(), pool, partition()), (heads, pool)
            )(qkv, norm, cache, metadata)
        return self.out(attended, residual=residual), cache

    def plan(self, planner: BatchPlanner, rope: Rope, cache_group: int) -> AttentionMetadata:
        rotation, gain = planner.rotation(rope, self.head_dim), planner.query_gain
        if isinstance(planner.batch, DenseBatch):
            return AttentionMetadata(rotation, gain, seq_len=planner.batch.seq_len)
        tiles = planner.tiles(cache_group, self.group)
        return AttentionMetadata(rotation, gain, planner.cells(cache_group), tiles)

    def abstract_cache(self, cells: int) -> Cache:
        placement = self.placement
        shapes = cache_shapes(
            cells,
            self.kv_heads,
            self.head_dim,
            placement.dtype,
            placement.platform,
            placement.kv_bits,
        )
        return jax.tree.map(lambda x: x.update(sharding=placement.sharding(*_CACHE_AXES)), shapes)

    def _attend_locally(
        self, qkv: Array, norm: HeadNorm | None, cache: Cache, metadata: AttentionMetadata
    ) -> tuple[Array, Cache]:
        assert metadata.cells is not None and metadata.tiles is not None
        backend, cells, tiles = self.placement.backend, metadata.cells, metadata.tiles
        q, cache = prepare_qkv(qkv, norm, metadata.rotation, cache, cells, backend=backend)
        if metadata.query_gain is not None:
            q = (q * metadata.query_gain[:, None, None]).astype(q.dtype)
        out = paged_attention(
            q, cache, tiles, window=self.window, scale=self.scale, backend=backend
        )
        return out.reshape(len(q), -1), cache
