"""The traced part of `token_logprobs`."""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxmind.api.differentiable.adapter import attach_adapter
from jaxmind.api.differentiable.distribution import Filters, logprobs_and_entropies
from jaxmind.api.differentiable.model import decoder_of
from jaxmind.api.differentiable.packing import Packing
from jaxmind.checkpoint.adapter_factors import Factors
from jaxmind.layers.batch import DenseBatch
from jaxmind.layers.causal import in_chunks
from jaxmind.models.decoder import Decoder
from jaxmind.models.routed_experts import NO_EXPERT, can_replay, choices_by_layer
from jaxmind.models.spec import ModelSpec


class TokenScores(NamedTuple):
    """What `token_logprobs` returns when more than logprobs is asked for."""

    logprobs: Array
    entropies: Array | None  # Of the distribution that each logprob is from.
    hidden_states: Array | None  # At every token, the first too, after the final norm.


class Options(NamedTuple):
    """What shapes the program."""

    spec: ModelSpec
    dtype: jnp.dtype
    vocab: int
    entropies: bool
    hidden_states: bool


class Inputs(NamedTuple):
    tokens: Array
    mask: Array
    segment_ids: Array
    temperature: ArrayLike
    filters: Filters | None
    routed_experts: Array | None
    adapter: dict[str, Factors]


@lru_cache(maxsize=32)
def jitted(options: Options, by_seq: NamedSharding | None) -> Any:
    """`by_seq` is the sharding of the results, under a mesh with explicit axes."""
    run: Any = partial(_token_scores, options)
    if by_seq:  # The layers do not name the caller's explicit axes, so XLA is left to follow them.
        run = jax.sharding.auto_axes(run, axes=by_seq.mesh.explicit_axes, out_sharding=by_seq)
    return jax.jit(run)


@jax.numpy_rank_promotion("allow")
@jax.numpy_dtype_promotion("standard")
def _token_scores(options: Options, arrays: dict[str, Array], inputs: Inputs) -> TokenScores:
    ids, mask, segment_ids = jnp.atleast_2d(inputs.tokens, inputs.mask, inputs.segment_ids)
    live = mask.astype(bool) & (segment_ids > 0)
    packing = Packing.of(live, segment_ids)
    ids = packing.pack(jnp.where(live, ids, 0))
    # JAX would clamp a bad id, and nothing can be raised from a compiled program.
    is_valid = ((ids >= 0) & (ids < options.vocab)).all(axis=1) & (mask == mask.astype(bool)).all()
    experts = None
    if inputs.routed_experts is not None:
        experts = _packed_experts(inputs.routed_experts, packing)
        is_valid &= can_replay(options.spec, experts).all(axis=(1, 2))

    model = decoder_of(options.spec, options.dtype, arrays)
    if inputs.adapter:
        attach_adapter(model, inputs.adapter)
    # A row's last token predicts nothing, so it runs only if its hidden state is wanted.
    length = ids.shape[1] if options.hidden_states else max(ids.shape[1] - 1, 1)
    hidden = _hidden_states(model, ids[:, :length], packing, experts)
    logprobs, *entropies = _score(model, hidden, ids[:, 1:], inputs, options)
    scores = TokenScores(
        packing.unpack_targets(logprobs),
        packing.unpack_targets(*entropies) if entropies else None,
        packing.unpack(hidden) if options.hidden_states else None,
    )

    def finish(x: Array) -> Array:
        # As a factor, the NaN reaches the gradient too, which would otherwise be a silent 0.
        x *= jnp.expand_dims(jnp.where(is_valid, 1, jnp.nan), range(1, x.ndim)).astype(x.dtype)
        return x[0] if inputs.tokens.ndim == 1 else x

    return jax.tree.map(finish, scores)


def _packed_experts(table: Array, packing: Packing) -> Array:
    """The table may lack the axis of sequences, and the entry for a row's last token."""
    table = table.reshape(len(packing.live), *table.shape[-3:]).astype(jnp.int32)
    missing = (0, 0), (0, packing.live.shape[1] - table.shape[1]), (0, 0), (0, 0)
    table = jnp.pad(table, missing, constant_values=NO_EXPERT)
    return packing.pack(jnp.where(packing.live[..., None, None], table, NO_EXPERT))


def _hidden_states(model: Decoder, ids: Array, packing: Packing, experts: Array | None) -> Array:
    spec, length = model.spec, ids.shape[1]
    rope_scale = jnp.broadcast_to(spec.rope_scale(packing.sequence_len[:, :length]), ids.shape)
    position = packing.position[:, :length]
    batch = DenseBatch(position.ravel(), rope_scale.astype(jnp.float32).ravel(), length)
    choices = None
    if experts is not None:
        choices = choices_by_layer(spec, jax.lax.collapse(experts[:, :length], 0, 2))
    hidden, _ = model(ids.ravel(), [None] * spec.cache_groups.num_pools, batch, choices=choices)
    return hidden[-1].reshape(*ids.shape, -1)


def _score(
    model: Decoder, hidden: Array, targets: Array, inputs: Inputs, options: Options
) -> list[Array]:
    """The logprob of each target, and if it is wanted, the entropy there."""
    count = 2 if options.entropies else 1
    if not targets.size:
        return [jnp.zeros(targets.shape, jnp.float32)] * count

    def score_chunk(hidden: Array, targets: Array) -> list[Array]:
        logits = model.logits(hidden.reshape(targets.size, -1))[:, : options.vocab]
        logits /= jnp.float32(inputs.temperature)
        results = logprobs_and_entropies(logits, targets.ravel(), inputs.filters)
        return [x.reshape(targets.shape) for x in results[:count]]

    return in_chunks(score_chunk, hidden[:, : targets.shape[1]], targets)
