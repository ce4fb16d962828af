"""Gathers the scheduler's decisions for one step, and flattens them into a `SchedulerOutput`."""

import numpy as np

from jaxmind.request import EmbedSpan, clip_spans
from jaxmind.scheduling.sequence import Sequence
from jaxmind.scheduling.sharing import SharingPlanner
from jaxmind.scheduling.slot_table import NO_LOGPROBS, SlotTable
from jaxmind.scheduling.step import (
    Admission,
    OutputRange,
    PageCopy,
    PageRun,
    SchedulerOutput,
    StateCopies,
)


class StepBuilder:
    """The rows must have been reserved in the slot table, but not yet their burst."""

    def __init__(self, running: SlotTable, slots: np.ndarray, num_tokens: np.ndarray) -> None:
        self.slots, self._num_tokens, self._running = slots, num_tokens, running
        self.admissions: list[Admission] = []
        self.copies_before: list[PageCopy] = []
        self.copies_after: list[PageCopy] = []
        self.state_copies: StateCopies | None = None
        self.burst_samples: np.ndarray | None = None  # In a burst, the most for each row.
        self.speculates = False
        self._added_rows: list[tuple[int, int]] = []

    def __len__(self) -> int:
        return len(self.slots) + len(self._added_rows)

    def admit(self, seq: Sequence, num_computed: int) -> None:
        sampling = seq.rope_scale, seq.settings, seq.constraints
        self.admissions.append(Admission(seq.slot, num_computed, list(seq.tokens), *sampling))

    def add_row(self, slot: int, num_tokens: int) -> None:
        self._added_rows.append((slot, num_tokens))

    def finish_rows(self) -> bool:
        """Returns whether every row only decodes: a token goes in, and a token comes out."""
        running = self._running
        if self._added_rows:
            slots, num_tokens = np.array(self._added_rows).T
            self.slots = np.concatenate([self.slots, slots])
            self._num_tokens = np.concatenate([self._num_tokens, num_tokens])
            self._added_rows = []
        slots = self.slots
        self._starts = running.num_reserved[slots] - self._num_tokens
        self._samples = running.num_in_flight[slots] > 0  # A row that has caught up stays so.
        self._special_rows = np.flatnonzero(self._starts < running.plain_from[slots])
        self._guided_rows = np.flatnonzero(running.is_guided[slots] & self._samples)
        is_plain = not (len(self._special_rows) or len(self._guided_rows))
        return is_plain and bool(self._samples.all()) and self._num_tokens.max() == 1

    def build(self, new_pages: list[PageRun], planner: SharingPlanner | None) -> SchedulerOutput:
        running, slots, num_tokens = self._running, self.slots, self._num_tokens
        input_embeds, output_ranges = [], []
        offsets = np.cumsum(num_tokens) - num_tokens
        for row in self._special_rows.tolist():
            seq, start, offset = running[slots[row]], int(self._starts[row]), int(offsets[row])
            end = start + int(num_tokens[row])
            for span in clip_spans(seq.request.input_embeds, start, end):
                input_embeds.append(EmbedSpan(offset + span.start - start, span.rows))
            output_ranges += _output_ranges(seq, start, end, offset)
        num_logprobs = int(running.num_logprobs[slots[self._samples]].max(initial=NO_LOGPROBS))
        burst_samples = self.burst_samples
        if self.speculates:  # A plan names tokens, and only the device knows where drafts go.
            planner = None
        return SchedulerOutput(
            seq_ids=running.seq_id[slots],
            slots=slots,
            num_tokens=num_tokens,
            max_samples=self._samples.astype(np.int64) if burst_samples is None else burst_samples,
            guided_rows=self._guided_rows,
            watched_rows=np.flatnonzero(running.is_watched[slots]),
            is_burst=burst_samples is not None,
            has_prefill=bool(((num_tokens > 1) | (self._starts < running.prompt_len[slots])).any()),
            num_logprobs=None if num_logprobs == NO_LOGPROBS else num_logprobs,
            admissions=self.admissions,
            new_pages=new_pages,
            copies_before=self.copies_before,
            copies_after=self.copies_after,
            input_embeds=input_embeds,
            output_ranges=output_ranges,
            shared=planner.plan(slots, self._starts, num_tokens) if planner else None,
            state_copies=self.state_copies,
            speculates=self.speculates,
        )


def _output_ranges(seq: Sequence, start: int, end: int, offset: int) -> list[OutputRange]:
    """What is missing of the positions from `start`, which has this offset among the tokens."""
    request, ranges = seq.request, []
    for kind, first_missing in seq.missing_outputs.items():
        is_scored = kind == "logprobs"
        first = max(start, first_missing)
        last = min(end, request.scored_positions.stop) if is_scored else end
        if first < last:
            targets = request.targets(first, last) if is_scored else []
            place = first, offset + first - start, last - first
            ranges.append(
                OutputRange(seq.id, kind, *place, targets, request.params.prompt_logprobs or 0)
            )
    return ranges
