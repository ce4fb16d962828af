"""The engine as its callers see it, from any thread. It sends commands to the replicas' threads.

New work goes to the least loaded replica, and a session stays with its KV.
"""

import logging
import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import fields
from itertools import chain
from typing import Any

from jaxmind.engine import engine_thread as commands
from jaxmind.engine.core import EngineCore
from jaxmind.engine.engine_thread import (
    CLOSED,
    Command,
    EngineThread,
    PauseWhen,
    StepStats,
    closing_finish,
)
from jaxmind.engine.request_state import Receiver, RequestState
from jaxmind.interrupts import uninterrupted
from jaxmind.outputs import Metrics
from jaxmind.request import SessionKV
from jaxmind.runtime.forks import FORKED

logger = logging.getLogger(__name__)

_METRICS_PATIENCE = 0.5  # Seconds. A step that compiles takes far longer.
_WAKE_POLL_SECONDS = 0.05


class EngineClient:
    spans_processes = False

    def __init__(self, cores: list[EngineCore]) -> None:
        self.cores, self.replicas = cores, [EngineThread(core) for core in cores]
        # Commands that expect an answer are sent under this lock. So every replica gets them in
        # one order, and none comes after the Stop.
        self._lock = threading.RLock()
        self._process, self._last_chosen = os.getpid(), -1
        self.sleeper: threading.Thread | None = None  # Who has put the engine to sleep.
        self._pausers: set[threading.Thread] = set()  # In `paused`, or waiting to get there.
        self._has_warned_of_sleep = False
        self.num_aborts = 0  # Tells a call that submits in batches to end its later ones too.
        # A thread that is still inside XLA when Python exits would abort the process.
        self._finalizer = weakref.finalize(self, _stop, self.replicas, closes=False)

    @property
    def _closed(self) -> bool:
        """By `close`, or because Python is exiting."""
        return not self._finalizer.alive

    @property
    def healthy(self) -> bool:
        is_usable = os.getpid() == self._process and not self._closed
        return is_usable and not any(replica.fatal_error for replica in self.replicas)

    @property
    def has_requests(self) -> bool:
        """During a pause, whether any is open."""
        return any(core.scheduler.seqs for core in self.cores)

    def start(self) -> None:
        self._send_to_all([commands.Start() for _ in self.replicas])

    def agree(self, call: str, **facts: Any) -> None:
        """Begin a call. Where the engine spans processes, all must make it with these facts."""
        self.check_open()

    def submit(
        self, groups: Iterable[list[RequestState]], receiver: Receiver, *, background: bool = True
    ) -> None:
        """Each group stays on one replica, to share its prefill. Unless they run in the
        `background`, these advance only through `step`, or beside others that do. Those that come
        too late for a closed engine hear so at once."""
        self._refuse_fork()
        with self._lock, uninterrupted():
            if self._closed:
                _turn_away(groups, receiver)
                return
            chosen = ((self._choose(group[0].request.replica), group) for group in groups)
            self._enqueue(chosen, receiver, background=background)

    def _enqueue(
        self,
        groups: Iterable[tuple[int, list[RequestState]]],
        receiver: Receiver,
        *,
        background: bool,
    ) -> None:
        """Each group comes with its replica."""
        with uninterrupted():
            shares: dict[int, list[RequestState]] = defaultdict(list)
            for index, group in groups:
                for state in group:
                    state.replica, state.receiver = index, receiver
                    self.replicas[index].outputs.states[state.seq.id] = state
                shares[index] += group
            for index, states in shares.items():
                inbox = self.replicas[index].inbox
                failed = {state for state in states if state.error}
                inbox.put(commands.Add([state.seq for state in states if state not in failed]))
                for state in states:
                    state.is_queued = True
                # An Abort makes a state that has already failed report its error.
                if ended := [s.seq.id for s in states if s.is_cancelled or s in failed]:
                    inbox.put(commands.Abort(ended))
                if background:
                    inbox.put(commands.RunInBackground([state.seq.id for state in states]))

    def run_in_background(self, states: Iterable[RequestState]) -> None:
        for index, seq_ids in _by_replica(states).items():
            self.replicas[index].inbox.put(commands.RunInBackground(seq_ids))

    def cancel(self, states: Iterable[RequestState]) -> None:
        """Takes no lock, and does not wait. Each sample still gets its last update."""
        states = list(states)
        for state in states:
            state.is_cancelled = True  # `submit` sees this if it has not queued the state yet.
        for index, seq_ids in _by_replica(states).items():
            self.replicas[index].inbox.put(commands.Abort(seq_ids))

    def abort_all(self) -> None:
        """Cancel every open sample, and wait until its last update has been delivered."""
        self._refuse_fork()
        with self._lock:
            self.num_aborts += 1
            for replica in self.replicas:
                self.cancel(replica.outputs.states.copy().values())
        with self.paused():
            pass

    def forget(self, replica: int, session_kv: SessionKV) -> None:
        self.replicas[replica].inbox.put(commands.ForgetKV(session_kv))

    def step(self) -> StepStats:
        """Have every replica complete a step, and wait until its updates have been delivered."""
        if self.check_may_wait():
            time.sleep(_WAKE_POLL_SECONDS)
        steps = [commands.Step(Future()) for _ in self.replicas]
        self._send_to_all(steps)
        computed, sampled, prefills = zip(*(step.done.result() for step in steps), strict=True)
        return StepStats(sum(computed), sum(sampled), any(prefills))

    def metrics(self) -> list[Metrics]:
        """For each replica, as of now, or, if a step is taking long, as of its start."""
        syncs = [commands.Sync(threading.Event()) for _ in self.replicas]
        self._send_to_all(syncs)
        deadline = time.monotonic() + _METRICS_PATIENCE
        for sync in syncs:
            sync.done.wait(deadline - time.monotonic())
        return [core.metrics for core in self.cores]

    @contextmanager
    def paused(self, when: PauseWhen = PauseWhen.NOW) -> Iterator[None]:
        """No step runs meanwhile, so the caller may use the cores. The updates of all that has
        been read have been delivered."""
        self._refuse_reentry()
        resumed = threading.Event()
        pauses = [commands.Pause(threading.Event(), resumed, when) for _ in self.replicas]
        try:
            self._pausers.add(threading.current_thread())
            self._send_to_all(pauses)
            for replica, pause in zip(self.replicas, pauses, strict=True):
                pause.paused.wait()
                if replica.fatal_error:
                    raise RuntimeError(str(replica.fatal_error.error))
            yield
        finally:
            self._pausers.discard(threading.current_thread())
            resumed.set()

    def close(self) -> None:
        self._refuse_fork()
        self._refuse_reentry()
        with self._lock:
            self._finalizer.detach()
        _stop(self.replicas, closes=True)

    def check_open(self) -> None:
        self._refuse_fork()
        if self._closed:
            raise RuntimeError(CLOSED)

    def check_may_wait(self) -> bool:
        """Raise if this thread would wait for itself. Returns whether the engine is asleep."""
        self._refuse_fork()
        self._refuse_reentry()
        if self._closed or self.sleeper is None:
            return False
        if self.sleeper is threading.current_thread():
            raise RuntimeError("the engine is asleep: call wake() first")
        if not self._has_warned_of_sleep:
            self._has_warned_of_sleep = True
            logger.warning("Another thread has put the engine to sleep: waiting for wake()")
        return True

    def _send_to_all(self, one_each: Iterable[Command]) -> None:
        self._refuse_fork()  # Before the lock, which the parent may have held.
        with self._lock:
            self.check_open()
            for replica, command in zip(self.replicas, one_each, strict=True):
                replica.inbox.put(command)

    def _refuse_fork(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(FORKED)

    def _refuse_reentry(self) -> None:
        if threading.current_thread() in self._pausers:
            raise RuntimeError(
                "the engine cannot be used by a thread that is pausing it, as from the iterator "
                "of its own weights or from a signal handler"
            )

    def _choose(self, preferred: int | None) -> int:
        replicas = self.replicas
        if preferred is not None and not replicas[preferred].fatal_error:
            return preferred
        # Equals take turns, so that sessions started one by one still spread out.
        turns = [(self._last_chosen + 1 + i) % len(replicas) for i in range(len(replicas))]
        self._last_chosen = min(
            turns, key=lambda i: (bool(replicas[i].fatal_error), len(replicas[i].outputs.states))
        )
        return self._last_chosen


def total(replicas: list[Metrics]) -> Metrics:
    counts = [field.name for field in fields(Metrics) if field.type is int]
    sums = {name: sum(metrics[name] for metrics in replicas) for name in counts}
    return Metrics(**sums, kernel_backend=replicas[0].kernel_backend)


def _turn_away(groups: Iterable[list[RequestState]], receiver: Receiver) -> None:
    for state in chain.from_iterable(groups):
        state.finish(closing_finish(), 0)
        receiver.receive(state.take_update(0, is_last=True))


def _by_replica(states: Iterable[RequestState]) -> dict[int, list[int]]:
    """The sequence ids of those that have been submitted and have not finished."""
    seq_ids = defaultdict(list)
    for state in states:
        if state.is_queued and state.replica is not None and state.receiver is not None:
            seq_ids[state.replica].append(state.seq.id)
    return seq_ids


def _stop(replicas: list[EngineThread], *, closes: bool) -> None:
    for replica in replicas:
        replica.inbox.put(commands.Stop(closes))
    for replica in replicas:
        replica.join()
