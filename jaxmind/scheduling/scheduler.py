"""Continuous batching under one token budget.

Decoding, chunked prefill, prefix hits, session turns and recomputation are one thing: a sequence
catching up on tokens not computed yet. Running sequences go first, oldest first, then admission.

The device runs steps in order. So a page counts as written once its step is scheduled, and
can change hands while an earlier step is still in flight.

With a sliding window, a prompt takes its pages chunk by chunk, and gives some back after each.
Admission leaves alone the pages that running sequences are still owed.
"""

from collections import OrderedDict
from itertools import islice

from jaxmind.scheduling.limits import Limits, capacity
from jaxmind.scheduling.pacing import Pacer
from jaxmind.scheduling.page_tables import PageTables, PrefixHit
from jaxmind.scheduling.sequence import ScheduledSeq, SchedulerOutput, Sequence


class Scheduler:
    def __init__(self, limits: Limits, pacer: Pacer | None = None) -> None:
        self.limits, self._pacer = limits, pacer
        self.preemptions = 0
        self.prefix_hit_tokens = 0
        self.clear()

    def clear(self) -> None:
        """Forget every sequence and page."""
        self._tables = PageTables(self.limits)
        self.pool = self._tables.pool
        self.running: dict[Sequence, None] = {}  # Oldest first.
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._free_slots = list(reversed(range(self.limits.slots)))
        self._by_shared_prefix: dict[object, dict[Sequence, None]] = {}  # The running ones.

    def add(self, seq: Sequence, *, first: bool = False) -> None:
        # The last token is sampled but never computed, so it needs no room.
        assert len(seq.tokens) <= seq.max_len - 1 <= capacity(self.limits)
        seq.computed = seq.pending = seq.published = 0
        seq.tables = []
        self.waiting[seq] = None
        self.waiting.move_to_end(seq, last=not first)

    def remove(self, seq: Sequence, *, tainted: bool = False) -> None:
        """End a sequence in any state. The pages of a `tainted` one are not kept for reuse."""
        if seq in self.running:
            self._tables.close(seq, tainted=tainted, session_kv=seq.keeps_session_kv)
            self._vacate(seq)
        self.waiting.pop(seq, None)

    def schedule(self) -> SchedulerOutput:
        """Plan the next step, once the last has been dispatched. It has no grants if nothing can
        run until results arrive."""
        self._tables.slide(self.running)
        step, preemptions = SchedulerOutput(), self.preemptions
        budget, page_size = self._budget(), self.limits.page_size
        for seq in list(self.running):
            if not (budget and seq.tables):  # Preempted, as are all later ones.
                break
            length = seq.length
            if length >= seq.max_len:
                continue
            if length <= len(seq.tables[0]) * page_size:
                budget -= self._grant(step, seq, length, budget)
            elif length == seq.computed + 1 and self._tables.spare_columns:  # Common, so direct.
                self._tables.grow(seq, 1)
                budget -= self._grant(step, seq, length, budget)
            elif self._make_room(step, seq):
                budget -= self._grow_and_grant(step, seq, budget)
        if self.preemptions == preemptions:  # Otherwise there is no room.
            self._admit_waiting(step, budget)
        step.only_decodes = all(grant.only_decodes for grant in step.grants)
        if step.grants and step.only_decodes:
            self._extend_to_burst(step.grants)
        return step

    def _budget(self) -> int:
        if self._pacer is None:
            return self.limits.tokens
        next_up = islice(self.waiting, len(self._free_slots))
        backlogs = [seq.length - seq.computed for seq in self.running]
        backlogs += [
            max(1, seq.length - (seq.session_kv.length if seq.session_kv else 0)) for seq in next_up
        ]
        return min(self._pacer.budget(backlogs), self.limits.tokens)

    def _grant(self, step: SchedulerOutput, seq: Sequence, length: int, budget: int) -> int:
        start = seq.computed
        draws = 1 if length - start <= budget else 0
        seq.computed = end = length if draws else start + budget
        seq.pending += draws
        step.grants.append(ScheduledSeq(seq, start, end - start, draws))
        if end // self.limits.page_size > seq.published:
            self._tables.publish(seq)
        return end - start

    def _grow_and_grant(self, step: SchedulerOutput, seq: Sequence, budget: int) -> int:
        """Grant what the pool has pages for. A chunk that is cut short spends the whole budget,
        so that nothing newer overtakes it."""
        length, tables = seq.length, self._tables
        end = min(length, seq.computed + budget)
        if seq.computed < seq.shared_prefix_len <= end and self._crowds_out_forks(seq, end):
            end = seq.shared_prefix_len - 1
        tables.grow(seq, min(tables.missing_columns(seq, end), tables.spare_columns))
        end = min(end, len(seq.tables[0]) * self.limits.page_size)
        size = self._grant(step, seq, length, end - seq.computed)
        return size if end == length else budget

    def _crowds_out_forks(self, seq: Sequence, end: int) -> bool:
        """Twins must fork in the step that completes the stem, before the window moves on. If pages
        are scarce, that step had better not also hold a long chunk's."""
        limits, next_up = self.limits, next(iter(self.waiting), None)
        spare = self._tables.spare_columns - self._tables.missing_columns(seq, end)
        return (
            next_up is not None
            and next_up.shared_prefix_key == seq.shared_prefix_key
            and limits.first_visible(seq.shared_prefix_len - 1) > seq.num_evicted_pages
            and spare < limits.slots  # Each sequence may want one more column.
        )

    def _admit_waiting(self, step: SchedulerOutput, budget: int) -> None:
        """In order of arrival. A fork takes no budget, but needs a step for its copy to follow."""
        if not (self.waiting and self._free_slots):
            return
        tables = self._tables
        owed = sum(map(tables.owed, self.running)) if self.limits.window else 0
        while self.waiting and self._free_slots:
            seq = next(iter(self.waiting))
            if seq.pending:  # A preempted sequence resumes from tokens that the host knows.
                return
            parent = self._parent(seq) if step.grants else None
            if not (parent or budget):
                return
            hit = (
                PrefixHit(parent.tables, seq.shared_prefix_len - 1)
                if parent
                else tables.best_hit(seq)
            )
            if tables.cost(seq, hit) + owed > self.pool.available:
                return
            self._seat(step, seq, hit)
            if parent:
                step.copies_after += tables.open(seq, hit)
            else:
                step.copies_before += tables.open(seq, hit)
                budget -= self._grow_and_grant(step, seq, budget)
            owed += tables.owed(seq)

    def _extend_to_burst(self, grants: list[ScheduledSeq]) -> None:
        """When every row decodes and pages are to spare, sample several tokens in one dispatch."""
        burst, page_size = self.limits.burst(len(grants)), self.limits.page_size
        if burst == 1:
            return
        # A sequence's last token is sampled but never computed.
        ends = {
            seq: start + burst if start + burst < seq.max_len else seq.max_len - 1  # Beats min().
            for seq, start, _, _ in grants
        }
        missing = {
            seq: self._tables.missing_columns(seq, end)
            for seq, end in ends.items()
            if end > len(seq.tables[0]) * page_size
        }
        # A burst always takes its full time, so some row must have a use for all of it.
        if sum(missing.values()) > self._tables.spare_columns or all(
            ends[seq] < start + burst for seq, start, _, _ in grants
        ):
            return
        for seq, columns in missing.items():
            self._tables.grow(seq, columns)
        for i, (seq, end) in enumerate(ends.items()):
            start = seq.computed - 1
            seq.pending += end - seq.computed
            seq.computed = end
            grants[i] = ScheduledSeq(seq, start, 1, end - start)

    def _make_room(self, step: SchedulerOutput, seq: Sequence) -> bool:
        """Find pages for one more token, preempting the newest sequences. False if `seq` has to
        sit this step out."""
        missing = self._tables.missing_columns(seq, seq.computed + 1)
        while missing > self._tables.spare_columns:
            if self.limits.window and any(grant.size > 1 for grant in step.grants):
                return False  # That chunk is about to give pages back.
            victim = next(reversed(self.running))
            self._tables.close(victim)
            self._vacate(victim)
            self.waiting[victim] = None
            self.waiting.move_to_end(victim, last=False)
            self.preemptions += 1
            if victim is seq:
                return False
        return True

    def _parent(self, seq: Sequence) -> Sequence | None:
        """A running sequence that has computed the same stem and still holds what its last token
        sees, if `seq` may borrow all of it."""
        if not 0 < seq.num_cacheable == seq.shared_prefix_len - 1:
            return None
        visible = self.limits.first_visible(seq.num_cacheable)
        for duplicate in self._by_shared_prefix.get(seq.shared_prefix_key, ()):
            if (
                duplicate.computed >= duplicate.shared_prefix_len
                and duplicate.num_evicted_pages <= visible
            ):
                return duplicate
        return None

    def _seat(self, step: SchedulerOutput, seq: Sequence, hit: PrefixHit) -> None:
        del self.waiting[seq]
        seq.slot = self._free_slots.pop()
        self.running[seq] = None
        self._by_shared_prefix.setdefault(seq.shared_prefix_key, {})[seq] = None
        self.prefix_hit_tokens += hit.length
        step.admitted.append(seq)

    def _vacate(self, seq: Sequence) -> None:
        self._free_slots.append(seq.slot)
        del self.running[seq], self._by_shared_prefix[seq.shared_prefix_key][seq]
        if not self._by_shared_prefix[seq.shared_prefix_key]:
            del self._by_shared_prefix[seq.shared_prefix_key]
