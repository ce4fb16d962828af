"""What the device keeps for each running sequence, and the small programs that write it.

The host sends only what is new: a row for each admission, and single entries for tokens and pages.
Every array is padded with the slot one past the last, where writes are dropped.
Each call gets fresh arrays, because JAX on a CPU may alias the ones that it is given.
"""

import struct
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

from jaxmind.sampling.constraints import Constraints, count_tokens
from jaxmind.sampling.settings import GREEDY, Settings
from jaxmind.scheduling.step import Admission, PageRun

_IS_FLOAT = [isinstance(value, float) for value in GREEDY]
# An admission's row: its slot, its length and its RoPE scale, and then its settings.
_ADMISSION = struct.Struct("=iif" + "".join("f" if is_float else "i" for is_float in _IS_FLOAT))
ADMISSION_WIDTH = 3 + len(GREEDY)


class SlotState(NamedTuple):
    num_computed: Int32[Array, " slots"]  # Positions that have KV. Only the device counts them.
    rope_scale: Float[Array, " slots"]
    settings: Int32[Array, "slots settings"]  # Floats are kept as their bits.
    # The cache groups' rows, side by side, and then the entry of any recurrent state.
    page_table: Int32[Array, "slots table_width"]
    # A step reads its input here and appends its samples, so no token makes a trip to the host.
    history: Int32[Array, "slots max_len"]
    token_counts: Int32[Array, "slots vocab"]
    constraints: Constraints
    draft_memory: Any = None  # A drafter's own arrays. Admission zeroes the slot's row of each.

    def settings_of(
        self, slot: Int32[Array, " rows"], samples: Bool[Array, " rows"]
    ) -> Settings[Array]:
        """A row that takes no sample gets the cheapest settings."""
        columns = zip(self.settings[slot].T, _IS_FLOAT, GREEDY, strict=True)
        return Settings(
            *(
                jnp.where(samples, bits.view(jnp.float32) if is_float else bits, cheapest)
                for bits, is_float, cheapest in columns
            )
        )


def pack_admissions(admissions: list[Admission], num_slots: int) -> np.ndarray:
    packed = np.full((num_slots, ADMISSION_WIDTH), num_slots, np.int32)
    for row, (slot, num_computed, _, rope_scale, settings, _) in enumerate(admissions):
        assert settings
        _ADMISSION.pack_into(
            packed.data, row * _ADMISSION.size, slot, num_computed, rope_scale, *settings
        )
    return packed


def token_entries(admissions: list[Admission], *, for_drafts: bool) -> np.ndarray:
    """The history that these sequences need. Only constraints and drafters look at what is already
    computed."""
    entries = []
    for slot, num_computed, tokens, *_, constraints in admissions:
        first = num_computed if constraints is None and not for_drafts else 0
        own = np.empty((len(tokens) - first, 3), np.int32)
        own[:, 0], own[:, 1], own[:, 2] = slot, np.arange(first, len(tokens)), tokens[first:]
        entries.append(own)
    return np.concatenate(entries)


def page_entries(runs: list[PageRun], max_pages: int) -> np.ndarray:
    sizes = np.array([len(run.pages) for run in runs])
    slot, group, first_index = np.array([run[:3] for run in runs]).T
    first_column = group * max_pages + first_index - (np.cumsum(sizes) - sizes)
    column = np.repeat(first_column, sizes) + np.arange(sizes.sum())
    page = np.fromiter(chain.from_iterable(run.pages for run in runs), np.int32)
    return np.column_stack([np.repeat(slot, sizes), column, page])


def admit(state: SlotState, packed: Int32[Array, "slots width"]) -> SlotState:
    slot, num_computed, rope_scale = packed[:, :3].T

    def put(table: Array, rows: Array | int) -> Array:
        return table.at[slot].set(rows, mode="drop")

    return state._replace(
        num_computed=put(state.num_computed, num_computed),
        rope_scale=put(state.rope_scale, rope_scale.view(jnp.float32)),
        settings=put(state.settings, packed[:, 3:]),
        page_table=put(state.page_table, 0),
        draft_memory=jax.tree.map(lambda x: put(x, jnp.zeros((), x.dtype)), state.draft_memory),
    )


def write_entries(
    table: Int32[Array, "slots width"], entries: Int32[Array, "entries 3"]
) -> Int32[Array, "slots width"]:
    """Each entry is a slot, a column and a value."""
    slot, column, value = entries.T
    return table.at[slot, column].set(value, mode="drop")


def install_constraints(
    state: SlotState, place: Int32[Array, "3"], constraints: Constraints
) -> SlotState:
    """`place` is the slot, the length of its history, and that of its prompt."""
    slot, length, prompt_len = place
    counts = count_tokens(state.history[slot], length, prompt_len, state.token_counts.shape[1])
    return state._replace(
        token_counts=state.token_counts.at[slot].set(counts),
        constraints=jax.tree.map(
            lambda table, row: table.at[slot].set(row), state.constraints, constraints
        ),
    )
