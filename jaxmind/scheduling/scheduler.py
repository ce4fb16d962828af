"""Continuous batching under one token budget.

Decoding, chunked prefill, prefix hits, session turns and recomputation are one thing: a sequence
catching up on tokens not computed yet. Running sequences go first, oldest first, then admission.
Rows that only decode are handled as arrays. Python looks at a row only when it reads a prompt,
crosses a page or ends.

The device runs steps in order. So a page counts as written once its step is scheduled, and
can change hands while an earlier step is still in flight.

With a sliding window, a prompt takes its pages chunk by chunk, and gives some back after each.
Admission leaves alone the pages that running sequences are still owed, or will soon grow into.
"""

import time
from collections import OrderedDict
from itertools import islice

import numpy as np

from jaxmind.scheduling.adapter_places import AdapterPlaces
from jaxmind.scheduling.hybrid_tables import HybridTables
from jaxmind.scheduling.limits import Limits, capacity
from jaxmind.scheduling.outlook import leaves_room
from jaxmind.scheduling.pacing import Pacer, rides_along
from jaxmind.scheduling.page_tables import PageTables, PrefixHit
from jaxmind.scheduling.prefix_order import PrefixOrder
from jaxmind.scheduling.sequence import NO_SLOT, Sequence
from jaxmind.scheduling.sharing import SharingPlanner
from jaxmind.scheduling.slot_table import SlotTable
from jaxmind.scheduling.speculation import Speculator
from jaxmind.scheduling.step import Finish, SchedulerOutput, StepOutput
from jaxmind.scheduling.step_builder import StepBuilder
from jaxmind.scheduling.stop_tokens import StopTokens

# The prompt's step yields one token, so any round `max_tokens` ends on a burst that is one short.
# A burst of 8 is still taken then: one idle pass costs less than seven steps of their own.
_USEFUL_SHARE = 7 / 8


class Scheduler:
    def __init__(self, limits: Limits, pacer: Pacer | None = None) -> None:
        self.limits, self._pacer = limits, pacer
        self.seqs: dict[int, Sequence] = {}  # Running or waiting, by id, in order of arrival.
        self.running = SlotTable(limits)
        self.preemptions = self.prefix_hit_tokens = 0
        self._stop_tokens = StopTokens()
        self.speculator = limits.speculation and Speculator(limits.speculation, limits.slots)
        self.restart()

    def add(self, seq: Sequence) -> None:
        # The last token is sampled but never computed, so it needs no room.
        assert len(seq.tokens) <= seq.max_len - 1 <= capacity(self.limits)
        self.seqs[seq.id] = seq
        self.waiting[seq] = None
        self._stop_tokens.add(seq.stop_tokens)

    def remove(self, seq: Sequence, *, tainted: bool = False) -> None:
        """End a sequence in any state. The pages of a `tainted` one are not kept for reuse."""
        if seq.slot == NO_SLOT:
            del self.waiting[seq]
        else:
            self._vacate(seq, tainted=tainted, for_session=seq.request.keeps_session_kv)
        del self.seqs[seq.id]
        self._stop_tokens.remove(seq.stop_tokens)
        if self.speculator and not self.seqs:
            self.speculator.forget()

    def restart(self, alone: Sequence | None = None) -> None:
        """Forget all KV and the steps in flight. Every sequence waits to be computed again, and if
        one is to run `alone`, the others wait for the next restart."""
        for seq in list(self.running):
            self.running.remove(seq)
        for seq in self.seqs.values():
            seq.page_table, seq.num_in_flight = [], 0
        tables = HybridTables if self.limits.states else PageTables
        self._pages: PageTables = tables(self.limits, self.running)
        self.pool = self._pages.pool
        self.waiting = OrderedDict.fromkeys(self.seqs.values())
        self._by_shared_prefix: dict[object, dict[Sequence, None]] = {}  # The running ones.
        self._order, sharing = PrefixOrder(self.limits.slots), self.limits.sharing
        self._planner = SharingPlanner(self.limits, sharing, self._order) if sharing else None
        places = self.limits.adapter_places
        self._adapters = AdapterPlaces(places, self.limits.slots) if places else None
        if self.speculator:
            self.speculator.forget()
        self._alone = alone
        if alone:
            self.waiting.move_to_end(alone, last=False)

    def mark_kv_stale(self) -> None:
        """The weights have changed. The running sequences go on with their KV, and nobody else
        gets any of it. None may be catching up, or equal prompts could have unequal KV."""
        self.pool.forget_all()
        newly_stale = [seq for seq in self.running if not seq.has_stale_kv]
        self._order.set_apart([seq.slot for seq in newly_stale])
        for seq in newly_stale:
            seq.has_stale_kv = True

    @property
    def is_catching_up(self) -> bool:
        """Whether a running sequence has had no token since it was admitted."""
        return any(self.num_known(seq) == seq.admitted_len for seq in self.running)

    def num_known(self, seq: Sequence) -> int:
        """Its tokens so far, the prompt's included."""
        return len(seq.tokens) if seq.slot == NO_SLOT else int(self.running.num_known[seq.slot])

    def schedule(self, *, admits: bool = True) -> SchedulerOutput | None:
        """Plan the next step, once the last has been dispatched. None if nothing can run until
        results arrive."""
        self._pages.slide()
        preemptions = self.preemptions
        step, budget = self._schedule_running(self._budget())
        if admits and self.preemptions == preemptions:  # Otherwise there is no room.
            self._admit_waiting(step, budget)
        if not len(step):
            return None
        only_decodes = step.finish_rows()
        if only_decodes:
            self._extend_to_burst(step)
        step.state_copies = self._pages.finish_step(step.slots)
        output = step.build(self._pages.take_new_pages(), self._planner)
        if self.speculator and only_decodes:
            output = self.speculator.complete(output)
        if self._adapters and output.admissions:
            return output._replace(adapters=self._adapters.take_changes())
        return output

    def update(
        self, step: SchedulerOutput, output: StepOutput, ended: dict[int, Finish]
    ) -> dict[int, Finish]:
        """Take in the oldest step's output. `ended` has the rows that their grammars have ended.
        Cuts `output.counts` to the tokens that count, and returns who has finished, by id."""
        running, counts = self.running, output.counts
        ends = {row: Finish("error") for row in np.flatnonzero(output.failed).tolist()} | ended
        for row in self._stop_tokens.candidate_rows(output.tokens):
            if count := self._count_to_stop(step.seq_ids[row], output.tokens[row, : counts[row]]):
                counts[row], ends[row] = count, ended.get(row, Finish("stop"))

        has_slot = running.seq_id[step.slots] == step.seq_ids
        slots = step.slots[has_slot]
        running.confirm(
            slots, step.max_samples[has_slot], output.tokens[has_slot], counts[has_slot]
        )
        self._pages.confirm_snapshots(step, ends)
        if self.speculator and output.tally:
            self.speculator.update(step, output.tally, has_slot)
        at_limit = step.seq_ids[has_slot][running.num_known[slots] == running.pause_len[slots]]
        at_limit_ids = at_limit.tolist()
        for row in np.flatnonzero(~has_slot).tolist():
            if not (seq := self.seqs.get(step.seq_ids[row])):
                counts[row] = 0  # It has ended meanwhile, so these tokens are surplus.
            elif step.max_samples[row]:  # It has been preempted, and waits for them.
                if seq.drops_samples:
                    counts[row] = 0
                    ends.pop(row, None)
                seq.tokens += output.tokens[row, : counts[row]].tolist()
                seq.num_in_flight -= int(step.max_samples[row])
                if len(seq.tokens) == seq.pause_len:
                    at_limit_ids.append(seq.id)

        self._note_prompt_outputs(step)
        finishes = {int(step.seq_ids[row]): finish for row, finish in ends.items()}
        if step.speculates:
            finishes = self._retry_failures(finishes)
        return self._finish(finishes, at_limit_ids)

    # Scheduling.

    def _budget(self) -> int:
        if self._pacer is None:
            rides = rides_along(self.limits, self.running, len(self.waiting), self.pool.available)
            return self.limits.ridge if rides else self.limits.tokens
        running, slots = self.running, self.running.oldest_first
        next_up = list(islice(self.waiting, running.num_free))
        backlog = int((running.length(slots) - running.num_reserved[slots]).sum())
        for seq in next_up:
            num_cached = seq.session_kv.length if seq.session_kv else 0
            backlog += max(1, len(seq.tokens) + seq.num_in_flight - num_cached)
        return min(self._pacer.budget(len(slots) + len(next_up), backlog), self.limits.tokens)

    def _schedule_running(self, budget: int) -> tuple[StepBuilder, int]:
        """Returns the step so far, and what is left of the budget."""
        running, slots = self.running, self.running.oldest_first
        slots = slots[running.length(slots) < running.pause_len[slots]]
        lengths = running.length(slots)
        needs_pages = lengths > running.num_pages[slots] * self.limits.page_size
        needs_a_look = needs_pages | (lengths - running.num_reserved[slots] > 1)

        # Every other row decodes into a page that it has, and spends one token of the budget.
        num_tokens, spent = np.ones((2, len(slots)), np.int64)
        spent_beyond_one, has_chunk = 0, False
        for row in np.flatnonzero(needs_a_look).tolist():
            slot, left = int(slots[row]), budget - row - spent_beyond_one
            if left <= 0 or running.seq_id[slot] < 0:  # If preempted, so are all later rows.
                break
            if needs_pages[row] and not self._make_room(running[slot], has_chunk):
                num_tokens[row] = spent[row] = 0
            else:
                num_tokens[row], spent[row] = self._take_chunk(running[slot], left)
            spent_beyond_one += int(spent[row]) - 1
            has_chunk = has_chunk or num_tokens[row] > 1

        is_affordable = np.cumsum(spent) <= budget
        runs = is_affordable & (num_tokens > 0) & (running.seq_id[slots] >= 0)
        slots, num_tokens = slots[runs], num_tokens[runs]
        running.reserve(slots, num_tokens)
        self._pages.publish_full_pages(slots)
        self._pages.snapshot_paused()
        return StepBuilder(running, slots, num_tokens), budget - int(spent[runs].sum())

    def _take_chunk(self, seq: Sequence, budget: int) -> tuple[int, int]:
        """Returns the tokens that the budget and the pool allow, and the budget that they spend.
        A chunk that is cut short spends it all, so that nothing newer overtakes it."""
        pages, page_size = self._pages, self.limits.page_size
        start, length = int(self.running.num_reserved[seq.slot]), int(self.running.length(seq.slot))
        goal = min(length, pages.next_pause(seq))
        end = min(goal, start + budget)
        if pages.missing(seq, length) > 0:
            if start + 1 < seq.shared_prefix_len <= end and self._crowds_out_forks(seq, end):
                end = seq.shared_prefix_len - 1
            pages.grow(seq, min(pages.missing(seq, end), pages.spare))
            end = min(end, len(seq.page_table[0]) * page_size)
        return end - start, end - start if end == goal else budget

    def _crowds_out_forks(self, seq: Sequence, end: int) -> bool:
        """Duplicates must fork in the step that completes their shared prefix, before the window
        moves on. If pages are scarce, that step should not also hold those of a long chunk."""
        limits, next_up = self.limits, next(iter(self.waiting), None)
        num_evicted = self.running.num_evicted_pages[seq.slot]
        spare = self._pages.spare - self._pages.missing(seq, end)
        return (
            next_up is not None
            and next_up.shared_prefix_key == seq.shared_prefix_key
            and limits.first_visible(seq.shared_prefix_len - 1) > num_evicted
            and spare < limits.slots  # Each sequence may want one more page.
        )

    def _make_room(self, seq: Sequence, step_has_chunk: bool) -> bool:
        """Find pages for one more token, preempting the newest sequences. False if `seq` has to
        sit this step out."""
        running = self.running
        missing = self._pages.missing(seq, int(running.num_reserved[seq.slot]) + 1)
        while missing > self._pages.spare:
            if self.limits.window and (step_has_chunk or self._has_unconfirmed_burst()):
                return False  # The window is about to move on and give pages back.
            victim = running.newest
            self._requeue(victim)
            self.preemptions += 1
            if victim is seq:
                return False
        return True

    def _has_unconfirmed_burst(self) -> bool:
        running, slots = self.running, self.running.oldest_first
        return bool((running.num_reserved[slots] > running.num_confirmed[slots]).any())

    def _admit_waiting(self, step: StepBuilder, budget: int) -> None:
        """In order of arrival. A fork takes no budget, since it joins after the step."""
        pages, running = self._pages, self.running
        if not (self.waiting and running.num_free):
            return
        owed = pages.owed(running.oldest_first)
        while self.waiting and running.num_free:
            seq = next(iter(self.waiting))
            if seq.num_in_flight:  # A preempted sequence resumes from tokens that the host knows.
                return
            fork = self._fork(seq, follows_step=len(step) > 0)
            if not (fork or budget) or self._alone not in (None, seq):
                return
            if self._adapters and not self._adapters.can_seat(seq):
                if self._adapters.let_others_pass(self.waiting, running.num_free):
                    continue
                return
            hit = fork or pages.best_hit(seq)
            pages_left = self.pool.available - pages.cost(seq, hit) - owed
            if not leaves_room(self.limits, running, pages_left) or pages.must_wait(seq, hit):
                return
            self._seat(seq, hit)
            step.admit(seq, hit.length)
            copies = pages.open(seq, hit)
            pages.plan_pauses(seq, hit, self.waiting)
            if hit.follows_step:
                step.copies_after += copies
            else:
                step.copies_before += copies
                num_tokens, spent = self._take_chunk(seq, budget)
                running.reserve(seq.slot, num_tokens)
                pages.publish(seq)
                pages.snapshot_paused([seq])
                step.add_row(seq.slot, num_tokens)
                budget -= spent
            owed += pages.owed(seq.slot)

    def _fork(self, seq: Sequence, *, follows_step: bool) -> PrefixHit | None:
        """All of the shared prefix but its last token, from a running duplicate."""
        if not 0 < seq.num_cacheable == seq.shared_prefix_len - 1:
            return None
        for duplicate in self._by_shared_prefix.get(seq.shared_prefix_key, ()):
            if duplicate.has_stale_kv:
                continue
            if hit := self._pages.fork(duplicate, seq.num_cacheable):
                return hit._replace(follows_step=follows_step)
        return None

    def _extend_to_burst(self, step: StepBuilder) -> None:
        """When every row decodes and pages are to spare, sample several tokens in one step."""
        limits, slots = self.limits, step.slots
        if limits.speculation and self.speculator and self.speculator.should_speculate(slots):
            rounds, most = limits.speculation.rounds, limits.speculation.max_samples
            step.burst_samples = self._reserve_burst(slots, most, least=rounds + 1)
            step.speculates = step.burst_samples is not None
        if limits.bursts and not step.speculates:
            burst = limits.burst(len(slots))
            step.burst_samples = self._reserve_burst(slots, burst, least=_USEFUL_SHARE * burst)

    def _reserve_burst(self, slots: np.ndarray, most: int, *, least: float) -> np.ndarray | None:
        """Returns the most that each row may sample. A burst always takes its full time, so there
        is none unless some row has a use for the `least` samples."""
        running = self.running
        num_extra = np.minimum(most - 1, running.pause_len[slots] - running.length(slots))
        needed = self.limits.pages_for(running.num_reserved[slots] + num_extra)
        missing = np.maximum(needed - running.num_pages[slots], 0)
        if num_extra.max() + 1 < least or missing.sum() > self._pages.spare:
            return None
        for row in np.flatnonzero(missing).tolist():
            self._pages.grow(running[slots[row]], missing[row])
        running.reserve_burst(slots, num_extra)
        return num_extra + 1

    # Taking in results.

    def _count_to_stop(self, seq_id: int, tokens: np.ndarray) -> int:
        """How many tokens there are up to and with the first stop token. 0 if there is none."""
        stops = seq.stop_tokens if (seq := self.seqs.get(seq_id)) else frozenset()
        return next((i + 1 for i, token in enumerate(tokens.tolist()) if token in stops), 0)

    def _retry_failures(self, finishes: dict[int, Finish]) -> dict[int, Finish]:
        """A draft's NaN spreads to the earlier tokens of its pass, since a zero weight does not
        hide it. So only a plain step can fail a sequence. Returns the other finishes."""
        for seq_id, finish in finishes.items():
            if finish.reason == "error" and (seq := self.seqs.get(seq_id)):
                seq.shuns_drafts = True
                if seq.slot != NO_SLOT:
                    self._requeue(seq, tainted=True)
        return {seq_id: finish for seq_id, finish in finishes.items() if finish.reason != "error"}

    def _note_prompt_outputs(self, step: SchedulerOutput) -> None:
        for part in step.output_ranges:
            if seq := self.seqs.get(part.seq_id):
                seq.note_output(part.kind, part.start + part.size)
                if seq.slot != NO_SLOT:
                    self.running.note_missing_outputs(seq)

    def _finish(self, finishes: dict[int, Finish], at_limit: list[int]) -> dict[int, Finish]:
        for seq in [self.seqs[seq_id] for seq_id in at_limit if seq_id not in finishes]:
            if seq.pause_len == seq.max_len:
                finishes[seq.id] = Finish("length")
                continue
            if seq.slot != NO_SLOT:
                self._requeue(seq)
            seq.switch_rope()
        finishes = {seq_id: end for seq_id, end in finishes.items() if seq_id in self.seqs}
        for seq_id, finish in finishes.items():
            self.remove(self.seqs[seq_id], tainted=finish.reason == "error")
        return finishes

    # Taking and leaving slots.

    def _seat(self, seq: Sequence, hit: PrefixHit) -> None:
        del self.waiting[seq]
        self.running.add(seq, hit.length)
        seq.admitted_len = len(seq.tokens)
        if self._adapters:
            self._adapters.seat(seq)
        if self.speculator:
            self.speculator.seat(seq)
        self._by_shared_prefix.setdefault(seq.shared_prefix_key, {})[seq] = None
        size = self.limits.page_size
        num_pages = (seq.shared_prefix_len - 1) // size if self._planner and seq.is_shareable else 0
        self._order.add(seq.slot, seq.page_keys(num_pages, size))
        self.prefix_hit_tokens += hit.length
        if seq.scheduled_at is None:
            seq.scheduled_at, seq.num_cached_tokens = time.time(), hit.length

    def _requeue(self, seq: Sequence, *, tainted: bool = False) -> None:
        self._vacate(seq, tainted=tainted)
        self.waiting[seq] = None
        self.waiting.move_to_end(seq, last=False)

    def _vacate(self, seq: Sequence, *, tainted: bool = False, for_session: bool = False) -> None:
        self._pages.close(self.running[seq.slot], tainted=tainted, for_session=for_session)
        self._order.remove(seq.slot)
        if self._adapters:
            self._adapters.vacate(seq)
        if self.speculator and tainted:
            self.speculator.disown(seq.slot)
        self.running.remove(seq)
        duplicates = self._by_shared_prefix[seq.shared_prefix_key]
        del duplicates[seq]
        if not duplicates:
            del self._by_shared_prefix[seq.shared_prefix_key]
