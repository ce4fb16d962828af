"""Page tables for a model with recurrent layers, whose sequences also hold a state each.

A prefix hit needs both the KV of its tokens and a snapshot of the state after them. Snapshots are
copied from running sequences: where their prompts pause for one, and once in each block of output.
With speculation, the host learns how many tokens such a copy has taken in only when it reads the
step. Until then the copy hangs on no page, so nothing can start from it.
"""

from collections.abc import Container, Hashable, Iterable
from typing import NamedTuple

import numpy as np

from jaxmind.scheduling.limits import SPARE_STATES, Limits
from jaxmind.scheduling.page_tables import PageTables, PrefixHit
from jaxmind.scheduling.sequence import Sequence
from jaxmind.scheduling.slot_table import SlotTable
from jaxmind.scheduling.snapshot_plan import plan_snapshots
from jaxmind.scheduling.state_pool import Snapshot, StatePool
from jaxmind.scheduling.step import PageCopy, PageRun, SchedulerOutput, StateCopies


class _Pause(NamedTuple):
    key: Hashable  # In the prefix index, of the page that the snapshot ends in.
    is_awaited: bool


class _Unconfirmed(NamedTuple):
    """A copy of a sequence's state, whose length is not known yet. It is indexed by `run_key`."""

    step: StateCopies  # Identifies the step that makes it.
    row: int


class HybridTables(PageTables):
    def __init__(self, limits: Limits, running: SlotTable) -> None:
        super().__init__(limits, running)
        self.states = StatePool(limits)
        self._block_size = limits.page_size * limits.pages_per_block
        self._entries = np.zeros(limits.slots, np.int64)
        self._next_block = np.zeros(limits.slots, np.int64)  # Where output is next snapshotted.
        self._planned: dict[Sequence, dict[int, _Pause]] = {}  # Yet to be reached, by length.
        self._unconfirmed: dict[Sequence, _Unconfirmed] = {}
        self._copies = StateCopies([], [])
        # What the copies after this step touch must not go to a sequence that the step computes.
        self._pinned: list[int] = []

    # Finding states that are already computed.

    def _find(self, keys: Iterable[Hashable], longest: int) -> PrefixHit:
        return self._with_state(super()._find(keys, longest))

    def fork(self, parent: Sequence, length: int) -> PrefixHit | None:
        hit = self._with_state(PrefixHit(parent.page_table, length))
        return hit if hit.length == length else None

    def _with_state(self, hit: PrefixHit) -> PrefixHit:
        length, entry = self.states.latest(hit.page_table[0], hit.length)
        return PrefixHit(hit.page_table, length, entry in self._pinned, entry, hit.length)

    def must_wait(self, seq: Sequence, hit: PrefixHit) -> bool:
        """For an entry that this step has pinned, or for a longer snapshot that is on its way."""
        if self.states.available <= SPARE_STATES:
            return True
        size, useful = self.limits.page_size, set[Hashable]()
        if hit.length < seq.num_cacheable == seq.shared_prefix_len - 1:
            useful.add(self._key(seq, seq.num_cacheable))
        if self._is_cacheable(seq):
            useful.update(seq.page_keys(seq.num_cacheable // size, size)[hit.length // size :])
        return any(key in useful for plan in self._planned.values() for key, _ in plan.values())

    # Taking and leaving entries.

    def open(self, seq: Sequence, hit: PrefixHit) -> list[PageCopy]:
        if hit.state:  # First, or the allocations below could evict it.
            self.states.share([hit.state])
            self.states.favour(hit.state)
        page_copies = super().open(seq, hit)
        self._entries[seq.slot] = entry = self.states.take()
        self._new_pages.append(PageRun(seq.slot, len(self._groups), 0, [entry]))
        self._next_block[seq.slot] = self._block_after(len(seq.tokens))
        if hit.state:
            self._restore(seq, hit, entry)
        return page_copies

    def _restore(self, seq: Sequence, hit: PrefixHit, entry: int) -> None:
        # A partial page has been copied, and the copy may outlive it.
        self.states.attach(Snapshot(hit.length, hit.state), self._page_of(seq, hit.length))
        if hit.follows_step:
            self._copies.after.append((hit.state, entry))
            self._pinned.append(hit.state)
        else:
            self._copies.before.append((hit.state, entry))
            self.states.release([hit.state])

    def _append(self, seq: Sequence, pages: list[int]) -> None:
        self.states.detach(pages)  # They hold other tokens from now on.
        super()._append(seq, pages)

    def close(self, seq: Sequence, *, tainted: bool = False, for_session: bool = False) -> None:
        pages, pool = seq.page_table[0], self.pool
        super().close(seq, tainted=tainted, for_session=for_session)
        self.states.detach(p for p in pages if p not in pool.cached and p not in pool.holders)
        self.states.release([int(self._entries[seq.slot])])
        self._planned.pop(seq, None)
        if self._unconfirmed.pop(seq, None):
            self.states.forget([seq.run_key])

    def _context_len(self, seq: Sequence) -> int | None:
        """Samples that come later need the page of their fork's snapshot, so any prompt counts."""
        return seq.shared_prefix_len

    # Taking snapshots.

    def plan_pauses(self, seq: Sequence, hit: PrefixHit, waiting: Iterable[Sequence]) -> None:
        plan = plan_snapshots(seq, waiting, self.limits, start=hit.length, cached=hit.kv_length)
        if plan:
            self._planned[seq] = {at: _Pause(self._key(seq, at), plan[at]) for at in plan}

    def next_pause(self, seq: Sequence) -> int:
        return min(plan) if (plan := self._planned.get(seq)) else super().next_pause(seq)

    def snapshot_paused(self, seqs: Iterable[Sequence] | None = None) -> None:
        for seq in list(self._planned if seqs is None else seqs):
            length = int(self._running.num_reserved[seq.slot])
            if length in (plan := self._planned.get(seq, {})):
                # KV that lacked a state is computed again, but the index names its first pages.
                key, is_awaited = plan.pop(length)
                indexed_page = self.pool.find((0, key)) if self._is_cacheable(seq) else 0
                self._snapshot(seq, length, indexed_page, is_awaited=is_awaited)
                if not plan:
                    del self._planned[seq]

    def finish_step(self, slots: np.ndarray) -> StateCopies:
        running, speculates = self._running, self.limits.speculation is not None
        # Drafts may all be rejected, so then only the lower bound shows that a block is complete.
        lengths = (running.num_confirmed if speculates else running.num_reserved)[slots]
        for row in np.flatnonzero(lengths >= self._next_block[slots]).tolist():
            seq, length = running[slots[row]], int(lengths[row])
            self._next_block[seq.slot] = self._block_after(length)
            if not (self._is_cacheable(seq) or seq.request.keeps_session_kv):
                continue
            if not speculates:
                self._snapshot_output(seq, length)
            elif seq not in self._unconfirmed and (entry := self._copy_state(seq)):
                self.states.publish(entry, seq.run_key)
                self._unconfirmed[seq] = _Unconfirmed(self._copies, row)
        self.states.release(self._pinned)
        copies, self._copies, self._pinned = self._copies, StateCopies([], []), []
        return copies

    def confirm_snapshots(self, step: SchedulerOutput, ended_rows: Container[int]) -> None:
        for seq, (copies, row) in list(self._unconfirmed.items()):
            # A row that ends may have computed more than it keeps. `close` drops its copy.
            if copies is not step.state_copies or row in ended_rows:
                continue
            length = int(self._running.num_known[seq.slot]) - 1  # All but the last sample.
            self._next_block[seq.slot] = self._block_after(length)
            if entry := self.states.find(seq.run_key):  # It may have been evicted meanwhile.
                self._keep_latest_output(seq, length)
                self.states.attach(Snapshot(length, entry), self._page_of(seq, length))
            self.states.forget([seq.run_key])
            del self._unconfirmed[seq]

    def _keep_latest_output(self, seq: Sequence, length: int) -> None:
        """Drop the output's snapshots before the last one in a full page. A speculative step can
        be longer than a block, so that one may lie several blocks before `length`."""
        limits, pages = self.limits, seq.page_table[0]
        latest = self.states.latest(pages, (length - 1) // limits.page_size * limits.page_size)
        end = max(limits.pages_for(latest.length) - 1, 0)
        self.states.detach(pages[limits.pages_for(len(seq.request.prompt)) : end])

    def _snapshot_output(self, seq: Sequence, length: int) -> None:
        """Stops are seen late, so the newest may lie past the end. The one before it stays too."""
        limits = self.limits
        end = (length // self._block_size - 1) * limits.pages_per_block - 1
        first = max(end - limits.pages_per_block, limits.pages_for(len(seq.request.prompt)))
        self.states.detach(seq.page_table[0][first : max(end, 0)])
        self._snapshot(seq, length)

    def _snapshot(
        self, seq: Sequence, length: int, indexed_page: int = 0, *, is_awaited: bool = False
    ) -> None:
        if entry := self._copy_state(seq, is_awaited=is_awaited):
            for page in {self._page_of(seq, length), indexed_page} - {0}:
                self.states.attach(Snapshot(length, entry), page)

    def _copy_state(self, seq: Sequence, *, is_awaited: bool = False) -> int:
        """After this step. Returns the copy's entry, or 0 if none is to be had."""
        if not (self.states.available if is_awaited else self.states.has_unused):
            return 0
        entry = self.states.take()
        if is_awaited:
            self.states.favour(entry)
        self._pinned.append(entry)
        self._copies.after.append((int(self._entries[seq.slot]), entry))
        return entry

    def _key(self, seq: Sequence, length: int) -> Hashable:
        """That of the page in which a planned snapshot ends. Only a fork's ends within one."""
        size = self.limits.page_size
        if length % size or not self._is_cacheable(seq):
            return seq.shared_prefix_key
        return seq.page_keys(length // size, size)[-1]

    def _page_of(self, seq: Sequence, length: int) -> int:
        return seq.page_table[0][(length - 1) // self.limits.page_size]

    def _block_after(self, length: int) -> int:
        return (length // self._block_size + 1) * self._block_size
