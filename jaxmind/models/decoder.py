"""The decoder-only transformer that every family shares."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

from jaxmind.layers.attention import Attention, AttentionMetadata
from jaxmind.layers.batch import Batch, BatchPlanner, PagedBatch
from jaxmind.layers.experts import Experts
from jaxmind.layers.int4_linear import Int4Linear
from jaxmind.layers.linear import Linear
from jaxmind.layers.mlp import GatedMLP
from jaxmind.layers.norm import RMSNorm
from jaxmind.layers.sharding import Placement
from jaxmind.models.spec import ModelSpec
from pallas_kernels.paged_attention import Cache

EMBEDDED = -2  # In place of a token whose embedding the request supplies.


class Decoder(nnx.Module):
    def __init__(self, spec: ModelSpec, placement: Placement) -> None:
        self.spec, self.placement = spec, placement
        self.embedding = Linear(placement, vocab=spec.vocab, hidden=spec.hidden)
        self.blocks = nnx.List(
            [DecoderLayer(spec, layer, placement) for layer in range(spec.layers)]
        )
        self.norm = RMSNorm(spec.norm, placement, hidden=spec.hidden)
        self.head = (
            None if spec.tied_head else Linear(placement, vocab=spec.vocab, hidden=spec.hidden)
        )

    def __call__(
        self,
        tokens: Int32[Array, " tokens"],
        caches: list[Any],
        batch: Batch,
        input_embeds: Float[Array, "tokens hidden"] | None = None,
    ) -> tuple[list[Float[Array, "tokens hidden"]], list[Cache]]:
        """The hidden states are transformers': each block's input, then the normalised output."""
        plans = self._plan(batch)
        x = self.embedding.weight[...].at[tokens].get(mode="clip").astype(self.placement.dtype)
        if self.spec.embedding_gain != 1:
            x *= jnp.asarray(self.spec.embedding_gain, x.dtype)
        if input_embeds is not None:
            x = jnp.where(tokens[:, None] == EMBEDDED, input_embeds, x)
        hidden, caches = [], list(caches)
        # Unrolled, because scanning over the caches would copy them.
        for block, (group, array) in zip(self.blocks, self.spec.cache_groups.indexes, strict=True):
            hidden.append(x)
            x, caches[array] = _run_layer(block, x, caches[array], plans[group])
        return [*hidden, self.norm(x).value()], caches

    def _plan(self, batch: Batch) -> list[AttentionMetadata]:
        """One for each cache group."""
        spec, attention = self.spec, self.blocks[0].attention
        planner = BatchPlanner(batch, spec.trained_len if spec.logn else None)
        plans = [
            attention.plan(planner, (spec.sliding_rope if window else None) or spec.rope, group)
            for group, window in enumerate(spec.cache_groups.windows)
        ]
        # Left free, XLA would recompute the sines and cosines inside every layer.
        return jax.lax.optimization_barrier(plans) if isinstance(batch, PagedBatch) else plans

    def logits(self, hidden: Float[Array, "rows hidden"]) -> Float[Array, "rows vocab"]:
        """In float32, and whole on every device."""
        logits = (self.head or self.embedding)(hidden, jnp.float32)
        if whole := self.placement.sharding():
            logits = jax.lax.with_sharding_constraint(logits, whole)
        logits, cap = logits[:, : self.spec.vocab], self.spec.logit_cap
        return jnp.tanh(logits / cap) * cap if cap else logits

    def module(self, path: str) -> Any:
        node: Any = self
        for name in filter(None, path.split(".")):
            node = node[int(name)] if name.isdecimal() else getattr(node, name)
        return node

    def pack(self, path: str, block: int, *, reordered: bool) -> Int4Linear:
        """Put an abstract int4 layer in the place of a dense one."""
        parent, _, name = path.rpartition(".")
        layer = Int4Linear(self.module(path), self.placement, block, reordered=reordered)
        setattr(self.module(parent), name, layer)
        return layer

    def packed_layers(self) -> list[Int4Linear]:
        return [node for _, node in nnx.iter_graph(self) if isinstance(node, Int4Linear)]

    def layers_without_kernels(self) -> int:
        nodes = (node for _, node in nnx.iter_graph(self))
        return sum(isinstance(x, Int4Linear | Experts) and not x.has_kernel for x in nodes)

    def abstract_caches(self, cells: int) -> list[Cache]:
        return [self.blocks[0].attention.abstract_cache(cells)] * self.spec.cache_groups.arrays


class DecoderLayer(nnx.Module):
    def __init__(self, spec: ModelSpec, layer: int, placement: Placement) -> None:
        norm = partial(RMSNorm, spec.norm, placement, hidden=spec.hidden)
        self.attention_norm, self.mlp_norm = norm(), norm()
        self.attention = Attention(
            spec.attention, spec.hidden, spec.windows[layer], spec.norm, placement
        )
        if experts := spec.experts_in(layer):
            self.experts = Experts(experts, spec.hidden, placement)
        else:
            width = spec.padded_mlp(placement.tp)
            self.mlp = GatedMLP(spec.hidden, width, placement, bias=spec.mlp_bias, gate=spec.gate)
        self.is_sparse, self.has_post_norms = bool(experts), spec.post_norms
        if spec.post_norms:
            self.attention_post_norm, self.mlp_post_norm = norm(), norm()

    def __call__(
        self, x: Float[Array, "tokens hidden"], cache: Cache | None, metadata: AttentionMetadata
    ) -> tuple[Float[Array, "tokens hidden"], Cache | None]:
        mlp = self.experts if self.is_sparse else self.mlp
        if not self.has_post_norms:  # Each layer's last matmul can then take in the addition.
            x, cache = self.attention(self.attention_norm(x), cache, metadata, residual=x)
            return mlp(self.mlp_norm(x), residual=x), cache
        y, cache = self.attention(self.attention_norm(x), cache, metadata, residual=None)
        x += self.attention_post_norm(y).value()
        return x + self.mlp_post_norm(mlp(self.mlp_norm(x), residual=None)).value(), cache


# Blocks that are alike are traced and lowered once.
@jax.jit
def _run_layer(
    block: DecoderLayer, x: Array, cache: Any, metadata: AttentionMetadata
) -> tuple[Array, Any]:
    # For a gradient, only each block's input is kept.
    run = jax.checkpoint(DecoderLayer.__call__) if metadata.seq_len else DecoderLayer.__call__
    return run(block, x, cache, metadata)
