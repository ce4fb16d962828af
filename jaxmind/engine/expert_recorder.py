"""Gives each sequence the experts that its tokens went to.

A step reports those of the tokens that it computes. The others, of a prefix hit, a fork or a
session, come from a table on the host that has an entry for each cell of the KV pool. It follows
the device's page tables and copies, step by step, so it always describes the KV that is there.
"""

from collections import deque
from collections.abc import Mapping

import numpy as np

from jaxmind.runtime.runner import InFlight
from jaxmind.scheduling.limits import Limits
from jaxmind.scheduling.sequence import Sequence
from jaxmind.scheduling.step import PageCopy, SchedulerOutput


class ExpertRecorder:
    def __init__(self, limits: Limits, max_pages: int, row_shape: tuple[int, int]) -> None:
        # Only a full group holds all of a sequence's pages. Without one, there is nothing to keep:
        # a sequence then takes no hit beyond the first position that it reports.
        self._group = next(iter(limits.full_groups), None)
        pages = 0 if self._group is None else limits.pages + 1
        self._by_page = np.zeros((pages, limits.page_size, *row_shape), np.int16)
        self._page_table = np.zeros((limits.slots, max_pages), np.int32)
        self._num_computed = np.zeros(limits.slots, np.int64)
        self._unread: deque[InFlight] = deque()

    def expect(self, flight: InFlight) -> None:
        """The device has been given this step."""
        assert flight.experts is not None
        flight.experts.copy_to_host_async()
        self._unread.append(flight)

    def read(self, step: SchedulerOutput, seqs: Mapping[int, Sequence]) -> None:
        """Also reads earlier steps that were dropped as surplus, since their pages stay cached."""
        oldest = None
        while oldest is not step:
            self._follow(flight := self._unread.popleft(), seqs)
            oldest = flight.step

    def restart(self) -> None:
        """All KV has been forgotten, and so have the steps in flight."""
        self._unread.clear()

    def _follow(self, flight: InFlight, seqs: Mapping[int, Sequence]) -> None:
        step, experts = flight.step, np.asarray(flight.experts)
        for admission in step.admissions:
            self._num_computed[admission.slot] = admission.num_computed
        starts, sizes = self._num_computed[step.slots], step.num_tokens
        if step.is_burst and flight.samples:  # As the device counts, even past a stop.
            sizes = np.asarray(flight.samples.counts_and_tokens)[: len(sizes), 0]
            experts = experts[: len(sizes)][np.arange(experts.shape[1]) < sizes[:, None]]
        self._num_computed[step.slots] += sizes
        offsets = np.cumsum(sizes) - sizes

        if self._group is not None:
            for slot, group, first, pages in step.new_pages:
                if group == self._group:
                    self._page_table[slot, first : first + len(pages)] = pages
            self._copy(step.copies_before)
            positions = np.repeat(starts - offsets, sizes) + np.arange(sizes.sum())
            cells = self._cells(np.repeat(step.slots, sizes), positions)
            self._by_page[cells] = experts[: len(positions)]

        if step.speculates:  # From a failed sample on, the sequence is computed again.
            sizes = flight.read().counts
        columns = step.seq_ids, step.slots, starts, offsets, sizes
        for seq_id, slot, start, offset, size in zip(*(x.tolist() for x in columns), strict=True):
            if (seq := seqs.get(seq_id)) and (log := seq.routed_experts) and not seq.drops_samples:
                # A recomputation leaves a position the experts that it had first.
                end = log.first + len(log.rows)
                if end < start:
                    log.extend(self._by_page[self._cells(slot, np.arange(end, start))])
                log.extend(experts[offset + max(end - start, 0) : offset + size])

        if self._group is not None:
            self._copy(step.copies_after)

    def _cells(self, slots: int | np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, ...]:
        index, offset = np.divmod(positions, self._by_page.shape[1])
        return self._page_table[slots, index], offset

    def _copy(self, pairs: list[PageCopy]) -> None:
        for source, target in pairs:
            self._by_page[target] = self._by_page[source]
