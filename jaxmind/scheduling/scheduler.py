"""Continuous batching under one token budget.

Decoding, chunked prefill, prefix hits, session turns and recomputation are one thing: a sequence
catching up on tokens not computed yet. Running sequences go first, oldest first, then admission.

The device runs steps in order. So a page counts as written once its step is scheduled, and
can change hands while an earlier step is still in flight.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from jaxmind.scheduling.block_pool import BlockPool
from jaxmind.scheduling.pacing import Pacer
from jaxmind.scheduling.sequence import Grant, Memo, Sequence, Step


@dataclass(frozen=True)
class Limits:
    tokens: int  # In one step.
    slots: int
    pages: int
    page_size: int
    prefix_caching: bool = True
    burst: Callable[[int], int] = lambda rows: 1  # Tokens per row when all `rows` decode.


class _Loan(NamedTuple):
    """Pages that already hold a sequence's first `length` positions."""

    pages: list[int]
    length: int


class Scheduler:
    def __init__(self, limits: Limits, pacer: Pacer | None = None) -> None:
        assert limits.slots <= limits.tokens
        self.limits, self._pacer = limits, pacer
        self.preemptions = 0
        self.prefix_hit_tokens = 0
        self.clear()

    def clear(self) -> None:
        """Forget every sequence and page."""
        self.pool = BlockPool(self.limits.pages)
        self.running: dict[Sequence, None] = {}  # Oldest first.
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._free_slots = list(reversed(range(self.limits.slots)))
        self._by_stem: dict[object, dict[Sequence, None]] = {}  # The running ones.

    def add(self, seq: Sequence) -> None:
        # The last token is sampled but never computed, so it needs no room.
        assert len(seq.tokens) <= seq.max_len - 1 <= self.limits.pages * self.limits.page_size
        seq.computed = seq.pending = seq.published = 0
        seq.pages = []
        self.waiting[seq] = None

    def remove(self, seq: Sequence, *, tainted: bool = False) -> None:
        """End a sequence in any state. The pages of a `tainted` one are not kept for reuse."""
        if seq in self.running:
            if seq.leaves_memo and not tainted:
                self._leave_memo(seq)
            self._vacate(seq, tainted)
        self.waiting.pop(seq, None)

    def schedule(self) -> Step:
        """Plan the next step. It has no grants if nothing can run until results arrive."""
        step, preemptions = Step(), self.preemptions
        budget, page_size = self._budget(), self.limits.page_size
        for seq in list(self.running):
            if not budget or seq not in self.running:  # Preempted, as are all later ones.
                break
            length = seq.length
            if length < seq.max_len and (
                length <= len(seq.pages) * page_size or self._make_room(seq)
            ):
                budget -= self._grant(step, seq, length, budget)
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
        backlogs += [max(1, seq.length - (seq.memo.length if seq.memo else 0)) for seq in next_up]
        return min(self._pacer.budget(backlogs), self.limits.tokens)

    def _grant(self, step: Step, seq: Sequence, length: int, budget: int) -> int:
        start = seq.computed
        draws = 1 if length - start <= budget else 0
        seq.computed = end = length if draws else start + budget
        seq.pending += draws
        step.grants.append(Grant(seq, start, end - start, draws))
        if end // self.limits.page_size > seq.published:
            self._publish(seq)
        return end - start

    def _admit_waiting(self, step: Step, budget: int) -> None:
        """In order of arrival. A fork takes no budget, but needs a step for its copy to follow."""
        while self.waiting:
            seq = next(iter(self.waiting))
            if seq.pending:  # A preempted sequence resumes from tokens that the host knows.
                return
            if step.grants and (parent := self._parent(seq)):
                loan = _Loan(parent.pages, seq.stem_len - 1)
                if not self._admit(step, seq, loan, step.copies_after):
                    return
            elif budget and self._admit(step, seq, self._best_loan(seq), step.copies_before):
                budget -= self._grant(step, seq, seq.length, budget)
            else:
                return

    def _extend_to_burst(self, grants: list[Grant]) -> None:
        """When every row decodes and pages are to spare, sample several tokens in one dispatch."""
        burst, page_size = self.limits.burst(len(grants)), self.limits.page_size
        if burst == 1:
            return
        # A sequence's last token is sampled but never computed.
        ends = {seq: min(start + burst, seq.max_len - 1) for seq, start, _, _ in grants}
        missing = {
            seq: self._missing_pages(seq, end)
            for seq, end in ends.items()
            if end > len(seq.pages) * page_size
        }
        # A burst always takes its full time, so some row must have a use for all of it.
        if sum(missing.values()) > self.pool.available or all(
            ends[seq] < start + burst for seq, start, _, _ in grants
        ):
            return
        for seq, count in missing.items():
            seq.pages += self.pool.allocate(count)
        for i, (seq, end) in enumerate(ends.items()):
            start = seq.computed - 1
            seq.pending += end - seq.computed
            seq.computed = end
            grants[i] = Grant(seq, start, 1, end - start)

    def _make_room(self, seq: Sequence) -> bool:
        """Find pages for `seq`, preempting the newest sequences. False if that took `seq` too."""
        missing = self._missing_pages(seq, seq.length)
        while missing > self.pool.available:
            victim = next(reversed(self.running))
            self._vacate(victim)
            self.waiting[victim] = None
            self.waiting.move_to_end(victim, last=False)
            self.preemptions += 1
            if victim is seq:
                return False
        seq.pages += self.pool.allocate(missing)
        return True

    def _admit(self, step: Step, seq: Sequence, loan: _Loan, copies: list[tuple[int, int]]) -> bool:
        """Give `seq` a slot and pages for all its known tokens. It shares the loan's whole pages,
        and copies a partial one, which it is going to write."""
        whole, rest = divmod(loan.length, self.limits.page_size)
        shared = loan.pages[:whole]
        missing = self._missing_pages(seq, len(seq.tokens)) - whole
        revived = sum(page in self.pool.cached for page in shared)
        if not self._free_slots or missing + revived > self.pool.available:
            return False
        del self.waiting[seq]
        self.pool.share(shared)
        # This may evict the partial page, which is harmless: the copy precedes any new write.
        seq.pages = shared + self.pool.allocate(missing)
        if rest:
            copies.append((loan.pages[whole], seq.pages[whole]))
        seq.published, seq.computed, seq.borrowed = whole, loan.length, loan.length
        seq.slot = self._free_slots.pop()
        self.running[seq] = None
        self._by_stem.setdefault(seq.stem_key, {})[seq] = None
        self.prefix_hit_tokens += loan.length
        step.admitted.append(seq)
        return True

    def _parent(self, seq: Sequence) -> Sequence | None:
        """A running sequence that has computed the same stem, if `seq` may borrow all of it."""
        if not 0 < seq.borrowable == seq.stem_len - 1:
            return None
        twins = self._by_stem.get(seq.stem_key, ())
        return next((twin for twin in twins if twin.computed >= twin.stem_len), None)

    def _best_loan(self, seq: Sequence) -> _Loan:
        """What is left of the session's last turn, or a cached prefix if that is longer."""
        size = self.limits.page_size
        full = seq.borrowable // size if seq.shareable else 0
        pages = self.pool.match(seq.page_key(i, size) for i in range(full))
        loan = _Loan(pages, len(pages) * size)
        partial = self.pool.match([seq.stem_key])
        if partial and len(pages) == full and seq.borrowable == seq.stem_len - 1:
            loan = _Loan(pages + partial, seq.borrowable)
        if seq.memo and seq.memo.salt == seq.salt:
            pages = self.pool.match(seq.memo.keys)
            if (length := min(len(pages) * size, seq.memo.length, seq.borrowable)) > loan.length:
                return _Loan(pages, length)
        return loan

    def _publish(self, seq: Sequence) -> None:
        """Index the pages that are full of computed tokens which the host knows."""
        size = self.limits.page_size
        full = seq.settled // size if self.limits.prefix_caching and seq.shareable else 0
        while seq.published < full:
            self.pool.publish(seq.pages[seq.published], seq.page_key(seq.published, size))
            seq.published += 1

    def _publish_context(self, seq: Sequence) -> None:
        """Index the partial page that a context ends in, for continuations that come later."""
        index, rest = divmod(seq.stem_len - 1, self.limits.page_size)
        if seq.context_len and self.limits.prefix_caching and rest and seq.settled >= seq.stem_len:
            self.pool.publish(seq.pages[index], seq.stem_key)

    def _leave_memo(self, seq: Sequence) -> None:
        """Index the pages under keys that only the session knows, in place of its earlier ones."""
        pages = seq.pages[: -(-seq.settled // self.limits.page_size)]
        keys = tuple(object() for _ in pages)
        for page, key in zip(pages, keys, strict=True):
            self.pool.publish(page, key)
        self.pool.forget(seq.memo.keys if seq.memo else ())
        seq.memo = Memo(keys, seq.settled, seq.salt)

    def _missing_pages(self, seq: Sequence, positions: int) -> int:
        return -(-positions // self.limits.page_size) - len(seq.pages)

    def _vacate(self, seq: Sequence, tainted: bool = False) -> None:
        if tainted:
            self.pool.withdraw(seq.pages)
        else:
            self._publish(seq)
            self._publish_context(seq)
        self.pool.release(seq.pages)
        self._free_slots.append(seq.slot)
        del self.running[seq], self._by_stem[seq.stem_key][seq]
        if not self._by_stem[seq.stem_key]:
            del self._by_stem[seq.stem_key]
        seq.pages, seq.computed = [], 0
