"""Joins the sampler to the slot state: what a draw reads there, and what it leaves."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from jaxmind.layers.sharding import TP, partition
from jaxmind.models.decoder import Decoder
from jaxmind.runtime.slot_state import SlotState
from jaxmind.sampling import sampler
from jaxmind.sampling.constraints import GENERATED, MAX_PHRASE_LEN, constrain
from jaxmind.sampling.logprobs import Logprobs
from jaxmind.sampling.processor import Processor, SequenceState, process
from jaxmind.sampling.settings import Settings
from jaxmind.sampling.sharded import sample_sharded


def draw(
    state: SlotState,
    slot: Array,
    settings: Settings[Array],
    logits: Array,
    position: Array,
    top: int,
    processor: Processor | None,
    masks: Array | None = None,
    drafted: Int32[Array, "rows drafts"] | None = None,
) -> tuple[Array, Logprobs]:
    """Sample the token at `position`. The `drafted` tokens before it are in the history, but not
    yet in the counts. Ids past the vocabulary pad them."""

    def constrained(logits: Array) -> Array:
        constraints = jax.tree.map(lambda table: table[slot], state.constraints)
        if processor:  # First, so that it cannot lift a ban.
            args = constraints.processor_args
            own = SequenceState(state.history[slot], position, settings.prompt_len, args)
            logits = process(processor, logits, own)
        before = position[:, None] + jnp.arange(1 - MAX_PHRASE_LEN, 0)
        is_output = before >= settings.prompt_len[:, None]
        recent = jnp.where(is_output, state.history[slot[:, None], before], -1)
        counts = state.token_counts[slot]
        if drafted is not None:
            counts = counts.at[jnp.arange(len(slot))[:, None], drafted].add(GENERATED, mode="drop")
        return constrain(logits, settings, constraints, counts, recent, position)

    return sampler.sample(logits, settings, position, constrained, masks, top=top)


def draw_sharded(
    model: Decoder, settings: Settings[Array], logits: Array, position: Array, top: int
) -> tuple[Array, Logprobs]:
    on_shard = partial(sample_sharded, top=top, vocab=model.spec.vocab, axis=TP)
    inputs = partition("rows", "vocab"), partition(), partition()
    return model.placement.on_each_device(on_shard, inputs, partition())(logits, settings, position)


def record(
    state: SlotState, slot: Array, position: Array, live: Array, tokens: Array, logprobs: Logprobs
) -> tuple[SlotState, tuple[Array, Logprobs]]:
    """Add the tokens to the live rows' history and counts."""
    written = jnp.where(live, slot, len(state.history))
    state = state._replace(
        history=state.history.at[written, position].set(tokens, mode="drop"),
        token_counts=state.token_counts.at[written, tokens].add(GENERATED, mode="drop"),
    )
    return state, (jnp.where(live, tokens, 0), logprobs)
