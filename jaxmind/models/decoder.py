"""The decoder-only transformer that every family shares."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

from jaxmind.layers.batch import Batch, BatchPlanner, DenseBatch
from jaxmind.layers.decoder_layer import DecoderLayer
from jaxmind.layers.experts import ExpertChoices
from jaxmind.layers.formats.base import DeviceWeight
from jaxmind.layers.formats.dense import DenseWeight
from jaxmind.layers.linear import Embedding, Linear
from jaxmind.layers.mtp import MTPHead
from jaxmind.layers.norm import RMSNorm
from jaxmind.layers.per_layer_input import PerLayerEmbeddings
from jaxmind.layers.sharding import Placement, round_up
from jaxmind.layers.sublayer import BuildContext, Mixer
from jaxmind.models.cache_groups import CacheIndex
from jaxmind.models.layer_caches import LayerCaches, NoCaches
from jaxmind.models.spec import ModelSpec

EMBEDDED = -2  # In place of a token whose embedding the request supplies.
_SAMPLER_BLOCK = 128  # Each of several devices holds whole blocks, so that it can sum them up.


class Decoder(nnx.Module):
    """Attribute names make up the parameter paths, which converted checkpoints store."""

    adapter_places: nnx.Param | None = None  # Where each slot's adapter is, if there can be any.

    def __init__(self, spec: ModelSpec, placement: Placement) -> None:
        if spec.tp != placement.tp:
            spec = replace(spec, tp=placement.tp)
        self.spec, self.placement = spec, placement
        context = BuildContext(spec.hidden, spec.norm, spec.weight_format, placement)
        vocab = round_up(spec.vocab, placement.tp * _SAMPLER_BLOCK if placement.tp > 1 else 1)
        self.embedding = Embedding(placement, vocab=vocab, hidden=spec.hidden)
        per_layer = spec.per_layer_embeddings
        self.per_layer_embeddings = PerLayerEmbeddings(per_layer, context) if per_layer else None
        self.blocks = nnx.List([DecoderLayer(layer, context) for layer in spec.layers])
        self.norm = RMSNorm(spec.norm, placement, hidden=spec.hidden)
        self.head = None if spec.tied_head else Linear(placement, vocab=vocab, hidden=spec.hidden)
        index = spec.cache_groups.mtp
        self.mtp = MTPHead(spec.mtp, context, index.group) if spec.mtp and index else None

    def __call__(
        self,
        tokens: Int32[Array, " tokens"],
        caches: list[Any],
        batch: Batch,
        input_embeds: Float[Array, "tokens hidden"] | None = None,
        choices: list[ExpertChoices | None] | None = None,
    ) -> tuple[list[Float[Array, "tokens hidden"]], list[Any]]:
        """Returns the hidden states and the updated caches. As in transformers, the hidden states
        are each layer's input, and then the normalised output. Any `choices`, an entry for each
        layer, are filled in."""
        groups = self.spec.cache_groups
        plans = self._plan(batch)
        x = self.embedding.look_up(tokens).astype(self.placement.dtype)
        if self.spec.embedding_gain != 1:
            x *= jnp.asarray(self.spec.embedding_gain, x.dtype)
        if input_embeds is not None:
            x = jnp.where(tokens[:, None] == EMBEDDED, input_embeds, x)
        per_layer = self.per_layer_embeddings(tokens, x) if self.per_layer_embeddings else None
        hidden, remat = [], isinstance(batch, DenseBatch)
        held = NoCaches(caches, groups) if remat else LayerCaches(caches, groups, self.placement)
        live = None if isinstance(batch, DenseBatch) else batch.live
        choices = choices or [None] * len(groups.indexes)
        # Unrolled, because scanning over the caches would copy them.
        for i, (layer, index) in enumerate(zip(self.blocks, groups.indexes, strict=True)):
            hidden.append(x)
            cache = held.get(index, layer.spec.cache)
            layer_input = None if per_layer is None else per_layer[:, i]
            x, cache, choices[i] = _run_layer(
                layer, x, cache, plans[i], live, choices[i], layer_input, remat=remat
            )
            held.put(index, layer.spec.cache, cache)
        return [*hidden, self.norm(x).value()], held.pools

    def logits(self, hidden: Float[Array, "rows hidden"]) -> Float[Array, "rows vocab"]:
        """In float32, and whole on every device."""
        logits = self.sharded_logits(hidden)
        if self.placement.tp > 1:  # Or, for a single row, XLA may gather the head's weights.
            split = self.placement.sharding("rows", "vocab")
            logits = jax.lax.with_sharding_constraint(logits, split)
        if whole := self.placement.sharding():
            logits = jax.lax.with_sharding_constraint(logits, whole)
        return logits[:, : self.spec.vocab]

    def sharded_logits(self, hidden: Float[Array, "rows hidden"]) -> Float[Array, "rows padded"]:
        """In float32, as the head leaves them: split among the devices, with any padding."""
        logits, cap = (self.head or self.embedding)(hidden, jnp.float32), self.spec.logit_cap
        return jnp.tanh(logits / cap) * cap if cap else logits

    def precomputed(self) -> Self:
        """A copy for a loop of passes. What depends on the weights alone would otherwise be a
        launch of its own in every pass, since XLA cannot fuse it into our kernels."""
        model = jax.tree.map(lambda weight: weight, self)
        for _, node in list(nnx.iter_graph(model)):
            if isinstance(node, RMSNorm | Mixer):
                node.precompute()
        return model

    def abstract_caches(self, cells: int) -> list[Any]:
        """The arrays of a KV pool with so many cells, as ShapeDtypeStructs."""
        arrays = self.spec.cache_groups.arrays
        return [array.abstract_pool(cells, self.placement) for array in arrays]

    def abstract_states(self, entries: int) -> list[Any]:
        """The pools of the recurrent layers. In a step's `caches`, they follow the KV pool."""
        states = self.spec.cache_groups.states
        return [state.abstract_pool(entries, self.placement) for state in states]

    def layers_without_kernels(self) -> Counter[str]:
        """How many layers fall back to XLA, for each reason."""
        nodes = (node for _, node in nnx.iter_graph(self))
        choices = (node.kernel for node in nodes if isinstance(node, Mixer | DeviceWeight))
        return Counter(choice.obstacle for choice in choices if choice.obstacle)

    def module(self, path: str) -> Any:
        """The module, weight or parameter at a dotted path."""
        node: Any = self
        for name in filter(None, path.split(".")):
            node = node[int(name)] if name.isdecimal() else getattr(node, name)
        return node

    def dense_param(self, path: str) -> nnx.Param:
        """The one array behind a rule's path. The weight there must not be quantized."""
        node = self.module(path)
        return node.array if isinstance(node, DenseWeight) else node

    def set_weight(self, path: str, weight: DeviceWeight) -> None:
        parent, _, name = path.rpartition(".")
        setattr(self.module(parent), name, weight)

    def _plan(self, batch: Batch) -> list[Any]:
        """Each layer's metadata. Equal mixers with one page table share theirs."""
        batch, tables = _with_tables_of_parts(batch, self.spec.cache_groups.indexes)
        planner = BatchPlanner(batch, self.spec.trained_len if self.spec.logn else None)
        needs = [
            (layer.mixer, table) for layer, table in zip(self.spec.layers, tables, strict=True)
        ]
        layer_with = dict(zip(needs, self.blocks, strict=True))
        plans = [layer.mixer.plan(planner, table) for (_, table), layer in layer_with.items()]
        if not isinstance(batch, DenseBatch):
            # Left free, XLA would recompute the sines and cosines inside every layer.
            plans = jax.lax.optimization_barrier(plans)
        plan_for = dict(zip(layer_with, plans, strict=True))
        return [plan_for[need] for need in needs]


def _with_tables_of_parts(batch: Batch, indexes: tuple[CacheIndex, ...]) -> tuple[Batch, list[int]]:
    """A layer that has a part of each page needs a page table that counts in such parts. Returns
    the batch with those added, and the number of each layer's table."""
    if isinstance(batch, DenseBatch):
        return batch, [0] * len(indexes)
    tables = {(group, 0, 1): table for group, table in enumerate(batch.page_tables)}
    keys = [(index.group, index.part, index.parts) for index in indexes]
    for group, part, parts in keys:
        if (group, part, parts) not in tables:
            tables[group, part, parts] = batch.page_tables[group] * parts + part
    return replace(batch, page_tables=tuple(tables.values())), list(map(list(tables).index, keys))


@partial(jax.jit, static_argnames="remat")
def _run_layer(
    layer: DecoderLayer,
    x: Array,
    cache: Any,
    metadata: Any,
    live: Array | None,
    choices: ExpertChoices | None,
    layer_input: Array | None,
    *,
    remat: bool,
) -> tuple[Array, Any, ExpertChoices | None]:
    """Jitted, so that layers that are alike are traced and lowered once. With `remat`, a gradient
    keeps only the layer's input."""

    def run(layer: DecoderLayer, x: Array, choices: ExpertChoices | None) -> Any:
        return *layer(x, cache, metadata, live, choices, layer_input), choices

    return (jax.checkpoint(run) if remat else run)(layer, x, choices)
