"""Multi-head latent attention (MLA). One short vector for each token, its *latent*, stands for the
keys and values of all heads. Beside it, all heads share one small key that carries RoPE.

The cache holds only those two. Each device has all of it, and attends with its own heads.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmind.layers import kernel_policy
from jaxmind.layers.attention import AttentionMetadata
from jaxmind.layers.batch import BatchPlanner, DenseBatch
from jaxmind.layers.cache_spec import LatentShape, PagedCacheSpec
from jaxmind.layers.causal import causal_attention
from jaxmind.layers.latent_expansion import LatentExpansion
from jaxmind.layers.linear import Linear
from jaxmind.layers.norm import NormSpec, RMSNorm
from jaxmind.layers.rope import Rope
from jaxmind.layers.rules import Rule, Rules, linear_rules
from jaxmind.layers.shard_layout import ShardLayout
from jaxmind.layers.sharding import Placement, partition, round_up
from jaxmind.layers.sublayer import BuildContext, Input, Mixer, MixerSpec
from pallas_kernels.latent_attention import PANEL, kernels_take, latent_attention, tile_size
from pallas_kernels.paged_attention import write_cache
from pallas_kernels.prepare_qkv import Rotation

_LATENT_NORM = NormSpec(eps=1e-6)  # As in transformers, whatever the model's other norms use.


@dataclass(frozen=True)
class LatentAttentionSpec(MixerSpec):
    path = "latent_attention"
    source = "self_attn"

    rope: Rope
    heads: int
    rank: int  # The size of the latent.
    query_rank: int | None  # Of a latent for the queries. None makes them from the input directly.
    nope_dim: int  # The part of a query or key head that does not rotate.
    value_dim: int
    scale: float  # Multiplies the scores.
    interleaved: bool = False  # Whether RoPE pairs neighbours, in place of the two halves.
    bias: bool = False  # On the projections to the latents, and on the output's.

    @property
    def query_dim(self) -> int:
        return self.nope_dim + self.rope.dim

    @property
    def cache(self) -> PagedCacheSpec:
        return PagedCacheSpec(LatentShape(1, self.rank + self.rope.dim), window=None)

    def choose_kernel(self, placement: Placement) -> kernel_policy.KernelChoice:
        sizes = {"rank": self.rank, "rope_dim": self.rope.dim}
        return kernel_policy.choose_kernel(placement, "latent attention", kernels_take, **sizes)

    def build(self, context: BuildContext) -> "LatentAttention":
        return LatentAttention(self, context)

    def rules(self, hidden: int, *, stacked: bool) -> Rules:
        latents = {"kv_a_proj_with_mqa": self.rank + self.rope.dim}
        queries = self.heads * self.query_dim
        if self.query_rank:
            latents = {"q_a_proj": self.query_rank} | latents
            yield "q_norm.scale", Rule({"q_a_layernorm.weight": (self.query_rank,)})
            yield from linear_rules("q", {"q_b_proj": queries}, self.query_rank)
        else:
            yield from linear_rules("q", {"q_proj": queries}, hidden)
        yield from linear_rules("latents", latents, hidden, self.bias)
        yield "kv_norm.scale", Rule({"kv_a_layernorm.weight": (self.rank,)})
        expansion = self.heads * (self.nope_dim + self.value_dim), self.rank
        yield "kv.weight", Rule({"kv_b_proj.weight": expansion}, quantizable=True, dequantized=True)
        yield from linear_rules("out", {"o_proj": hidden}, self.heads * self.value_dim, self.bias)

    def weights_read(self, hidden: int, tokens: int) -> float:
        latents = hidden * ((self.query_rank or 0) + self.rank + self.rope.dim)
        queries = (self.query_rank or hidden) * self.query_dim
        expansion = self.rank * (self.nope_dim + self.value_dim)
        return float(latents + self.heads * (queries + expansion + self.value_dim * hidden))


class LatentAttention(Mixer):
    """Heads of zeros fill what the devices cannot share evenly."""

    def __init__(self, spec: LatentAttentionSpec, context: BuildContext) -> None:
        placement, hidden, query_rank = context.placement, context.hidden, spec.query_rank
        if placement.kv_bits:
            raise ValueError(
                f"quant_policy={placement.kv_bits} is not supported with latent attention, whose "
                "cache is compressed already: leave it out"
            )
        self.spec, self.placement = spec, placement
        self.kernel = spec.choose_kernel(placement)
        self.heads = heads = round_up(spec.heads, placement.tp)
        # Its outputs are any latent of the queries, that of keys and values, and the shared key.
        width = (query_rank or 0) + spec.rank + spec.rope.dim
        self.latents = Linear(placement, latent=width, hidden=hidden, bias=spec.bias)
        self.q_norm = RMSNorm(_LATENT_NORM, placement, latent=query_rank) if query_rank else None
        self.q = Linear(placement, kv_heads=heads * spec.query_dim, latent=query_rank or hidden)
        self.kv_norm = RMSNorm(_LATENT_NORM, placement, latent=spec.rank)
        self.kv = LatentExpansion(placement, heads, spec.rank, spec.nope_dim, spec.value_dim)
        self.out = Linear(placement, hidden=hidden, kv_heads=heads * spec.value_dim, bias=spec.bias)

    def plan(self, planner: BatchPlanner, cache_group: int) -> AttentionMetadata:
        rotation, gain = planner.rotation(self.spec.rope, self.spec.rope.dim), planner.query_gain
        if isinstance(batch := planner.batch, DenseBatch):
            return AttentionMetadata(rotation, gain, dense=batch)
        tiles = planner.tiles(cache_group, tile_size(self.heads // self.placement.tp))
        return AttentionMetadata(rotation, gain, planner.cells(cache_group), tiles)

    def __call__(
        self, x: Input, cache: Array | None, metadata: AttentionMetadata, residual: Array | None
    ) -> tuple[Float[Array, "tokens hidden"], Array | None]:
        latents = self.latents(x)
        q = self._queries(x, latents, metadata.query_gain)
        if metadata.dense is not None:
            parts = self._parts(q, latents, metadata.rotation)
            attended = self._attend_expanded(*parts, metadata.dense)
        else:
            assert cache is not None
            prepare = self._prepare_row if self._fuses_row(len(q)) else self._prepare
            q_latent, q_rope, cache = prepare(q, latents, cache, metadata)
            attend = partial(latent_attention, scale=self.spec.scale, backend=self.kernel.backend)
            heads, whole = partition("tokens", "kv_heads"), partition()
            averages = self.placement.on_each_device(attend, (heads, heads, whole, whole), heads)(
                q_latent, q_rope, cache, metadata.tiles
            )
            attended = self.kv.values(averages[:, : self.heads])
        return self.out(attended.reshape(len(q), -1), residual=residual), cache

    def shard_layouts(self) -> dict[str, ShardLayout]:
        spec = self.spec
        queries = np.arange(spec.heads * spec.query_dim).reshape(spec.heads, -1)
        latents = ShardLayout(rows=self._in_halves(np.arange(self.latents.weight.matrix.shape[0])))
        return {
            "latents.weight": latents,
            "latents.bias": latents,
            "q.weight": ShardLayout(rows=self._in_halves(queries).ravel()),
            "kv.weight": self.kv.layout(spec.heads),
        }

    def _in_halves(self, rows: np.ndarray) -> np.ndarray:
        """The last rows rotate. Each of their first half must pair with its twin in the second."""
        if not self.spec.interleaved:
            return rows
        still, rotating = np.split(rows, [-self.spec.rope.dim], axis=-1)
        return np.concatenate([still, rotating[..., 0::2], rotating[..., 1::2]], axis=-1)

    def _queries(
        self, x: Input, latents: Array, gain: Array | None
    ) -> Float[Array, "tokens heads query_dim"]:
        if self.q_norm is not None:
            own = latents[:, : self.spec.query_rank]
            if len(own) == 1:  # A copy, or XLA would wrap the matmul's kernel to give it a view.
                own = jax.lax.optimization_barrier(own)
            x = self.q_norm(own)
        q = self.q(x)
        if gain is not None:
            q = (q * gain[:, None]).astype(q.dtype)
        return q.reshape(len(q), self.heads, -1)

    def _parts(
        self, q: Array, latents: Array, rotation: Rotation
    ) -> tuple[Array, Array, Array, Array]:
        """The queries' still and rotated parts, the normalised latent, and the rotated key."""
        spec = self.spec
        q_nope, q_rope = jnp.split(q, [spec.nope_dim], axis=2)
        latent, k_rope = jnp.split(latents[:, spec.query_rank :], [spec.rank], axis=1)
        q_rope, k_rope = (_rotate(y, rotation) for y in (q_rope, k_rope[:, None]))
        return q_nope, q_rope, self.kv_norm(latent).value(), k_rope

    def _prepare(
        self, q: Array, latents: Array, cache: Array, metadata: AttentionMetadata
    ) -> tuple[Array, Array, Array]:
        """The two parts of the absorbed queries, and the cache with the batch's cells."""
        q_nope, q_rope, latent, k_rope = self._parts(q, latents, metadata.rotation)
        new = jnp.concatenate([latent[:, None], k_rope], axis=2)
        write = self.placement.on_each_device(write_cache, partition(), partition())
        return self.kv.absorb(q_nope), q_rope, write(cache, new, metadata.cells)

    def _fuses_row(self, tokens: int) -> bool:
        """Whether one kernel can do all of `_prepare`."""
        is_one_row = tokens == 1 and self.placement.tp == 1 and self.kv.lora is None
        # It reads the queries in panels, and the latent from an aligned address.
        sizes = self.spec.nope_dim, self.spec.query_rank or 0
        return is_one_row and self.kernel.backend == "hopper" and not any(n % PANEL for n in sizes)

    def _prepare_row(
        self, q: Array, latents: Array, cache: Array, metadata: AttentionMetadata
    ) -> tuple[Array, Array, Array]:
        # Mosaic GPU is slow to import.
        from pallas_kernels.latent_attention.single_row import prepare_row

        assert metadata.cells is not None
        operands = q[0], latents[0], self.kv.weight.array[...], self.kv_norm.factors
        q_latent, q_rope, cache = prepare_row(
            *operands, metadata.rotation, cache, metadata.cells, norm_eps=self.kv_norm.eps
        )
        return q_latent[None], q_rope[None], cache

    def _attend_expanded(
        self, q_nope: Array, q_rope: Array, latent: Array, k_rope: Array, batch: DenseBatch
    ) -> Float[Array, "tokens heads value_dim"]:
        """Without a cache, it takes fewer FLOPs to give each head its own keys and values."""
        spec, (k_nope, v) = self.spec, self.kv.expand(latent)
        q = jnp.concatenate([q_nope, q_rope], axis=2)
        k = jnp.concatenate([k_nope, jnp.broadcast_to(k_rope, q_rope.shape)], axis=2)
        width = max(spec.query_dim, spec.value_dim)
        padded = [jnp.pad(y, ((0, 0), (0, 0), (0, width - y.shape[2]))) for y in (q, k, v)]
        attended = causal_attention(jnp.stack(padded, axis=2), batch, None, spec.scale)
        return attended.reshape(len(q), self.heads, width)[..., : spec.value_dim]


def _rotate(
    x: Float[Array, "tokens heads rope_dim"], rotation: Rotation
) -> Float[Array, "tokens heads rope_dim"]:
    for_each_head = jax.tree.map(lambda table: table[:, None], rotation)
    halves = jnp.split(x.astype(jnp.float32), 2, axis=2)
    return jnp.concatenate(for_each_head.turn(*halves), axis=2).astype(x.dtype)
