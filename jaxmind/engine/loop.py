"""The engine loop: dispatch step N+1, then read step N.

Stops are therefore seen a step late, and the surplus is dropped. Synchronous mode is the same
loop with nothing left in flight. Any thread may turn the loop, one at a time.
"""

import threading
import time
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from jaxmind.config import EngineConfig
from jaxmind.engine.generation import Generation
from jaxmind.engine.interrupts import uninterrupted
from jaxmind.outputs import Metrics
from jaxmind.runtime.runner import InFlight, Results, Runner
from jaxmind.scheduling.scheduler import Limits, Scheduler
from jaxmind.scheduling.sequence import Grant, Sequence


class Work(NamedTuple):
    """What one step did."""

    computed: int = 0
    sampled: int = 0
    prefill: bool = False


class Loop:
    def __init__(self, runner: Runner, config: EngineConfig) -> None:
        self.runner = runner
        self.scheduler = Scheduler(
            Limits(
                tokens=config.max_num_batched_tokens,
                slots=config.slots,
                pages=runner.pages,
                page_size=config.kvcache_block_size,
                prefix_caching=config.enable_prefix_caching,
                burst=runner.programs.burst,
            )
        )
        self._depth = 2 if config.async_scheduling else 1
        self._live: dict[Sequence, Generation] = {}
        self._in_flight: deque[InFlight] = deque()
        # Changes wait here without a lock: a dropped stream cancels from wherever the garbage
        # collector happens to run, the middle of a step included.
        self._inbox: deque[tuple[Generation, bool]] = deque()  # True adds; False cancels.
        self._lock = threading.Lock()
        self._contended = self._interrupted = self._closed = False

    def submit(self, generations: Iterable[Generation]) -> None:
        self._check_open()
        self._inbox.extend([(generation, True) for generation in generations])

    def cancel(self, generations: Iterable[Generation]) -> None:
        self._inbox.extend([(g, False) for g in generations if not g.finish_reason])

    def step(self) -> Work:
        """Complete one step."""
        with self._turn():
            self._catch_up()
            self._interrupted = True
            self._fill_pipeline()
            work = Work()
            if self._in_flight:
                flight = self._in_flight.popleft()
                results = flight.read()
                with uninterrupted():
                    work = self._collect(flight.grants, results)
            if not self._live:
                self._in_flight.clear()
            self._interrupted = False
            return work

    def metrics(self) -> Metrics:
        with self._turn():
            self._catch_up()
            scheduler, pool = self.scheduler, self.scheduler.pool
            return Metrics(
                total_seqs=len(self._live),
                active_seqs=len(scheduler.running),
                waiting_seqs=len(scheduler.waiting),
                total_blocks=pool.size,
                active_blocks=len(pool.holders),
                cached_blocks=len(pool.cached),
                free_blocks=len(pool.free),
                preemptions=scheduler.preemptions,
                prefix_hit_tokens=scheduler.prefix_hit_tokens,
                compilations=len(self.runner.programs.compiled),
                kernel_backend=self.runner.on.backend,
            )

    def close(self) -> None:
        with self._turn():
            if not self._closed:
                self._closed = True
                self._in_flight.clear()
                self.runner.close()

    def _turn(self) -> threading.Lock:
        """The lock. It is not fair, so whoever has just released it first lets a waiter in."""
        if self._contended and not self._lock.locked():
            time.sleep(1e-4)
        self._contended = self._lock.locked()
        return self._lock

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the engine is closed: create a new one")

    def _catch_up(self) -> None:
        self._check_open()
        if self._interrupted:
            self._rebuild()
        if self._inbox:
            with uninterrupted():
                self._empty_inbox()

    def _empty_inbox(self) -> None:
        while self._inbox:
            generation, wanted = self._inbox.popleft()
            if wanted:
                self.scheduler.add(generation.seq)
                self._live[generation.seq] = generation
            else:
                self._drop(generation.seq)

    def _rebuild(self) -> None:
        """After Ctrl-C or a failed step nothing on the device can be trusted: recompute it all."""
        self._in_flight.clear()
        self.runner.reset()
        self.scheduler.clear()
        for seq in self._live:
            self.scheduler.add(seq)
        self._interrupted = False

    def _drop(self, seq: Sequence, *, tainted: bool = False) -> None:
        self._live.pop(seq, None)
        self.scheduler.remove(seq, tainted=tainted)

    def _fill_pipeline(self) -> None:
        compiled = self.runner.programs.compiled
        programs = len(compiled)
        while len(self._in_flight) < self._depth and (step := self.scheduler.schedule()).grants:
            self._in_flight.append(self.runner.dispatch(step, self._live))
            if len(compiled) > programs:
                break  # The next step may compile too, and these results should not wait for it.

    def _collect(self, grants: list[Grant], results: Results) -> Work:
        for scored in results.scored:
            if generation := self._live.get(scored.seq):
                generation.accept_scores(scored)
        computed = sampled = 0
        for row, (seq, _, size, draws) in enumerate(grants):
            computed += size
            if draws and (generation := self._live.get(seq)):
                before = len(seq.tokens)
                seq.pending -= draws
                generation.accept(results.tokens[row][:draws], results.logprobs, row)
                sampled += len(seq.tokens) - before
                if generation.finish_reason:
                    self._drop(seq, tainted=generation.finish_reason == "error")
        prefill = any(size > 1 or start < seq.prompt_len for seq, start, size, _ in grants)
        return Work(computed, sampled, prefill)
