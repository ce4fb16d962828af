"""Drives the scheduler at random against a model of the device, in which each cell of the pool
remembers its group, and the whole prefix that it was computed from."""

from collections import Counter, deque

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from jaxmind.scheduling.limits import Limits, capacity
from jaxmind.scheduling.pacing import Pacer
from jaxmind.scheduling.scheduler import Scheduler
from jaxmind.scheduling.sequence import Sequence

PAGE = 4
OUTPUTS = st.sampled_from([1, 2, 3, 7, 12])
WINDOWS = st.builds(
    lambda slides, window: tuple(window if sliding else None for sliding in slides),
    st.sampled_from([(True,), (True, False), (False, True, True), (True, True)]),
    st.sampled_from([1, 2, PAGE - 1, PAGE, PAGE + 1, 2 * PAGE, 2 * PAGE + 2]),
)


def next_token(prefix, seq):
    """Twins agree at first and then part ways."""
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
    )
    def start(self, tokens, slots, pages, windows, caching, burst, depth, paced):
        limits = Limits(
            tokens, slots, pages * len(windows), PAGE, caching, lambda _: burst, windows
        )
        self.limits, self.longest, self.squeezed = limits, min(capacity(limits), 40), False
        self.scheduler = Scheduler(limits, Pacer(1, 3) if paced else None)
        self.depth, self.in_flight = depth, deque()
        self.live, self.added, self.sessions = {}, [], []
        self.cells, self.history, self.tables = {}, {}, {}

    @rule(
        prompt=st.lists(st.integers(0, 1), min_size=1, max_size=21),
        output=OUTPUTS,
        salt=st.sampled_from([b"", b"", b"other"]),
        stops_early=st.booleans(),
        steps=st.integers(0, 2),
        session=st.booleans(),
    )
    def add(self, prompt, output, salt, stops_early, steps=0, session=False, **fields):
        prompt = prompt[: self.longest]
        max_len = min(len(prompt) + output, self.longest + 1)
        seq = Sequence(list(prompt), max_len, salt, keeps_session_kv=session, **fields)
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
            self.add(parent.tokens[: parent.prompt_len], output, parent.salt, False)

    @rule(
        context=st.sampled_from([[0], [0, 1, 1], [0, 1, 1, 0, 1], [0, 1, 1, 0, 1, 1, 1]]),
        choices=st.lists(st.lists(st.integers(0, 1), max_size=5), min_size=1, max_size=3),
        steps=st.integers(0, 4),
    )
    def score(self, context, choices, steps):
        for choice in choices:
            fields = {"context_len": len(context), "report_from": len(context) - 1}
            self.add(context + choice, 1, b"", False, **fields)
        self.step(steps)

    @precondition(lambda self: self.sessions)
    @rule(
        rewind=st.sampled_from([0, 0, 1, 2, 5, 11]),
        more=st.lists(st.integers(0, 1), min_size=1, max_size=5),
        output=OUTPUTS,
        salt=st.sampled_from([b"", b"", b"other"]),
    )
    def next_turn(self, rewind, more, output, salt):
        last = self.sessions.pop(0)
        while last in self.live:
            self.step(1)
        kept = max(0, min(len(last.tokens) - rewind, self.longest - len(more)))
        session_kv = last.session_kv and last.session_kv._replace(
            length=min(last.session_kv.length, kept)
        )
        self.add(last.tokens[:kept] + more, output, salt, True, session=True, session_kv=session_kv)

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

    @rule(count=st.integers(1, 4))
    def step(self, count):
        for _ in range(count):
            while len(self.in_flight) < self.depth:
                step = self.schedule()
                if not step.grants:
                    assert not (step.admitted or step.copies_before or step.copies_after)
                    break
                self.in_flight.append(self.execute(step))
            for seq, samples in self.in_flight.popleft() if self.in_flight else ():
                self.collect(seq, samples)

    def schedule(self):
        running = self.scheduler.running
        oldest, starts = next(iter(running), None), {seq: seq.computed for seq in running}
        step = self.scheduler.schedule()
        assert self.squeezed or oldest is None or oldest in running
        starts |= {seq: seq.num_cached_tokens for seq in step.admitted}
        for seq in step.admitted:
            self.tables[seq.slot] = [[] for _ in seq.tables]
        for seq in running:
            self.check_tables(seq, starts[seq])
        return step

    def check_tables(self, seq, start):
        """A sliding group holds only what this step sees, or the next token is going to."""
        assert len({len(table) for table in seq.tables}) == 1
        for table, window in zip(seq.tables, self.limits.windows, strict=True):
            first = max(0, start - window + 1) // PAGE if window else 0
            assert not any(table[:first]) and all(table[first:])
            assert not window or len(table) <= seq.computed // PAGE + 1

    def execute(self, step):
        assert sum(grant.size for grant in step.grants) <= self.scheduler.limits.tokens
        for seq in step.admitted:
            self.history[seq.slot] = list(seq.tokens)
        self.copy(step.copies_before)
        # As on the device, each pass writes for all of its rows before any of them reads.
        passes = {}
        for seq, start, size, draws in step.grants:
            assert size > 0
            assert self.history[seq.slot][: len(seq.tokens)] == seq.tokens
            for packed, table in zip(self.tables[seq.slot], seq.tables, strict=True):
                packed += table[len(packed) :]
            for position in range(start, start + size + max(draws - 1, 0)):
                passes.setdefault(max(0, position - start - size + 1), []).append((seq, position))
        for queries in passes.values():
            for seq, position in queries:
                self.write(seq, position)
            for seq, position in queries:
                self.attend(seq, position)
        self.copy(step.copies_after)
        return [
            (seq, self.history[seq.slot][start + size : start + size + draws])
            for seq, start, size, draws in step.grants
        ]

    def write(self, seq, position):
        for group in range(len(seq.tables)):
            self.cells[self.cell(seq, group, position)] = self.kv(seq, group, position)

    def attend(self, seq, position):
        for group, window in enumerate(self.limits.windows):
            for seen in range(max(0, position - window + 1) if window else 0, position + 1):
                assert self.cells[self.cell(seq, group, seen)] == self.kv(seq, group, seen)
        tokens = self.history[seq.slot]
        if position == len(tokens) - 1:
            tokens.append(next_token(tokens, seq))

    def kv(self, seq, group, position):
        return group, seq.salt, self.history[seq.slot][: position + 1]

    def copy(self, pages):
        for source, target in pages:
            self.cells |= {(target, i): self.cells.get((source, i)) for i in range(PAGE)}

    def collect(self, seq, samples):
        if seq not in self.live:
            return
        seq.pending -= len(samples)
        for token in samples[: self.live[seq] - len(seq.tokens)]:
            assert token == next_token(seq.tokens, seq)
            seq.tokens.append(token)
        if len(seq.tokens) == self.live[seq]:
            del self.live[seq]
            self.scheduler.remove(seq)

    def cell(self, seq, group, position):
        page = self.tables[seq.slot][group][position // PAGE]
        assert page == seq.tables[group][position // PAGE] != 0
        return page, position % PAGE

    @invariant()
    def every_page_and_sequence_is_in_one_place(self):
        pool, running = self.scheduler.pool, self.scheduler.running
        held = [page for seq in running for table in seq.tables for page in table if page]
        assert pool.holders == Counter(held)
        assert sorted([*pool.holders, *pool.cached, *pool.free]) == list(range(1, pool.size + 1))
        assert Counter([*running, *self.scheduler.waiting]) == Counter(list(self.live))
        assert len({seq.slot for seq in running}) == len(running)

    @invariant()
    def pages_still_to_be_written_are_private(self):
        for seq in self.scheduler.running:
            for table in seq.tables:
                assert all(
                    self.scheduler.pool.holders[p] == 1 for p in table[seq.computed // PAGE :]
                )

    def teardown(self):
        if hasattr(self, "scheduler"):
            self.step(sum(seq.max_len for seq in self.live) * 8 + 2)
            assert not self.live
            assert self.scheduler.pool.available == self.scheduler.pool.size
            for seq in self.sessions:
                self.scheduler.pool.forget(seq.session_kv.keys if seq.session_kv else ())
            assert self.scheduler.limits.prefix_caching or not self.scheduler.pool.cached


Engine.TestCase.settings = settings(
    max_examples=500,
    stateful_step_count=30,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
TestScheduler = Engine.TestCase
