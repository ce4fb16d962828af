"""Feeds the replicas. New work goes to the least loaded, and a session stays with its KV.

Callers turn a lone replica's loop themselves, until `start` gives every replica a thread.
"""

import logging
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields

from jaxmind.engine.core import CLOSED, EngineCore, Work
from jaxmind.engine.request_state import RequestState
from jaxmind.engine.thread import EngineThread
from jaxmind.interrupts import uninterrupted
from jaxmind.outputs import Metrics
from jaxmind.runtime.memory import explain_exhaustion

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05  # A request can end without a step, as when its replica dies.
_SHRINK_STEPS = "free some, or lower max_num_batched_tokens or gpu_memory_utilization"


class EngineClient:
    def __init__(self, cores: list[EngineCore]) -> None:
        self.cores = cores
        self._drivers: list[EngineThread] = []
        self._progress = _Progress()
        self._lock = threading.Lock()
        self._last_chosen, self._closed = -1, False
        self._sleeper: threading.Thread | None = None  # Who has put the loops to sleep.
        self._pauser: threading.Thread | None = None
        self._has_waited = False
        # A thread that is still inside XLA when Python exits would abort the process.
        self._stop_drivers = weakref.finalize(self, _stop, self._drivers)

    def start(self) -> None:
        with self._lock:
            self.check_open()
            if not self._drivers:
                self._drivers += [EngineThread(loop, self._progress.add) for loop in self.cores]

    def submit(self, requests: Iterable[list[RequestState]]) -> None:
        """The samples of one request stay together, to share its prefill. Those that come too
        late for a loop hear so at once."""
        with self._lock:
            shares: list[list[RequestState]] = [[] for _ in self.cores]
            for samples in requests:
                replica = self._choose(samples[0].replica, shares)
                for generation in samples:
                    generation.replica = replica
                shares[replica] += samples
            for loop, share in zip(self.cores, shares, strict=True):
                if share:
                    loop.submit(share)

    def cancel(self, generations: Iterable[RequestState]) -> None:
        """Takes no lock. Each generation hears of it at its loop's next turn."""
        shares = defaultdict(list)
        for generation in generations:
            if generation.replica is not None and not generation.finish_reason:
                shares[generation.replica].append(generation)
        for replica, share in shares.items():
            self.cores[replica].cancel(share)

    def apply_changes(self) -> None:
        """Let cancellations take effect even though nobody is turning the loops."""
        if not self._drivers:
            for loop in self.cores:
                loop.metrics()  # Applies them, and gives up if a long step is under way.

    def step(self) -> Work:
        """Turn the loop once, or, if threads do that, wait for what they have done."""
        self.check_open()
        self._refuse_reentry()
        if self._sleeper:
            self._await_wake()
        if not self._drivers:
            with explain_exhaustion("a step", _SHRINK_STEPS):
                return self.cores[0].step()
        return self._progress.take(_POLL_SECONDS if any(loop.open for loop in self.cores) else 0)

    def metrics(self) -> list[Metrics]:
        """One for each replica."""
        self.check_open()
        return [loop.metrics() for loop in self.cores]

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._refuse_reentry()
        with ExitStack() as pauses:
            for loop in self.cores:
                pauses.enter_context(loop.paused())
            self._pauser = threading.current_thread()
            pauses.callback(setattr, self, "_pauser", None)
            yield

    def sleep(self) -> None:
        with self.paused(), uninterrupted():
            self._sleeper = self._sleeper or threading.current_thread()
            for loop in self.cores:
                loop.sleep()

    def wake(self) -> None:
        with self.paused(), uninterrupted():
            try:
                with explain_exhaustion("the KV pool", "free some, and call wake() again"):
                    for loop in self.cores:
                        loop.wake()
            except MemoryError:
                for loop in self.cores:
                    loop.sleep()
                raise
            self._sleeper = None

    def close(self) -> None:
        self._refuse_reentry()
        with self._lock:
            self._closed = True
        self._stop_drivers()
        for loop in self.cores:
            loop.close()

    def check_open(self) -> None:
        if self._closed:
            raise RuntimeError(CLOSED)

    def _refuse_reentry(self) -> None:
        if self._pauser is threading.current_thread():
            raise RuntimeError("the engine cannot be used by the iterator of its own weights")

    def _await_wake(self) -> None:
        if self._sleeper is threading.current_thread():
            raise RuntimeError("the engine is asleep: call wake() first")
        if not self._has_waited:
            self._has_waited = True
            logger.warning("Another thread has put the engine to sleep: waiting for wake()")
        time.sleep(_POLL_SECONDS)

    def _choose(self, wish: int | None, shares: list[list[RequestState]]) -> int:
        cores = self.cores
        if wish is not None and not cores[wish].fatal_error:
            return wish
        # Equals take turns, so that sessions started one by one still spread out.
        turns = [(self._last_chosen + 1 + i) % len(cores) for i in range(len(cores))]
        self._last_chosen = min(
            turns, key=lambda i: (bool(cores[i].fatal_error), len(cores[i].open) + len(shares[i]))
        )
        return self._last_chosen


def total(replicas: list[Metrics]) -> Metrics:
    counts = [field.name for field in fields(Metrics) if field.type is int]
    sums = {name: sum(metrics[name] for metrics in replicas) for name in counts}
    return Metrics(**sums, kernel_backend=replicas[0].kernel_backend)


class _Progress:
    """The work that the threads have done since somebody last asked."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._work = Work()

    def add(self, work: Work) -> None:
        with self._changed:
            computed, sampled, prefill = self._work
            self._work = Work(
                computed + work.computed, sampled + work.sampled, prefill or work.prefill
            )
            self._changed.notify_all()

    def take(self, timeout: float) -> Work:
        with self._changed:
            if not self._work.computed:
                self._changed.wait(timeout)
            work, self._work = self._work, Work()
            return work


def _stop(drivers: list[EngineThread]) -> None:
    for driver in drivers:
        driver.stop()
