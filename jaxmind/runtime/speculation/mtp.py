"""Drafts from the model's MTP head.

The head's KV at position i comes from the model's output there and from token i + 1. A row's last
computed position may not have that token yet. So it gets a stand-in, and is written again by the
row's next pass, from the output that the slot keeps. Thus every position that has the model's KV
also has the head's, made from the same sequence, and no step leaves a gap.

A sequence that starts from another's pages has no output for their last position, and keeps the KV
that it finds there. Only the head reads that array, so this can cost a draft and nothing else.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxmind.layers.batch import PagedBatch
from jaxmind.models.decoder import Decoder
from jaxmind.models.spec import ModelSpec
from jaxmind.runtime.slot_state import SlotState
from jaxmind.runtime.speculation.drafter import Drafter, DraftRows, weights_read
from jaxmind.runtime.step_inputs import decode_batch
from pallas_kernels.paged_attention import Cache


class LastOutputs(NamedTuple):
    """The model's output at each slot's last computed position."""

    hidden: Float[Array, "slots hidden"]
    is_known: Bool[Array, " slots"]  # False from admission until the slot's first pass.


@dataclass(frozen=True)
class MTPDrafter(Drafter):
    observes = True

    def propose(
        self, model: Decoder, caches: list[Cache], state: SlotState, rows: DraftRows
    ) -> tuple[list[Cache], Int32[Array, "rows drafts"], Int32[Array, " rows"]]:
        last: LastOutputs = state.draft_memory
        counts = jnp.where(last.is_known[rows.slot], rows.most, 0)
        Carry = tuple[Cache, Array, Array]

        def one_draft(carry: Carry, i: Array) -> tuple[Carry, Array]:
            cache, hidden, token = carry
            position, live = jnp.maximum(rows.position - 1 + i, 0), i < counts
            batch = decode_batch(position, live, rows.rope_scale, rows.tables, rows.page_size)
            hidden, cache = _run_head(model, token, hidden, cache, batch)
            # With the noise that the model's own sample will have, the two often agree.
            draft = rows.draw(hidden, position + 2)
            return (cache, hidden, draft), draft

        caches, array = list(caches), _array_of(model)
        first = caches[array], last.hidden[rows.slot], state.history[rows.slot, rows.position]
        (caches[array], _, _), drafts = lax.scan(one_draft, first, jnp.arange(self.num_drafts))
        return caches, drafts.T, counts

    def observe(
        self,
        model: Decoder,
        caches: list[Cache],
        state: SlotState,
        slot: Int32[Array, " rows"],
        batch: PagedBatch,
        hidden: Float[Array, "tokens hidden"],
        num_kept: Int32[Array, " rows"],
    ) -> tuple[list[Cache], SlotState]:
        """Write the head's KV for the kept tokens, and for the position before each row's first."""
        last: LastOutputs = state.draft_memory
        rows, has_run = jnp.arange(len(slot)), num_kept > 0
        first = (
            rows if batch.query_lens is None else jnp.cumsum(batch.query_lens) - batch.query_lens
        )
        start = batch.position[first]
        end = start + num_kept
        is_kept = batch.live & (batch.position < end[batch.row])
        extended = PagedBatch(
            position=jnp.concatenate([batch.position, jnp.maximum(start - 1, 0)]),
            rope_scale=jnp.concatenate([batch.rope_scale, batch.rope_scale[first]]),
            row=jnp.concatenate([batch.row, rows]),
            live=jnp.concatenate([is_kept, has_run & last.is_known[slot]]),
            # No token attends. The head's result is not used either, so that the compiler drops
            # all that follows the writing of KV.
            query_lens=jnp.zeros_like(slot),
            kv_lens=jnp.zeros_like(slot),
            page_tables=batch.page_tables,
            page_size=batch.page_size,
        )
        # Past the known tokens, the history may still be that of the slot's previous sequence.
        num_known = jnp.maximum(end, state.settings_of(slot, has_run).prompt_len)
        row, following = extended.row, extended.position + 1
        inputs = jnp.where(following < num_known[row], state.history[slot[row], following], 0)
        outputs = jnp.concatenate([hidden, last.hidden[slot]])
        caches, array = list(caches), _array_of(model)
        _, caches[array] = _run_head(model, inputs, outputs, caches[array], extended)

        written = jnp.where(has_run, slot, len(state.history))
        last = LastOutputs(
            last.hidden.at[written].set(hidden[first + num_kept - 1], mode="drop"),
            last.is_known.at[written].set(True, mode="drop"),
        )
        return caches, state._replace(draft_memory=last)

    def abstract_memory(self, model: Decoder, slots: int) -> Any:
        dtype, whole = model.placement.dtype, model.placement.sharding()
        hidden: Any = jax.ShapeDtypeStruct((slots, model.spec.hidden), dtype, sharding=whole)
        is_known: Any = jax.ShapeDtypeStruct((slots,), bool, sharding=whole)
        return LastOutputs(hidden, is_known)

    def cost(self, spec: ModelSpec) -> float:
        """Each draft reads the head, and the LM head. Quantization seldom shrinks either."""
        assert spec.mtp
        lm_head, parts = spec.vocab * spec.hidden, (spec.mtp.mixer, spec.mtp.mlp)
        head = 2 * spec.hidden**2 + sum(part.weights_read(spec.hidden, 1) for part in parts)
        layers = (weights_read(spec, 1) - lm_head) * spec.weight_format.bytes_per_weight(2) / 2
        return self.num_drafts * (head + lm_head) / (layers + lm_head)


def _run_head(
    model: Decoder, tokens: Array, hidden: Array, cache: Cache, batch: PagedBatch
) -> tuple[Array, Cache]:
    assert model.mtp
    # Padding gets fixed inputs, so that it cannot carry one request's NaN into page 0.
    embedded = model.embedding.look_up(jnp.where(batch.live, tokens, 0))
    return model.mtp(embedded, jnp.where(batch.live[:, None], hidden, 0), cache, batch)


def _array_of(model: Decoder) -> int:
    """Where the head's KV is among the caches."""
    assert model.spec.cache_groups.mtp
    return model.spec.cache_groups.mtp.array
