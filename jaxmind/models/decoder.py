"""The decoder-only transformer that every family shares."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

from jaxmind.layers.attention import Attention, Context
from jaxmind.layers.int4_linear import Int4Linear
from jaxmind.layers.linear import Linear
from jaxmind.layers.mlp import GatedMLP
from jaxmind.layers.norm import RMSNorm
from jaxmind.layers.sharding import Placement
from jaxmind.models.spec import ModelSpec
from pallas_kernels.paged_attention import Cache

PATCHED = -2  # In place of a token whose embedding the request supplies.


class Decoder(nnx.Module):
    def __init__(self, spec: ModelSpec, on: Placement) -> None:
        self.spec, self.on = spec, on
        self.embedding = Linear(on, vocab=spec.vocab, hidden=spec.hidden)
        self.blocks = nnx.List([Block(spec, window, on) for window in spec.windows])
        self.norm = RMSNorm(spec.norm_eps, on, hidden=spec.hidden)
        self.head = None if spec.tied_head else Linear(on, vocab=spec.vocab, hidden=spec.hidden)

    def __call__(
        self,
        tokens: Int32[Array, " tokens"],
        caches: list[Cache],
        context: Context,
        patches: Float[Array, "tokens hidden"] | None = None,
    ) -> tuple[Float[Array, "tokens hidden"], list[Cache]]:
        x = self.embedding.weight[...].at[tokens].get(mode="clip")
        if patches is not None:
            x = jnp.where(tokens[:, None] == PATCHED, patches, x)
        written = []
        # Unrolled, because scanning over the caches would copy them.
        for block, cache in zip(self.blocks, caches, strict=True):
            x, cache = _run_block(block, x, cache, context)
            written.append(cache)
        return self.norm(x).value(), written

    def logits(self, hidden: Float[Array, "rows hidden"]) -> Float[Array, "rows vocab"]:
        """In float32, and whole on every device."""
        logits = (self.head or self.embedding)(hidden, jnp.float32)
        return jax.lax.with_sharding_constraint(logits, self.on.sharding())[:, : self.spec.vocab]

    def module(self, path: str) -> Any:
        node: Any = self
        for name in filter(None, path.split(".")):
            node = node[int(name)] if name.isdecimal() else getattr(node, name)
        return node

    def pack(self, path: str, block: int, *, reordered: bool) -> Int4Linear:
        """Put an abstract int4 layer in the place of a dense one."""
        parent, _, name = path.rpartition(".")
        layer = Int4Linear(self.module(path), self.on, block, reordered=reordered)
        setattr(self.module(parent), name, layer)
        return layer

    def packed_layers(self) -> list[Int4Linear]:
        return [node for _, node in nnx.iter_graph(self) if isinstance(node, Int4Linear)]

    def abstract_caches(self, cells: int) -> list[Cache]:
        return [block.attention.abstract_cache(cells) for block in self.blocks]


class Block(nnx.Module):
    def __init__(self, spec: ModelSpec, window: int | None, on: Placement) -> None:
        self.attention_norm = RMSNorm(spec.norm_eps, on, hidden=spec.hidden)
        self.attention = Attention(spec.attention, spec.hidden, window, spec.norm_eps, on)
        self.mlp_norm = RMSNorm(spec.norm_eps, on, hidden=spec.hidden)
        self.mlp = GatedMLP(spec.hidden, spec.padded_mlp(on.tp), on, bias=spec.mlp_bias)

    def __call__(
        self, x: Float[Array, "tokens hidden"], cache: Cache, context: Context
    ) -> tuple[Float[Array, "tokens hidden"], Cache]:
        x, cache = self.attention(self.attention_norm(x), cache, context)
        return self.mlp(self.mlp_norm(x)), cache


# Blocks that are alike are traced and lowered once.
@jax.jit
def _run_block(block: Block, x: Array, cache: Cache, context: Context) -> tuple[Array, Cache]:
    return block(x, cache, context)
