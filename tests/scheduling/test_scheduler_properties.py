"""Drives the scheduler at random against a model of the device, in which each cell of the pool
remembers its group, and the prefix and weights that it came from. So does each recurrent state.
It knows only what the steps tell it, and may end a burst early. Rejected drafts leave their KV."""

from collections import Counter, deque
from itertools import product
from types import SimpleNamespace

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from jaxmind.scheduling.limits import Limits, Sharing, Speculation, capacity
from jaxmind.scheduling.pacing import Pacer
from jaxmind.scheduling.scheduler import Scheduler
from jaxmind.scheduling.step import DraftTally, Finish
from tests.support.scheduling import bursts_of, output_of, sequence

PAGE = 4
OUTPUTS = st.sampled_from([1, 2, 3, 7, 12])
WINDOWS = st.builds(
    lambda slides, window: tuple(window if sliding else None for sliding in slides),
    st.sampled_from([(True,), (True, False), (False, True, True), (True, True)]),
    st.sampled_from([1, 2, PAGE - 1, PAGE, PAGE + 1, 2 * PAGE, 2 * PAGE + 2]),
)
# With more rows than it has costs for, or while drafts fail, plain steps follow speculative ones.
SPECULATIONS = st.sampled_from(
    [
        None,
        None,
        Speculation(4, 1, (1,) * 4, adaptive=False),
        Speculation(2, 3, (1, 1), adaptive=False),
        Speculation(3, 2, (1.5,) * 3, has_hindsight=False),
    ]
)


def next_token(prefix, seq):
    """Duplicates agree at first and then part ways."""
    return (sum(prefix) + (seq.max_len if len(prefix) % 3 == 0 else 0)) % 2


class Engine(RuleBasedStateMachine):
    @initialize(
        tokens=st.integers(4, 20),
        slots=st.sampled_from([4, 3, 2, 1]),
        pages=st.integers(2, 10),
        windows=st.one_of(WINDOWS, st.just((None,)), WINDOWS),
        caching=st.booleans(),
        burst=st.sampled_from([1, 3]),
        depth=st.sampled_from([2, 2, 1]),
        paced=st.booleans(),
        cuts_bursts=st.booleans(),
        pages_per_block=st.sampled_from([1, 2]),
        lookahead=st.sampled_from([0, 6]),
        speculation=SPECULATIONS,
    )
    def start(self, pages, windows, caching, burst, depth, paced, cuts_bursts, **sizes):
        limits = Limits(
            pages=pages * len(windows),
            page_size=PAGE,
            prefix_caching=caching,
            bursts=bursts_of(burst),
            windows=windows,
            sharing=Sharing(4, max_parts=2, min_rows=2, min_keys=1, min_saving=1),
            **sizes,
        )
        self.limits, self.longest, self.squeezed = limits, min(capacity(limits), 40), False
        self.scheduler = Scheduler(limits, Pacer(1, 3) if paced else None)
        self.depth, self.in_flight = depth, deque()
        self.live, self.outputs, self.added, self.sessions = {}, {}, [], []
        self.cuts_bursts = cuts_bursts or bool(limits.speculation)
        self.cells, self.slots, self.states, self.version = {}, {}, {}, 0

    @rule(
        prompt=st.lists(st.integers(0, 1), min_size=1, max_size=21),
        output=OUTPUTS,
        rope_scale=st.sampled_from([1.0, 1.0, 2.0]),
        stops_early=st.booleans(),
        steps=st.integers(0, 2),
        session=st.booleans(),
    )
    def add(self, prompt, output, rope_scale, stops_early, steps=0, session=False, **fields):
        prompt = prompt[: self.longest]
        max_len = min(len(prompt) + output, self.longest + 1)
        fields |= {"rope_scale": rope_scale, "keeps_session_kv": session}
        seq = sequence(prompt, max_len - len(prompt), **fields)
        self.outputs[seq] = list(prompt)
        self.sessions += [seq] * session
        self.live[seq] = max(len(prompt) + 1, max_len - 2 * stops_early)
        self.added.append(seq)
        self.scheduler.add(seq)
        self.step(steps)

    @precondition(lambda self: self.added)
    @rule(back=st.integers(0, 3), outputs=st.lists(OUTPUTS, min_size=1, max_size=3))
    def fork(self, back, outputs):
        parent = self.added[-1 - back % len(self.added)]
        for output in outputs:
            self.add(parent.request.prompt, output, parent.rope_scale, False)

    @rule(
        context=st.sampled_from([[0], [0, 1, 1], [0, 1, 1, 0, 1], [0, 1, 1, 0, 1, 1, 1]]),
        choices=st.lists(st.lists(st.integers(0, 1), max_size=5), min_size=1, max_size=3),
        steps=st.integers(0, 4),
    )
    def score(self, context, choices, steps):
        for choice in choices:
            self.add(context + choice, 1, 1.0, False, context_len=len(context), last_target=0)
        self.step(steps)

    @precondition(lambda self: self.sessions)
    @rule(
        rewind=st.sampled_from([0, 0, 1, 2, 5, 11]),
        more=st.lists(st.integers(0, 1), min_size=1, max_size=5),
        output=OUTPUTS,
        rope_scale=st.sampled_from([1.0, 1.0, 2.0]),
    )
    def next_turn(self, rewind, more, output, rope_scale):
        last = self.sessions.pop(0)
        while last in self.live:
            self.step(1)
        kept = max(0, min(len(last.tokens) - rewind, self.longest - len(more)))
        session_kv = last.session_kv and last.session_kv.truncated(kept)
        self.add(
            last.tokens[:kept] + more, output, rope_scale, True, session=True, session_kv=session_kv
        )

    @precondition(lambda self: self.live)
    @rule(which=st.integers(0, 20), tainted=st.booleans())
    def cancel(self, which, tainted):
        seq = list(self.live)[which % len(self.live)]
        del self.live[seq]
        self.scheduler.remove(seq, tainted=tainted)

    @rule(count=st.integers(1, 3))
    def preempt(self, count):
        """Squeezes the pool for a few steps, so that growing sequences must evict each other."""
        pool = self.scheduler.pool
        hoard = pool.allocate(pool.available)
        self.cells = {cell: v for cell, v in self.cells.items() if cell[0] not in hoard}
        self.squeezed = True
        self.step(count)
        self.squeezed = False
        pool.release(hoard)

    @rule()
    def update_weights_and_keep_kv(self):
        while self.in_flight or self.scheduler.is_catching_up:
            if self.scheduler.is_catching_up and (step := self.scheduler.schedule(admits=False)):
                self.in_flight.append((step, self.execute(step)))
            if self.in_flight:
                self.update(*self.in_flight.popleft())
        self.scheduler.mark_kv_stale()
        self.version += 1

    @rule(count=st.integers(1, 4))
    def step(self, count):
        for _ in range(count):
            while len(self.in_flight) < self.depth:
                if (step := self.schedule()) is None:
                    break
                self.in_flight.append((step, self.execute(step)))
            if self.in_flight:
                self.update(*self.in_flight.popleft())

    def schedule(self):
        running = self.scheduler.running
        oldest, before = next(iter(running), None), set(running)
        starts = {seq: running.num_confirmed[seq.slot] for seq in running}
        step = self.scheduler.schedule()
        assert self.squeezed or oldest is None or oldest in set(running)
        assert step or set(running) <= before
        starts |= {running[a.slot]: a.num_computed for a in (step.admissions if step else ())}
        for seq in running:
            self.check_page_table(seq, starts[seq])
        return step

    def check_page_table(self, seq, start):
        """A sliding group holds only what this step may see, or the next token is going to."""
        assert len({len(row) for row in seq.page_table}) == 1
        reserved = self.scheduler.running.num_reserved[seq.slot]
        for row, window in zip(seq.page_table, self.limits.windows, strict=True):
            first = max(0, start - window + 1) // PAGE if window else 0
            assert not any(row[:first]) and all(row[first:])
            assert not window or self.cuts_bursts or len(row) <= reserved // PAGE + 1

    def execute(self, step):
        assert step.num_tokens.sum() <= self.limits.tokens and step.num_tokens.all()
        for slot, num_computed, tokens, rope_scale, *_ in step.admissions:
            seq = self.scheduler.running[slot]
            self.slots[slot] = SimpleNamespace(
                seq=seq, length=num_computed, history=list(tokens), scale=rope_scale, pages={}
            )
            # Whatever it finds computed must come from the present weights.
            self.slots[slot].versions = [self.version] * num_computed
        for slot, group, first, pages in step.new_pages:
            self.slots[slot].pages |= {(group, i): page for i, page in enumerate(pages, first)}
        self.copy(step.copies_before)
        self.copy_states(step.state_copies.before if self.limits.states else [])
        # As on the device, each pass writes for all of its rows before any of them reads.
        passes, ends, running = {}, [], self.scheduler.running
        for slot, size, count in zip(step.slots, step.num_tokens, step.max_samples, strict=True):
            own = self.slots[slot]
            if step.speculates:
                self.write_rejected_drafts(own, count)
            if self.cuts_bursts and count > 1:
                count = 1 + (own.length + slot) % count
            start, own.length = own.length, own.length + size + max(count - 1, 0)
            assert running.num_confirmed[slot] <= own.length <= running.num_reserved[slot]
            for position in range(start, own.length):
                passes.setdefault(max(0, position - start - size + 1), []).append((own, position))
            ends.append((own, start + size, count))
        for index, queries in passes.items():
            for own, position in queries:
                self.write(own, position)
            if step.shared and not index:
                self.attend_shared(step, queries)
            for own, position in queries:
                self.attend(own, position)
        self.copy(step.copies_after)
        self.copy_states(step.state_copies.after if self.limits.states else [])
        return [own.history[end : end + count] for own, end, count in ends]

    def write_rejected_drafts(self, own, max_samples):
        """Wherever a draft may lie. Those that are accepted are then written over."""
        positions = range(own.length + 1, own.length + max_samples)
        for group, position in product(range(len(self.limits.windows)), positions):
            self.cells[self.cell(own, group, position)] = "rejected"

    def write(self, own, position):
        own.versions[position:] = [self.version]
        for group in range(len(self.limits.windows)):
            self.cells[self.cell(own, group, position)] = self.kv(own, group, position)
        if self.limits.states:
            entry = own.pages[1, 0]
            assert not position or self.states[entry] == self.kv(own, 0, position - 1)
            self.states[entry] = self.kv(own, 0, position)

    def attend(self, own, position):
        for group, window in enumerate(self.limits.windows):
            for seen in range(max(0, position - window + 1) if window else 0, position + 1):
                assert self.cells[self.cell(own, group, seen)] == self.kv(own, group, seen)
        if position == len(own.history) - 1:
            own.history.append(next_token(own.history, own.seq))

    def attend_shared(self, step, queries):
        """A row's parts cover its shared keys once, in the pages of each tile's earliest token."""
        plan, first_tokens = step.shared, step.num_tokens.cumsum() - step.num_tokens
        for row, (token, count) in enumerate(zip(first_tokens, step.num_tokens, strict=True)):
            (own, position), keys = queries[token], []
            for place in plan.places[row][plan.places[row] >= 0]:
                tile, index = divmod(place, plan.token.shape[1])
                assert list(plan.token[tile, index : index + count]) == [
                    *range(token, token + count)
                ]
                reader, _ = min((queries[i] for i in plan.token[tile]), key=lambda query: query[1])
                keys += [(key, reader) for key in range(plan.first_key[tile], plan.end_key[tile])]
            assert sorted(key for key, _ in keys) == list(range(plan.shared_len[row]))
            assert plan.shared_len[row] <= position
            for (key, reader), (group, window) in product(keys, enumerate(self.limits.windows)):
                if not window or key > position - window:
                    assert self.cells[self.cell(reader, group, key)] == self.kv(own, group, key)

    def kv(self, own, group, position):
        return group, own.scale, own.history[: position + 1], own.versions[: position + 1]

    def copy(self, pages):
        for source, target in pages:
            self.cells |= {(target, i): self.cells.get((source, i)) for i in range(PAGE)}

    def copy_states(self, entries):
        for source, target in entries:
            self.states[target] = self.states[source]

    def update(self, step, samples):
        """A sequence that stops early is ended as a grammar would end it."""
        ended, by_id = {}, {seq.id: seq for seq in self.live}
        output = output_of(samples)
        if step.speculates:
            tally = DraftTally(np.ones(len(samples), int), step.max_samples - 1, output.counts - 1)
            output = output._replace(tally=tally)
        for row, seq_id in enumerate(step.seq_ids):
            if seq := by_id.get(seq_id):
                tokens = self.outputs[seq]
                kept = samples[row][: self.live[seq] - len(tokens)]
                for token in kept:
                    assert token == next_token(tokens, seq)
                    tokens.append(token)
                if len(tokens) == self.live[seq] < seq.max_len:
                    ended[row], output.counts[row] = Finish("stop"), len(kept)
        finished = self.scheduler.update(step, output, ended)
        assert set(finished) == {s.id for s, n in self.live.items() if len(self.outputs[s]) == n}
        for seq in map(by_id.get, finished):
            assert seq.tokens == self.outputs[seq]
            del self.live[seq]

    def cell(self, own, group, position):
        page = own.pages[group, position // PAGE]
        assert page == own.seq.page_table[group][position // PAGE] != 0
        return page, position % PAGE

    @invariant()
    def every_page_and_sequence_is_in_one_place(self):
        pool, running = self.scheduler.pool, self.scheduler.running
        held = [page for seq in running for row in seq.page_table for page in row if page]
        assert pool.holders == Counter(held)
        assert sorted([*pool.holders, *pool.cached, *pool.free]) == list(range(1, pool.size + 1))
        assert Counter([*running, *self.scheduler.waiting]) == Counter(list(self.live))
        assert len({seq.slot for seq in running}) == len(running)

    @invariant()
    def pages_still_to_be_written_are_private(self):
        running, holders = self.scheduler.running, self.scheduler.pool.holders
        for seq in running:
            first = running.num_confirmed[seq.slot] // PAGE
            assert all(holders[page] == 1 for row in seq.page_table for page in row[first:])

    def teardown(self):
        if hasattr(self, "scheduler"):
            for _ in range(sum(seq.max_len for seq in self.live) * 8 + 2):
                if self.live:
                    self.step(1)
            assert not self.live
            assert self.scheduler.pool.available == self.scheduler.pool.size
            for seq in self.sessions:
                self.scheduler.pool.forget(seq.session_kv.keys if seq.session_kv else ())
            assert self.scheduler.limits.prefix_caching or not self.scheduler.pool.cached


class HybridEngine(Engine):
    @initialize(
        tokens=st.integers(4, 20),
        slots=st.sampled_from([4, 3, 2, 1]),
        pages=st.sampled_from([3, 6, 10, 30]),
        states=st.sampled_from([3, 4, 6, 12]),
        caching=st.sampled_from([True, True, False]),
        burst=st.sampled_from([1, 3]),
        depth=st.sampled_from([2, 2, 1]),
        paced=st.booleans(),
        pages_per_block=st.sampled_from([1, 2]),
        speculation=SPECULATIONS,
    )
    def start(self, **options):
        super().start(windows=(None,), cuts_bursts=False, **options)

    @precondition(lambda self: self.added)
    @rule(back=st.integers(0, 3), kept=st.integers(4, 30), count=st.integers(1, 3))
    def branch(self, back, kept, count):
        """From an earlier prompt or its output."""
        tokens = self.outputs[self.added[-1 - back % len(self.added)]][:kept]
        for index in range(count):
            self.add([*tokens, index % 2, index // 2, *[1] * 9 * (kept % 2)], 3, 1.0, False)

    @invariant()
    def each_snapshot_has_taken_in_as_many_tokens_as_it_says(self):
        pool = self.scheduler._pages.states
        for page, lengths in pool._lengths_by_page.items():
            for length in lengths:
                if entry := pool.find((page, length)):
                    _, _, tokens, _ = self.states[entry]
                    assert len(tokens) == length

    @invariant()
    def only_running_sequences_hold_entries(self):
        pool, running = self.scheduler._pages.states, self.scheduler.running
        assert pool.holders == Counter(self.slots[seq.slot].pages[1, 0] for seq in running)
        assert sorted([*pool.holders, *pool.cached, *pool.free]) == list(range(1, pool.size + 1))


Engine.TestCase.settings = settings(
    max_examples=500,
    stateful_step_count=30,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
HybridEngine.TestCase.settings = settings(Engine.TestCase.settings, max_examples=200)
TestScheduler, TestHybridScheduler = Engine.TestCase, HybridEngine.TestCase
