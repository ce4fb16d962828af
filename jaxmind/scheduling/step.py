"""The two records that pass between the scheduler and the device.

They hold arrays and plain values, and name sequences by number, so they can be read by another
thread or sent to another host.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxmind.request import Adapter, EmbedSpan, OutputKind

if TYPE_CHECKING:
    from jaxmind.errors import RequestError
    from jaxmind.outputs import FinishReason
    from jaxmind.sampling.constraints import Constraints
    from jaxmind.sampling.logprobs import Logprobs
    from jaxmind.sampling.settings import Settings

PageCopy = tuple[int, int]  # From, to.


class StateCopies(NamedTuple):
    """Between entries of recurrent state: before a step and after it, each in order."""

    before: list[PageCopy]
    after: list[PageCopy]


class PageRun(NamedTuple):
    """Consecutive entries of a page table. One past the last group is the recurrent state's."""

    slot: int
    group: int
    first_index: int
    pages: list[int]


class Admission(NamedTuple):
    """All that the device has to know about a sequence that takes a slot."""

    slot: int
    num_computed: int
    tokens: list[int]
    rope_scale: float
    settings: "Settings[float] | None"
    constraints: "Constraints | None"


class OutputRange(NamedTuple):
    """Consecutive positions of one sequence for which an output is wanted."""

    seq_id: int
    kind: OutputKind
    start: int  # In the sequence.
    offset: int  # Among the step's tokens.
    size: int
    targets: list[int]  # For logprobs, the tokens to score,
    num_logprobs: int  # and the alternatives to report.


class SharingPlan(NamedTuple):
    """Tokens that attend together to keys which they share. The kernels' `SharedPrefixes` is this,
    padded, and explains the fields."""

    token: np.ndarray  # [tiles, tile_tokens]
    first_key: np.ndarray
    end_key: np.ndarray
    shared_len: np.ndarray  # [rows]
    places: np.ndarray  # [rows, max_parts]


class AdapterChanges(NamedTuple):
    loads: list[tuple[int, Adapter]]  # Adapters to write first, each with its place.
    places: np.ndarray  # For each slot, the place of its sequence's adapter.


class SchedulerOutput(NamedTuple):
    """One step. The arrays have an entry for each row of its batch."""

    seq_ids: np.ndarray
    slots: np.ndarray
    num_tokens: np.ndarray  # To compute, from the length that the device has for the slot.
    max_samples: np.ndarray  # 0 in the middle of a prompt; above 1 in a burst.
    guided_rows: np.ndarray  # These must wait for their grammars' masks before they sample.
    watched_rows: np.ndarray  # The output thread needs these rows' samples at once.
    is_burst: bool  # Whether tokens go in and come out and nothing else, for a whole burst.
    has_prefill: bool
    num_logprobs: int | None  # The most alternatives that a row wants; None if none wants logprobs.

    admissions: list[Admission]
    new_pages: list[PageRun]
    copies_before: list[PageCopy]  # In order.
    copies_after: list[PageCopy]
    input_embeds: list[EmbedSpan]  # Placed among the step's tokens.
    output_ranges: list[OutputRange]
    shared: SharingPlan | None = None
    adapters: AdapterChanges | None = None  # With admissions, if the engine takes adapters.
    state_copies: StateCopies | None = None
    speculates: bool = False  # Whether the burst verifies drafts. Its rows may then fall short.
    reviews: bool = False  # Whether to find, after a plain step, how drafts would have fared.
    draft_groups: np.ndarray | None = None  # For either: equal for slots with the same prompt.


class DraftTally(NamedTuple):
    """For each row of a step that speculates or reviews."""

    rounds: np.ndarray
    drafted: np.ndarray
    accepted: np.ndarray


class StepOutput(NamedTuple):
    """What a step yielded, on the host. The arrays have an entry for each row of its batch."""

    tokens: np.ndarray  # [rows, burst]
    counts: np.ndarray  # How many of the row's tokens are valid, at most its `max_samples`.
    failed: np.ndarray  # Whether no token could be sampled after those.
    weight_version: int
    logprobs: "Logprobs | None" = None  # [rows, burst, ...]
    prompt_outputs: tuple[tuple[OutputRange, "Logprobs | np.ndarray"], ...] = ()
    tally: DraftTally | None = None


class Finish(NamedTuple):
    reason: "FinishReason"
    error: "RequestError | None" = None
