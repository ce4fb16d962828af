"""Continuous batching under one token budget.

Decoding, chunked prefill, prefix hits and recomputation are one thing: a sequence catching up
on tokens that are not computed yet. Running sequences go first, oldest first, then admission.

The device runs steps in order. So a page counts as written once its step is scheduled, and
can change hands while an earlier step is still in flight.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from jaxmind.scheduling.block_pool import BlockPool
from jaxmind.scheduling.sequence import Grant, Sequence, Step


@dataclass(frozen=True)
class Limits:
    tokens: int  # In one step.
    slots: int
    pages: int
    page_size: int
    prefix_caching: bool = True
    burst: Callable[[int], int] = lambda rows: 1  # Tokens per row when all `rows` decode.


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        assert limits.slots <= limits.tokens
        self.limits = limits
        self.preemptions = 0
        self.prefix_hit_tokens = 0
        self.clear()

    def clear(self) -> None:
        """Forget every sequence and page."""
        self.pool = BlockPool(self.limits.pages)
        self.running: dict[Sequence, None] = {}  # Oldest first.
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._free_slots = list(reversed(range(self.limits.slots)))
        self._by_prompt: dict[bytes, dict[Sequence, None]] = {}  # The running ones.

    def add(self, seq: Sequence) -> None:
        assert len(seq.tokens) < seq.max_len <= self.limits.pages * self.limits.page_size
        seq.computed = seq.pending = seq.published = 0
        seq.pages = []
        self.waiting[seq] = None

    def remove(self, seq: Sequence, *, tainted: bool = False) -> None:
        """End a sequence in any state. The pages of a `tainted` one are not kept for reuse."""
        if seq in self.running:
            self._vacate(seq, tainted)
        self.waiting.pop(seq, None)

    def schedule(self) -> Step:
        """Plan the next step. It has no grants if nothing can run until results arrive."""
        step, preemptions = Step(), self.preemptions
        budget = self.limits.tokens
        for seq in list(self.running):
            if not budget or seq not in self.running:
                break
            if seq.length < seq.max_len and self._make_room(seq):
                budget -= self._grant(step, seq, budget)
        if self.preemptions == preemptions:  # Otherwise there is no room.
            self._admit_waiting(step, budget)
        if step.grants:
            self._extend_to_burst(step)
        return step

    def _grant(self, step: Step, seq: Sequence, budget: int) -> int:
        backlog = seq.length - seq.computed
        size = min(backlog, budget)
        draws = int(size == backlog)
        step.grants.append(Grant(seq, seq.computed, size, draws))
        seq.computed += size
        seq.pending += draws
        self._publish(seq)
        return size

    def _admit_waiting(self, step: Step, budget: int) -> None:
        """In order of arrival. A fork takes no budget, but needs a step for its copy to follow."""
        while self.waiting:
            seq = next(iter(self.waiting))
            if seq.pending:  # A preempted sequence resumes from tokens that the host knows.
                return
            if step.grants and (parent := self._parent(seq)):
                if not self._fork(step, seq, parent):
                    return
            elif budget and self._admit(step, seq, self._cached_prefix(seq)):
                budget -= self._grant(step, seq, budget)
            else:
                return

    def _extend_to_burst(self, step: Step) -> None:
        """When every row decodes and pages are to spare, sample several tokens in one dispatch."""
        burst = self.limits.burst(len(step.grants))
        if burst == 1 or any(
            g.size > 1 or g.seq.score_from is not None or not g.draws for g in step.grants
        ):
            return
        extras = [min(burst - 1, g.seq.max_len - g.seq.length) for g in step.grants]
        missing = [
            self._missing_pages(grant.seq, grant.seq.computed + extra)
            for grant, extra in zip(step.grants, extras, strict=True)
        ]
        # A burst always takes its full time, so some row must have a use for all of it.
        if max(extras) < burst - 1 or sum(missing) > self.pool.available:
            return
        for i, (seq, start, _, _) in enumerate(step.grants):
            if missing[i]:
                seq.pages += self.pool.allocate(missing[i])
            seq.computed += extras[i]
            seq.pending += extras[i]
            step.grants[i] = Grant(seq, start, 1, 1 + extras[i])

    def _make_room(self, seq: Sequence) -> bool:
        """Find pages for `seq`, preempting the newest sequences. False if that took `seq` too."""
        if missing := self._missing_pages(seq, seq.length):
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

    def _admit(self, step: Step, seq: Sequence, borrowed: list[int]) -> bool:
        """Give `seq` a slot and pages for all its known tokens, starting with `borrowed`."""
        missing = self._missing_pages(seq, len(seq.tokens)) - len(borrowed)
        revived = sum(page in self.pool.cached for page in borrowed)
        if not self._free_slots or missing + revived > self.pool.available:
            return False
        del self.waiting[seq]
        self.pool.share(borrowed)
        seq.pages = borrowed + self.pool.allocate(missing)
        seq.published = len(borrowed)
        seq.computed = len(borrowed) * self.limits.page_size
        seq.slot = self._free_slots.pop()
        self.running[seq] = None
        self._by_prompt.setdefault(seq.prompt_key, {})[seq] = None
        self.prefix_hit_tokens += seq.computed
        step.admitted.append(seq)
        return True

    def _parent(self, seq: Sequence) -> Sequence | None:
        """A running sequence that has computed the same prompt, if `seq` may borrow all of it."""
        if not 0 < seq.borrowable == seq.prompt_len - 1:
            return None
        twins = self._by_prompt.get(seq.prompt_key, ())
        return next((twin for twin in twins if twin.computed >= twin.prompt_len), None)

    def _fork(self, step: Step, seq: Sequence, parent: Sequence) -> bool:
        """Share the parent's whole pages and copy its partial one, leaving one token to redo."""
        whole, rest = divmod(seq.prompt_len - 1, self.limits.page_size)
        if not self._admit(step, seq, parent.pages[:whole]):
            return False
        if rest:
            step.copies.append((parent.pages[whole], seq.pages[whole]))
            seq.computed += rest
            self.prefix_hit_tokens += rest
        return True

    def _cached_prefix(self, seq: Sequence) -> list[int]:
        size = self.limits.page_size
        return self.pool.match(seq.page_key(i, size) for i in range(seq.borrowable // size))

    def _publish(self, seq: Sequence) -> None:
        """Index the pages that are full of computed tokens which the host knows."""
        size = self.limits.page_size
        full = min(seq.computed, len(seq.tokens)) // size if self.limits.prefix_caching else 0
        while seq.published < full:
            self.pool.publish(seq.pages[seq.published], seq.page_key(seq.published, size))
            seq.published += 1

    def _missing_pages(self, seq: Sequence, positions: int) -> int:
        return -(-positions // self.limits.page_size) - len(seq.pages)

    def _vacate(self, seq: Sequence, tainted: bool = False) -> None:
        if tainted:
            self.pool.withdraw(seq.pages)
        else:
            self._publish(seq)
        self.pool.release(seq.pages)
        self._free_slots.append(seq.slot)
        del self.running[seq], self._by_prompt[seq.prompt_key][seq]
        if not self._by_prompt[seq.prompt_key]:
            del self._by_prompt[seq.prompt_key]
        seq.pages, seq.computed = [], 0
