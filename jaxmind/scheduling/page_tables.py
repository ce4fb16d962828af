"""Which pages each running sequence holds, and the keys under which others find them again.

A sequence's page table (vLLM's block table) has a row for each cache group, all of one length. It
holds every page that the table names. In a sliding group, the entries that have left the window
name page 0.
"""

import sys
from collections.abc import Container, Hashable, Iterable
from itertools import chain, islice, takewhile
from typing import NamedTuple

import numpy as np

from jaxmind.request import SessionKV
from jaxmind.scheduling.block_pool import BlockPool
from jaxmind.scheduling.limits import Limits
from jaxmind.scheduling.sequence import Sequence
from jaxmind.scheduling.slot_table import Slots, SlotTable
from jaxmind.scheduling.step import PageCopy, PageRun, SchedulerOutput, StateCopies


class PrefixHit(NamedTuple):
    """Pages that already hold all that a query at position `length` sees before itself."""

    page_table: list[list[int]]
    length: int
    follows_step: bool = False  # Whether the sequence joins only after the step that is planned.
    state: int = 0  # The entry of a recurrent state after `length` tokens,
    kv_length: int = 0  # and how far the KV alone would have reached.


class PageTables:
    def __init__(self, limits: Limits, running: SlotTable) -> None:
        self.limits, self.pool, self._running = limits, BlockPool(limits.pages), running
        self._groups = range(len(limits.windows))
        self._new_pages: list[PageRun] = []

    def take_new_pages(self) -> list[PageRun]:
        """The entries that the device's tables still lack."""
        entries, self._new_pages = self._new_pages, []
        return entries

    # Finding pages that are already computed.

    def best_hit(self, seq: Sequence) -> PrefixHit:
        """What is left of the session's last turn, or a cached prefix if that is longer."""
        hit, session = self._cached_prefix(seq), seq.session_kv
        if session and session.rope_scale == seq.rope_scale:
            turn = self._find(session.keys, min(session.length, seq.num_cacheable))
            if turn.length > hit.length:
                return turn
        return hit

    def fork(self, parent: Sequence, length: int) -> PrefixHit | None:
        """None unless the parent has computed the prefix that it shares with its duplicates, and
        still holds the pages that the last token of that prefix sees."""
        running = self._running
        has_prefix = running.num_confirmed[parent.slot] > length
        has_pages = running.num_evicted_pages[parent.slot] <= self.limits.first_visible(length)
        return PrefixHit(parent.page_table, length) if has_prefix and has_pages else None

    def _cached_prefix(self, seq: Sequence) -> PrefixHit:
        size = self.limits.page_size
        length = seq.num_cacheable if self._is_cacheable(seq) else 0
        whole = length // size
        if length != seq.shared_prefix_len - 1:  # No other partial page is ever indexed.
            length = whole * size
        keys = [*seq.page_keys(whole, size), seq.shared_prefix_key]
        return self._find(((group, key) for key in keys for group in self._groups), length)

    def _find(self, keys: Iterable[Hashable], longest: int) -> PrefixHit:
        """`keys` go by position, then by group. A gap in a full group ends the search. One in a
        sliding group matters only until it has left the window."""
        limits, pages = self.limits, map(self.pool.find, keys)
        if limits.windows == (None,):  # The usual case, without a Python loop for each page.
            row = list(takewhile(bool, islice(pages, limits.pages_for(longest))))
            return PrefixHit([row], min(len(row) * limits.page_size, longest))
        table: list[list[int]] = [[] for _ in self._groups]
        length = unbroken_from = 0
        for index in range(limits.pages_for(longest)):
            end = min((index + 1) * limits.page_size, longest)
            for row, window in zip(table, limits.windows, strict=True):
                row.append(page := next(pages))
                if not page:
                    if not window:
                        return PrefixHit(table, length)
                    unbroken_from = index + 1
            if unbroken_from <= min(index, limits.first_visible(end)):
                length = end
        return PrefixHit(table, length)

    # Taking pages.

    def cost(self, seq: Sequence, hit: PrefixHit) -> int:
        """The available pages that `seq` needs to get from `hit` through its known tokens."""
        limits, needed = self.limits, self.limits.pages_for(len(seq.tokens))
        shared = self._whole_pages(hit)
        revived = sum(len(self.pool.cached.keys() & row) for row in shared)
        fresh = limits.pages_to_compute(needed - len(shared[0]))
        # Revived pages come back as they leave the window, so never more than with no hit.
        return min(revived + fresh, limits.pages_to_compute(needed))

    def owed(self, slots: Slots) -> int:
        """The further pages that running sequences need to catch up and to keep their windows
        moving. Those of a prefix hit are no help, since others may hold on to them."""
        limits, running = self.limits, self._running
        if not limits.window:
            return 0  # They took them all at admission.
        hit = running.num_hit_pages[slots]
        taken = (running.num_pages[slots] - hit) * len(self._groups)
        evicted = np.maximum(running.num_evicted_pages[slots] - hit, 0) * len(limits.sliding_groups)
        needed = limits.pages_to_compute(limits.pages_for(running.length(slots)) - hit)
        return int(np.maximum(needed - (taken - evicted), 0).sum())

    def open(self, seq: Sequence, hit: PrefixHit) -> list[PageCopy]:
        """Share the hit's whole pages. Its partial ones are copied, since `seq` will write them."""
        running, slot = self._running, seq.slot
        whole, rest = divmod(hit.length, self.limits.page_size)
        seq.page_table, seq.run_key = self._whole_pages(hit), object()
        running.num_pages[slot] = running.num_hit_pages[slot] = whole
        running.num_published_pages[slot] = whole
        running.num_evicted_pages[slot] = self.limits.first_visible(hit.length)
        self.pool.share(_held(seq))
        for group, row in enumerate(seq.page_table):
            first = int(running.num_evicted_pages[slot]) if self.limits.windows[group] else 0
            if pages := row[first:]:
                self._new_pages.append(PageRun(slot, group, first, pages))
        copies = self._copy(seq, [row[whole] for row in hit.page_table]) if rest else []
        if not self.limits.window:  # No page will come back, so there is no gain in waiting.
            self.grow(seq, self.missing(seq, len(seq.tokens)))
        return copies

    @property
    def spare(self) -> int:
        """The pages available for each group."""
        return self.pool.available // len(self._groups)

    def missing(self, seq: Sequence, positions: int) -> int:
        """The pages that each group lacks to hold so many positions."""
        return self.limits.pages_for(positions) - len(seq.page_table[0])

    def grow(self, seq: Sequence, pages_per_group: int) -> None:
        """While pages are plentiful, a sequence takes a block's worth, and so comes less often."""
        limits = self.limits
        if pages_per_group <= 0:
            return
        if not limits.window and self.spare >= 2 * limits.pages_per_block * len(self._running):
            useful = min(limits.pages_per_block, self.missing(seq, seq.pause_len - 1))
            pages_per_group = max(pages_per_group, useful)
        self._append(seq, self.pool.allocate(pages_per_group * len(self._groups)))

    def _append(self, seq: Sequence, pages: list[int]) -> None:
        """`pages` go by position, then by group."""
        for group, row in enumerate(seq.page_table):
            own = pages[group :: len(self._groups)]
            self._new_pages.append(PageRun(seq.slot, group, len(row), own))
            row += own
        self._running.num_pages[seq.slot] = len(seq.page_table[0])

    def _whole_pages(self, hit: PrefixHit) -> list[list[int]]:
        whole, first = hit.length // self.limits.page_size, self.limits.first_visible(hit.length)
        return [
            [0] * first + row[first:whole] if window else row[:whole]
            for row, window in zip(hit.page_table, self.limits.windows, strict=True)
        ]

    def _copy(self, seq: Sequence, sources: list[int]) -> list[PageCopy]:
        # Allocating may evict a source. It then stays in its group, or another group's copy could
        # overwrite it before it is read. A later eviction is harmless: the copies come first.
        fresh = self.pool.allocate(len(sources))
        others = (page for page in fresh if page not in sources)
        targets = [source if source in fresh else next(others) for source in sources]
        self._append(seq, targets)
        return list(zip(sources, targets, strict=True))

    # Giving pages back.

    def slide(self) -> None:
        """Release what no later query sees. Every step so far must have been dispatched."""
        if not (window := self.limits.window):
            return
        running, slots = self._running, self._running.oldest_first
        first_visible = (running.num_confirmed[slots] - window + 1) // self.limits.page_size
        for row in np.flatnonzero(first_visible > running.num_evicted_pages[slots]).tolist():
            self._evict_before(running[slots[row]], int(first_visible[row]))

    def _evict_before(self, seq: Sequence, end: int) -> None:
        self.publish(seq)
        # In this order, so that the pool reuses the oldest first.
        for index in range(self._running.num_evicted_pages[seq.slot], end):
            if index == (seq.shared_prefix_len - 1) // self.limits.page_size:
                self._publish_context(seq)
            for group in self.limits.sliding_groups:
                page, seq.page_table[group][index] = seq.page_table[group][index], 0
                # Stops are seen late, so the turn may yet end within sight of this page.
                if seq.request.keeps_session_kv:
                    self.pool.publish(page, (seq.run_key, group, index))
                self.pool.release([page])
        self._running.num_evicted_pages[seq.slot] = end

    def close(self, seq: Sequence, *, tainted: bool = False, for_session: bool = False) -> None:
        """Release every page. They stay indexed unless `tainted`, also for a session if asked."""
        num_kept, num_evicted = 0, int(self._running.num_evicted_pages[seq.slot])
        if tainted:
            self._withdraw(seq, num_evicted)
        else:
            self.publish(seq)
            self._publish_context(seq)
            if for_session and not seq.has_stale_kv:
                num_kept = self._keep_session_kv(seq)
        if seq.request.keeps_session_kv:
            self.pool.forget(self._session_keys(seq, range(num_kept, num_evicted)))
        self.pool.release(_held(seq))
        seq.page_table = []

    # Indexing pages.

    def publish_full_pages(self, slots: np.ndarray) -> None:
        """`publish`, for those of these sequences that have filled another page of their prompt.
        Few come for the output of one that still runs, so that waits until it fills a block."""
        running, limits = self._running, self.limits
        published = running.num_published_pages[slots]
        in_prompt = published < running.prompt_len[slots] // limits.page_size
        num_new = running.num_reusable(slots) // limits.page_size - published
        for slot in slots[num_new >= np.where(in_prompt, 1, limits.pages_per_block)].tolist():
            self.publish(running[slot])

    def publish(self, seq: Sequence) -> None:
        """Index the pages that are full of computed tokens which the host knows."""
        running, size = self._running, self.limits.page_size
        num_full = self._num_reusable(seq) // size
        if self._is_cacheable(seq):
            first = int(running.num_published_pages[seq.slot])
            for index, key in enumerate(seq.page_keys(num_full, size)[first:], first):
                self._publish_at(seq, index, key)
        running.num_published_pages[seq.slot] = num_full

    def _publish_context(self, seq: Sequence) -> None:
        """Index the partial page that a context ends in, for continuations that come later."""
        if (length := self._context_len(seq)) and self._is_cacheable(seq):
            index, rest = divmod(length - 1, self.limits.page_size)
            if rest and self._num_reusable(seq) >= length:
                self._publish_at(seq, index, seq.shared_prefix_key)

    def _context_len(self, seq: Sequence) -> int | None:
        return seq.request.context_len

    def _publish_at(self, seq: Sequence, index: int, key: Hashable) -> None:
        for group, row in enumerate(seq.page_table):
            if row[index]:
                self.pool.publish(row[index], (group, key))

    def _keep_session_kv(self, seq: Sequence) -> int:
        """Index the pages under keys that only the session knows, in place of its earlier ones.
        Returns how many that is for each group."""
        length = self._num_reusable(seq)
        num_pages = self.limits.pages_for(length)
        keys = self._session_keys(seq, range(num_pages))
        for key in keys:
            _, group, index = key
            if page := seq.page_table[group][index]:
                self.pool.publish(page, key)
        self.pool.forget(seq.session_kv.keys if seq.session_kv else ())
        seq.session_kv = SessionKV(keys, length, seq.rope_scale, seq.adapter_key)
        return num_pages

    def _session_keys(self, seq: Sequence, indexes: range) -> tuple[tuple[Hashable, int, int], ...]:
        return tuple((seq.run_key, group, index) for index in indexes for group in self._groups)

    def _withdraw(self, seq: Sequence, num_evicted: int) -> None:
        """Take the pages out of the index. Those behind the window are known only by their keys."""
        self.pool.withdraw(_held(seq))
        if num_evicted:
            count = min(num_evicted, self._running.num_published_pages[seq.slot])
            keys = seq.page_keys(count, self.limits.page_size)
            for key in (seq.shared_prefix_key, *keys):
                self.pool.forget((group, key) for group in self.limits.sliding_groups)
            self.pool.forget(seq.session_kv.keys if seq.session_kv else ())

    def _num_reusable(self, seq: Sequence) -> int:
        return int(self._running.num_reusable(seq.slot))

    def _is_cacheable(self, seq: Sequence) -> bool:
        return self.limits.prefix_caching and seq.is_shareable and not seq.has_stale_kv

    # Recurrent state, which `HybridTables` adds.

    def must_wait(self, seq: Sequence, hit: PrefixHit) -> bool:
        return False

    def plan_pauses(self, seq: Sequence, hit: PrefixHit, waiting: Iterable[Sequence]) -> None:
        """Decide where the prompt of a sequence that has just been opened stops for a snapshot."""

    def next_pause(self, seq: Sequence) -> int:
        return sys.maxsize

    def snapshot_paused(self, seqs: Iterable[Sequence] | None = None) -> None:
        """Of these, or of all, snapshot those that the planned step brings to a pause."""

    def finish_step(self, slots: np.ndarray) -> StateCopies | None:
        """Once the rows of the step have reserved all their tokens."""
        return None

    def confirm_snapshots(self, step: SchedulerOutput, ended_rows: Container[int]) -> None:
        """Once the slot table has taken in the step's samples."""


def _held(seq: Sequence) -> list[int]:
    """In order of position, so that eviction shortens all groups alike."""
    return list(filter(None, chain.from_iterable(zip(*seq.page_table, strict=True))))
