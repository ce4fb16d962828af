"""A burst of speculation. Each round proposes drafts, verifies them in one pass, and accepts some.

Every position is sampled as it would be without drafts, under its usual key. A draft is accepted
while it equals that sample, so the output is always the samples. A rejected draft leaves KV and
history only past the row's length, where nothing reads them before they are written again.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from jaxmind.layers.sharding import round_up
from jaxmind.models import pending_tokens
from jaxmind.models.decoder import Decoder
from jaxmind.models.routed_experts import choices_by_layer, row_shape, table_of
from jaxmind.runtime.drawing import draw, draw_sharded, record
from jaxmind.runtime.slot_state import SlotState
from jaxmind.runtime.speculation.drafter import Drafter, DraftRows
from jaxmind.runtime.step_inputs import advance, input_tokens, locate, ragged_batch, with_adapters
from jaxmind.runtime.steps import Samples
from jaxmind.sampling.logprobs import Logprobs
from jaxmind.sampling.processor import Processor
from pallas_kernels.paged_attention import Cache


class _Carry(NamedTuple):
    """Every output goes through the loop, for the reason that `decode` gives."""

    caches: list[Cache]
    state: SlotState
    samples: Samples
    tally: Int32[Array, "rows 3"]
    num_kept: Int32[Array, " rows"]  # The tokens that the latest round has yielded.


def speculate(
    model: Decoder,
    caches: list[Cache],
    state: SlotState,
    rows: Int32[Array, "rows 3"],
    groups: Int32[Array, " slots"],
    *,
    drafter: Drafter,
    page_size: int,
    rounds: int,
    top: int,
    processor: Processor | None,
    sharded: bool,
    reports_experts: bool,
) -> tuple[list[Cache], SlotState, Samples, Int32[Array, "rows 3"]]:
    """Each round gives a row at least one token, until it has its most samples. Also returns the
    columns of a `DraftTally`."""
    slot, _, max_samples = rows.T
    start, rope_scale, tables = locate(model, state, slot)
    width, draft_index = drafter.num_drafts + 1, jnp.arange(drafter.num_drafts)
    size = verify_size(len(rows), width)
    if model.spec.cache_groups.states:
        model = model.precomputed()

    def sample(
        state: SlotState,
        slot: Array,
        live: Array,
        hidden: Array,
        position: Array,
        drafted: Array | None = None,
    ) -> tuple[Array, Logprobs]:
        settings = state.settings_of(slot, live)
        if sharded:
            return draw_sharded(model, settings, model.sharded_logits(hidden), position, top)
        logits = model.logits(hidden)
        return draw(state, slot, settings, logits, position, top, processor, drafted=drafted)

    def one_round(_round: Array, carry: _Carry) -> _Carry:
        caches, state, samples, tally, kept_before = carry
        num_sampled = samples.counts_and_tokens[:, 0]
        live = num_sampled < max_samples
        position = jnp.where(live, start + num_sampled, 0)

        # Propose.
        most = jnp.clip(max_samples - num_sampled - 1, 0, drafter.num_drafts)

        def draw_draft(hidden: Array, position: Array) -> Array:
            return sample(carry.state, slot, live, hidden, position)[0]

        asked = DraftRows(slot, position, most, rope_scale, tables, page_size, groups, draw_draft)
        caches, drafts, counts = drafter.propose(model, caches, state, asked)
        drafts, counts = jnp.maximum(drafts, 0), jnp.minimum(counts, most)  # FAILED is negative.
        state = _write_drafts(state, slot, position + 1, drafts, counts)

        # Verify.
        sizes = live + counts
        batch = ragged_batch(position, sizes, rope_scale, tables, page_size, size)
        batch = replace(batch, max_query_len=width, accepted=kept_before)
        inputs, adapted = input_tokens(state, slot, batch), with_adapters(model, slot, batch)
        choices = choices_by_layer(model.spec) if reports_experts else None
        hidden, caches = adapted(inputs, caches, batch, choices=choices)
        token_slot, offset = slot[batch.row], batch.position - position[batch.row]
        drafted = jnp.where(draft_index < offset[:, None], drafts[batch.row], model.spec.vocab)
        following = batch.position + 1
        tokens, logprobs = sample(state, token_slot, batch.live, hidden[-1], following, drafted)

        # Accept.
        first = jnp.cumsum(sizes) - sizes
        num_accepted = count_accepted(drafts, counts, tokens[first[:, None] + draft_index])
        num_kept = live + num_accepted
        is_kept = batch.live & (offset < num_kept[batch.row])
        state, _ = record(state, token_slot, following, is_kept, tokens, logprobs)
        caches, state = drafter.observe(model, caches, state, slot, batch, hidden[-1], num_kept)
        append = partial(_append, first, num_kept, num_sampled)
        all_tokens = append(tokens, samples.counts_and_tokens[:, 1:])
        samples = Samples(
            jnp.column_stack([num_sampled + num_kept, all_tokens]),
            jax.tree.map(append, logprobs, samples.logprobs),
            jax.tree.map(append, choices and table_of(choices), samples.experts),
        )
        tally += jnp.column_stack([live, counts, num_accepted])
        return _Carry(caches, advance(state, slot, num_kept), samples, tally, num_kept)

    shape = len(rows), rounds * width
    empty = Samples.zeros(*shape, top)
    if reports_experts:
        empty = empty._replace(experts=jnp.zeros((*shape, *row_shape(model.spec)), jnp.int16))
    caches = pending_tokens.begin(model, caches, rows=len(rows), width=width)
    first = _Carry(caches, state, empty, jnp.zeros_like(rows), jnp.zeros_like(slot))
    last = lax.fori_loop(0, rounds, one_round, first)
    caches = pending_tokens.commit(model, last.caches, tables.state_entries, last.num_kept)
    return caches, last.state, last.samples, last.tally


def verify_size(rows: int, width: int) -> int:
    """The tokens of a round's pass, with padding. A CPU multiplies 8 rows sooner than 5."""
    return rows * width if rows * width <= 4 else round_up(rows * width, 8)


def count_accepted(
    drafts: Int32[Array, "rows drafts"],
    counts: Int32[Array, " rows"],
    samples: Int32[Array, "rows drafts"],
) -> Int32[Array, " rows"]:
    """The leading drafts that equal the samples."""
    misses = jnp.where(drafts == samples, drafts.shape[1], jnp.arange(drafts.shape[1]))
    return jnp.minimum(misses.min(axis=1), counts)


def _write_drafts(
    state: SlotState, slot: Array, position: Array, drafts: Array, counts: Array
) -> SlotState:
    """Into the history, which is where the pass, the bans and a logits processor read tokens."""
    index = jnp.arange(drafts.shape[1])
    written = jnp.where(index < counts[:, None], slot[:, None], len(state.history))
    history = state.history.at[written, position[:, None] + index].set(drafts, mode="drop")
    return state._replace(history=history)


def _append(first: Array, count: Array, filled: Array, values: Array, table: Array) -> Array:
    """Each row of the table gains `count` of the values from `first`, after its `filled` ones."""
    index = jnp.arange(table.shape[1]) - filled[:, None]
    is_new = jnp.expand_dims((index >= 0) & (index < count[:, None]), range(2, table.ndim))
    return jnp.where(is_new, values.at[first[:, None] + index].get(mode="clip"), table)
