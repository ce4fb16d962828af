"""Self-attention over the paged cache. Each device attends with its own KV heads alone."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
from flax import nnx
from jaxtyping import Array, Float, Int32

from jaxmind.layers.linear import Linear
from jaxmind.layers.norm import Normed, RMSNorm
from jaxmind.layers.sharding import HeadLayout, Placement, partition
from pallas_kernels.paged_attention import Cache, Tiles, cache_shapes, paged_attention
from pallas_kernels.prepare_qkv import HeadNorm, Rotation, prepare_qkv

_CACHE_AXES = ("cells", "kv_heads", "head_dim")


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False

    def layout(self, tp: int) -> HeadLayout:
        return HeadLayout.fit(self.heads, self.kv_heads, tp)


class Context(NamedTuple):
    """What all layers of one forward pass know about its tokens."""

    rotation: Rotation
    cells: Int32[Array, " tokens"]  # Where each token's KV goes.
    tiles: Tiles
    query_gain: Float[Array, " tokens"] | None


class Attention(nnx.Module):
    def __init__(
        self, spec: AttentionSpec, hidden: int, window: int | None, eps: float, on: Placement
    ) -> None:
        self.on, self.window = on, window
        layout = spec.layout(on.tp)
        self.kv_heads, self.head_dim = layout.kv_heads, spec.head_dim
        width = layout.kv_heads * spec.head_dim
        # Each KV head's rows are its query heads, then K, then V.
        self.qkv = Linear(
            on, kv_heads=width * (layout.group + 2), hidden=hidden, bias=spec.qkv_bias
        )
        self.out = Linear(on, hidden=hidden, kv_heads=width * layout.group, bias=spec.out_bias)
        # A row of scales for each member; that of V is padding.
        self.qk_norm = (
            RMSNorm(eps, on, members=layout.group + 2, dim=spec.head_dim) if spec.qk_norm else None
        )

    def __call__(
        self, x: Normed, cache: Cache, context: Context
    ) -> tuple[Float[Array, "tokens hidden"], Cache]:
        """Adds its result to what was normalised."""
        qkv = self.qkv(x).reshape(len(context.cells), self.kv_heads, -1, self.head_dim)
        norm = None if self.qk_norm is None else HeadNorm(self.qk_norm.scale[...], self.qk_norm.eps)
        heads, pool = partition("tokens", "kv_heads"), partition(*_CACHE_AXES)
        attended, cache = jax.shard_map(
            self._attend_locally,
            mesh=self.on.mesh,
            in_specs=(heads, partition(), pool, partition()),
            out_specs=(heads, pool),
            check_vma=False,
        )(qkv, norm, cache, context)
        return self.out(attended, residual=x.x), cache

    def abstract_cache(self, cells: int) -> Cache:
        on = self.on
        shapes = cache_shapes(
            cells, self.kv_heads, self.head_dim, on.dtype, on.platform, on.kv_bits
        )
        return jax.tree.map(lambda x: x.update(sharding=on.sharding(*_CACHE_AXES)), shapes)

    def _attend_locally(
        self, qkv: Array, norm: HeadNorm | None, cache: Cache, context: Context
    ) -> tuple[Array, Cache]:
        backend = self.on.backend
        q, cache = prepare_qkv(qkv, norm, context.rotation, cache, context.cells, backend=backend)
        if context.query_gain is not None:
            q = (q * context.query_gain[:, None, None]).astype(q.dtype)
        out = paged_attention(q, cache, context.tiles, window=self.window, backend=backend)
        return out.reshape(len(q), -1), cache
