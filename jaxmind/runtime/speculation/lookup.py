"""The drafters `suffix` and `ngram`, which look a sequence's last tokens up in the history."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Int32

from jaxmind.models.decoder import Decoder
from jaxmind.runtime.slot_state import SlotState
from jaxmind.runtime.speculation.drafter import Drafter, DraftRows
from jaxmind.runtime.speculation.rounds import count_accepted
from jaxmind.sampling import suffix
from pallas_kernels.paged_attention import Cache


@dataclass(frozen=True)
class LookupDrafter(Drafter):
    min_match: int
    max_match: int
    uses_siblings: bool
    has_hindsight: ClassVar[bool] = True

    def propose(
        self, model: Decoder, caches: list[Cache], state: SlotState, rows: DraftRows
    ) -> tuple[list[Cache], Int32[Array, "rows drafts"], Int32[Array, " rows"]]:
        return caches, *self._look_up(state.history, state.num_computed + 1, rows.groups, rows.slot)

    def review(
        self, state: SlotState, rows: Int32[Array, "rows 3"], groups: Int32[Array, " slots"]
    ) -> Int32[Array, "rows 3"]:
        slot, _, max_samples = rows.T
        # All rows go back, or siblings that keep pace with each other would seem to lead.
        lengths = (state.num_computed + 1).at[slot].add(-self.num_drafts, mode="drop")
        drafts, counts = self._look_up(state.history, lengths, groups, slot)
        following = state.history[slot[:, None], lengths[slot, None] + jnp.arange(self.num_drafts)]
        is_live = max_samples > 0
        is_output = is_live & (lengths[slot] >= state.settings_of(slot, is_live).prompt_len)
        tally = jnp.ones_like(counts), counts, count_accepted(drafts, counts, following)
        return jnp.where(is_output[:, None], jnp.column_stack(tally), 0)

    def _look_up(
        self, history: Array, lengths: Array, groups: Array, slot: Array
    ) -> tuple[Array, Array]:
        return suffix.propose(
            history,
            lengths,
            groups if self.uses_siblings else None,
            slot,
            num_drafts=self.num_drafts,
            min_match=self.min_match,
            max_match=self.max_match,
        )
