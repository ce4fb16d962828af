"""The engine loop: dispatch step N+1, then read step N.

Stops are therefore seen a step late, and the surplus is dropped. Synchronous mode is the same
loop with nothing left in flight. Any thread may turn the loop, one at a time.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from jaxmind.config import EngineConfig
from jaxmind.engine.generation import Generation
from jaxmind.outputs import Metrics
from jaxmind.runtime.runner import InFlight, Runner
from jaxmind.sampling.sampler import Logprobs
from jaxmind.scheduling.scheduler import Limits, Scheduler
from jaxmind.scheduling.sequence import Sequence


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
        self._inbox: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()
        self._interrupted = self._closed = False

    def submit(self, generations: Iterable[Generation]) -> None:
        self._check_open()
        self._inbox.extend([partial(self._add, generation) for generation in generations])

    def cancel(self, generations: Iterable[Generation]) -> None:
        self._inbox.extend([partial(self._drop, g.seq) for g in generations if not g.finish_reason])

    def step(self) -> Work:
        """Complete one step. If another thread is doing that, give it a moment and return."""
        if not self._lock.acquire(timeout=0.005):
            return Work()
        try:
            self._catch_up()
            self._interrupted = True
            self._fill_pipeline()
            work = self._collect(self._in_flight.popleft()) if self._in_flight else Work()
            if not self._live:
                self._in_flight.clear()
            self._interrupted = False
            return work
        finally:
            self._lock.release()

    def metrics(self) -> Metrics:
        with self._lock:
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
        with self._lock:
            if not self._closed:
                self._closed = True
                self._in_flight.clear()
                self.runner.close()

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the engine is closed: create a new one")

    def _catch_up(self) -> None:
        self._check_open()
        if self._interrupted:
            self._rebuild()
        self._interrupted = True
        while self._inbox:
            self._inbox[0]()
            self._inbox.popleft()
        self._interrupted = False

    def _rebuild(self) -> None:
        """After Ctrl-C or a failed step nothing on the device can be trusted: recompute it all."""
        self._in_flight.clear()
        self.runner.reset()
        self.scheduler.clear()
        survivors = list(self._live.values())
        for generation in survivors:
            if generation.recover():
                self.scheduler.add(generation.seq)
            else:
                del self._live[generation.seq]

    def _add(self, generation: Generation) -> None:
        self._live[generation.seq] = generation
        self.scheduler.add(generation.seq)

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

    def _collect(self, flight: InFlight) -> Work:
        tokens, logprobs, scores = flight.read()
        for scored in scores:
            if generation := self._live.get(scored.seq):
                generation.accept_scores(scored)
        computed = sampled = 0
        for row, (seq, _, size, draws) in enumerate(flight.grants):
            computed += size
            if draws and (generation := self._live.get(seq)):
                before = len(seq.tokens)
                seq.pending -= draws
                generation.accept(
                    tokens[row][:draws], logprobs and Logprobs(*(x[row] for x in logprobs))
                )
                sampled += len(seq.tokens) - before
                if generation.finish_reason:
                    self._drop(seq, tainted=generation.finish_reason == "error")
        prefill = any(size > 1 or start < seq.prompt_len for seq, start, size, _ in flight.grants)
        return Work(computed, sampled, prefill)
