"""The engine loop: dispatch step N+1, then read step N.

Stops are therefore seen a step late, and the surplus is dropped. Synchronous mode is the same
loop with nothing left in flight. Any thread may turn the loop, one at a time.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from jaxmind.config import EngineConfig
from jaxmind.engine.request_state import News, RequestState
from jaxmind.interrupts import uninterrupted
from jaxmind.outputs import FinishReason, Metrics
from jaxmind.runtime.runner import InFlight, Results, Runner
from jaxmind.scheduling.pacing import Pacer
from jaxmind.scheduling.scheduler import Scheduler
from jaxmind.scheduling.sequence import ScheduledSeq, Sequence, SessionKV
from jaxmind.text.masks import fill_masks

CLOSED = "the engine is closed: create a new one"
_METRICS_PATIENCE = 0.1  # Seconds. A step that compiles takes far longer.


class Work(NamedTuple):
    """What one step did."""

    computed: int = 0
    sampled: int = 0
    prefill: bool = False


class EngineCore:
    def __init__(self, runner: Runner, config: EngineConfig) -> None:
        self.runner = runner
        pacer = None
        if floor := config.num_tokens_per_iter:
            pacer = Pacer(
                floor, config.max_prefill_iters or -(-runner.length_limit.tokens // floor)
            )
        self.scheduler = Scheduler(runner.limits, pacer)
        self.open: set[RequestState] = set()  # Submitted, and not yet told that they have finished.
        self.fatal_error: tuple[FinishReason, str] | None = None  # Why the loop has ended for good.
        self.weight_version, self.asleep = 0, False
        # Changes wait here without a lock: a dropped stream cancels from wherever the garbage
        # collector happens to run, the middle of a step included.
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.on_change: Callable[[], None] = lambda: None

        self._depth = 2 if config.async_scheduling else 1
        self._live: dict[Sequence, RequestState] = {}
        self._in_flight: deque[InFlight] = deque()
        self._lock = threading.Lock()
        self._contended = self._interrupted = self._closed = False
        self._measure()

    @property
    def idle(self) -> bool:
        return self.asleep or not self._live

    def submit(self, generations: list[RequestState]) -> None:
        self.open.update(generations)
        self._later(self._add, generations)
        if self.fatal_error:
            self._end_open_requests(*self.fatal_error)

    def cancel(self, generations: list[RequestState]) -> None:
        self._later(self._abort, generations)

    def forget(self, session_kv: SessionKV) -> None:
        self._later(self._forget, session_kv)

    def step(self) -> Work:
        """Complete one step."""
        with self._turn():
            if self._closed:
                raise RuntimeError(CLOSED)
            self._apply_changes()
            if self.asleep:
                return Work()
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
        """As of now, or, if a step is taking long, as of its start."""
        if self._turn().acquire(timeout=_METRICS_PATIENCE):
            try:
                self._apply_changes()
                self._measure()
            finally:
                self._lock.release()
        return self._metrics

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No step runs meanwhile."""
        with self._turn():
            if self.fatal_error:
                raise RuntimeError(self.fatal_error[1])
            self._apply_changes()
            try:
                yield
            finally:
                self._measure()
                self.on_change()

    def take_weights(self) -> None:
        """While paused, after an update. Open requests go on, from KV that is computed anew."""
        self.runner.take_weights()
        self.weight_version += 1
        self._requeue()
        for generation in self._live.values():
            generation.note_weights(self.weight_version)

    def sleep(self) -> None:
        """While paused."""
        self.asleep = True
        self._requeue()
        self.runner.free_pool()

    def wake(self) -> None:
        """While paused."""
        if self.asleep:
            self.runner.reset()
            self.asleep = False

    def abandon(self, reason: FinishReason, cause: str) -> None:
        """End every request, now and in future."""
        with self._turn():
            self.fatal_error = self.fatal_error or (reason, cause)
            self._in_flight.clear()
            self._live.clear()
            self.scheduler.clear()
            self._measure()
            self._end_open_requests(*self.fatal_error)

    def close(self) -> None:
        self.abandon("abort", CLOSED)
        with self._turn():
            if not self._closed:
                self._closed = True
                self.runner.close()

    def _later(self, change: Callable[..., None], argument: object) -> None:
        if not self.fatal_error:
            self._inbox.put(partial(change, argument))
            self.on_change()

    def _turn(self) -> threading.Lock:
        """The lock. It is not fair, so whoever has just released it first lets a waiter in."""
        if self._contended and not self._lock.locked():
            time.sleep(1e-4)
        self._contended = self._lock.locked()
        return self._lock

    def _apply_changes(self) -> None:
        if self.fatal_error:
            return
        if self._interrupted:
            self._rebuild()
        if not self._inbox.empty():
            with uninterrupted():
                while not self._inbox.empty():
                    self._inbox.get()()

    def _add(self, generations: list[RequestState]) -> None:
        for generation in generations:
            if generation.error:
                self._tell([(generation, generation.end("error", generation.error))])
            else:
                self.scheduler.add(generation.seq)
                self._live[generation.seq] = generation
                generation.note_weights(self.weight_version)

    def _abort(self, generations: list[RequestState]) -> None:
        live = [generation for generation in generations if generation.seq in self._live]
        for generation in live:
            self._drop(generation.seq)
        self._tell([(generation, generation.end("abort")) for generation in live])

    def _forget(self, session_kv: SessionKV) -> None:
        self.scheduler.pool.forget(session_kv.keys)

    def _rebuild(self) -> None:
        """After Ctrl-C or a failed step nothing on the device can be trusted: recompute it all."""
        self.runner.reset()
        self._requeue()
        self._interrupted = False

    def _requeue(self) -> None:
        """Forget all KV, and the samples that have not been read."""
        self._in_flight.clear()
        self.scheduler.clear()
        for seq in self._live:
            self.scheduler.add(seq)

    def _drop(self, seq: Sequence, *, tainted: bool = False) -> None:
        del self._live[seq]
        self.scheduler.remove(seq, tainted=tainted)

    def _fill_pipeline(self) -> None:
        compiled = self.runner.programs.compiled
        programs = len(compiled)
        while True:
            # Grammars need every earlier token, so only the oldest step can have its masks.
            if self._in_flight and self._in_flight[0].unsampled:
                self._sample_with_masks(self._in_flight[0])
            # If this step compiled, the next may too, and these results should not wait for it.
            if len(self._in_flight) == self._depth or len(compiled) > programs:
                return
            if not (step := self.scheduler.schedule()).grants:
                return
            for seq in step.admitted:
                self._live[seq].note_admission()
            self._measure()
            self._in_flight.append(self.runner.dispatch(step, self._live))

    def _sample_with_masks(self, flight: InFlight) -> None:
        """The device runs the flight's forward pass meanwhile."""
        guides = {
            row: generation.guide
            for row, grant in enumerate(flight.grants)
            if grant.draws and (generation := self._live.get(grant.seq)) and generation.guide
        }
        masks = self.runner.room_for_masks(flight)
        fill_masks(guides, masks)
        self.runner.sample(flight, masks)

    def _collect(self, grants: list[ScheduledSeq], results: Results) -> Work:
        for scored in results.scored:
            if generation := self._live.get(scored.seq):
                generation.accept_scores(scored)
        for tapped in results.tapped:
            if generation := self._live.get(tapped.seq):
                generation.accept_rows(tapped)
        computed, sampled, news = 0, 0, []
        for row, (seq, _, size, draws) in enumerate(grants):
            computed += size
            if draws and (generation := self._live.get(seq)):
                before = len(seq.tokens)
                seq.pending -= draws
                if added := generation.accept(results.tokens[row][:draws], results.logprobs, row):
                    news.append((generation, added))
                sampled += len(seq.tokens) - before
                if generation.finish_reason:
                    self._drop(seq, tainted=generation.finish_reason == "error")
                elif len(seq.tokens) == seq.max_len:  # Paused, having outgrown its RoPE.
                    self.scheduler.remove(seq)
                    generation.switch_rope()
                    self.scheduler.add(seq, first=True)
        self._tell(news)
        prefill = any(size > 1 or start < seq.prompt_len for seq, start, size, _ in grants)
        return Work(computed, sampled, prefill)

    def _tell(self, news: Iterable[News]) -> None:
        """Whoever hears of a finish may at once rely on the load and the metrics."""
        self._measure()
        for generation, added in news:
            if added.finish_reason:
                self.open.remove(generation)
            generation.tell(added)

    def _end_open_requests(self, reason: FinishReason, cause: str) -> None:
        with suppress(KeyError):  # Several threads may be here, and each pop is atomic.
            while generation := self.open.pop():
                generation.tell(generation.end(reason, cause))

    def _measure(self) -> None:
        scheduler, pool = self.scheduler, self.scheduler.pool
        # In pages across all layers, as num_kvcache_blocks counts.
        groups = len(scheduler.limits.windows)
        total, active = pool.size // groups, -(-len(pool.holders) // groups)
        free = len(pool.free) // groups
        self._metrics = Metrics(
            total_seqs=len(self._live),
            active_seqs=len(scheduler.running),
            waiting_seqs=len(scheduler.waiting),
            total_blocks=total,
            active_blocks=active,
            cached_blocks=total - active - free,
            free_blocks=free,
            preemptions=scheduler.preemptions,
            prefix_hit_tokens=scheduler.prefix_hit_tokens,
            compilations=len(self.runner.programs.compiled),
            kernel_backend=self.runner.placement.backend,
        )
