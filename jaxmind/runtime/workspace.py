"""Measures what a device needs besides the weights and the KV pool, from compiled programs.

The engine's own programs depend on the pool's size, so they cannot be asked. Layers run one at a
time and reuse each other's memory, so those of a model that is cut to a few layers stand in.
"""

from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxmind.config import EngineConfig
from jaxmind.layers.sharding import shard_bytes
from jaxmind.models import pending_tokens
from jaxmind.models.decoder import Decoder
from jaxmind.runtime.engine_limits import engine_limits
from jaxmind.runtime.lowering_pool import LoweringPool
from jaxmind.runtime.programs import Key, Programs

_LAYERS_OF_A_KIND = 2  # The second has its input as a temporary, like all that follow.
# Programs that are not measured take a little more, as with a thousand alternatives. So does a
# deeper model. The allocator also needs the temporaries in one piece.
_HEADROOM = 1.25
# Hidden states exist as a step's output, and as what it and the step before send to the host.
_COPIES_OF_OUTPUTS = 3
# For the host's uploads, the pieces of a weight update, and the gaps between arrays.
_RESERVE_BYTES = 2**29


class Workspace(NamedTuple):
    fixed_bytes: int
    bytes_per_position: int  # Each slot has tables as long as the context.
    layout: object = None  # Of the model that was measured.

    def is_for(self, model: Decoder) -> bool:
        return self.layout == _layout(model)

    def bytes_with(self, context: int) -> int:
        return self.fixed_bytes + context * self.bytes_per_position


def measure_workspace(
    model: Decoder, config: EngineConfig, max_len: int, workers: LoweringPool | None = None
) -> Workspace:
    """For each device, at any context up to `max_len`. The program store spares later starts the
    compiling."""
    programs = _programs_of(cut_short(model), config, max_len)
    buckets, state = programs.buckets, programs.state
    keys = [  # The slowest to compile goes first.
        Key("sample", buckets.sample_rows.sizes[-1]),
        programs.step_key("forward", buckets.tokens.sizes[-1], shares=False),
        Key("score", buckets.score_rows.sizes[-1]),
    ]
    if config.speculative_config:  # It has logits for every draft.
        keys.insert(0, Key("speculate", programs.draft_rows.sizes[-1]))
    programs.compile_all(keys, workers, quiet=True)
    needs: list[Any] = [programs[key].memory_analysis() for key in keys]

    # Programs run one after another. Tuning a matmul, when one compiles late, copies its weight.
    # The table of per-layer embeddings is by far the largest, but is only looked up.
    table = model.per_layer_embeddings and model.per_layer_embeddings.table
    nodes = jax.tree.leaves(model, is_leaf=lambda node: node is table)
    largest_weight = max(shard_bytes(node) for node in nodes if node is not table)
    temporaries = max(largest_weight, *(need.temp_size_in_bytes for need in needs))
    if asked := config.speculative_config:  # These add up over layers that the cut model lacks.
        rows, width = programs.draft_rows.sizes[-1], asked.num_speculative_tokens + 1
        temporaries += pending_tokens.device_bytes(model, rows=rows, width=width)
    outputs = sum(need.output_size_in_bytes - need.alias_size_in_bytes for need in needs)
    outputs *= 1 + len(config.hidden_layers)  # The cut model lacks those layers.
    step = int(_HEADROOM * temporaries) + _COPIES_OF_OUTPUTS * outputs

    tables = shard_bytes(state.history) + shard_bytes(state.page_table)
    rest_of_state = sum(map(shard_bytes, jax.tree.leaves(state))) - tables
    return Workspace(step + rest_of_state + _RESERVE_BYTES, -(-tables // max_len), _layout(model))


def cut_short(model: Decoder) -> Decoder:
    """The model with only its first layers of each kind. It shares their weights."""
    kept, seen = [], Counter[object]()
    for layer in model.blocks:
        # A checkpoint may store layers of one spec in different formats.
        weights, structure = jax.tree.flatten(layer)
        kind = structure, *((weight.shape, weight.dtype) for weight in weights)
        seen[kind] += 1
        if seen[kind] <= _LAYERS_OF_A_KIND:
            kept.append(layer)
    cut = jax.tree.map(lambda weight: weight, model)
    cut.spec, cut.blocks = model.spec.with_layers(layer.spec for layer in kept), nnx.List(kept)
    return cut


def _layout(model: Decoder) -> object:
    return model.spec, [(path, w.shape, w.dtype) for path, w in jax.tree.leaves_with_path(model)]


def _programs_of(cut: Decoder, config: EngineConfig, max_len: int) -> Programs:
    return Programs(cut, replace(config, hidden_layers=()), engine_limits(cut, config, 1), max_len)
