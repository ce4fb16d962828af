"""Process 0 leads: it runs the command, and decides how it ends. The others follow.

A follower holds nothing that must be saved. So it ends as soon as it is told, whatever its main
thread is waiting for, and with the exit status of process 0.
"""

import atexit
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from queue import SimpleQueue
from typing import Any, NoReturn

import jax

from jaxmind.api.leading import FollowingLLM, LeadingLLM
from jaxmind.engine.cluster.group import ProcessGroup, ProcessLost
from jaxmind.jobs.cluster.joining import HEARTBEAT_SECONDS, sizes_for
from jaxmind.jobs.cluster.signals import do_nothing, on_first_signal

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 10  # For process 0 to end by itself, after a failure elsewhere or a Ctrl-C.
_ECHO_SECONDS = 1  # A signal that was sent to all processes reaches process 0 within this time.
_BEAT_SECONDS, _SILENCE_SECONDS = 1, 10


def agreeing_group(command: str, arguments: Mapping[str, Any]) -> ProcessGroup:
    """Raises in every process unless all were given the same command."""
    group = ProcessGroup()
    try:
        group.agree(command, arguments)
    except BaseException:
        group.leave("has stopped")
        group.join()
        raise
    return group


class Leader:
    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self._engine: LeadingLLM | None = None
        self.failure: str | None = None  # The first that a follower has reported.
        self._is_signalled, self._ending = False, threading.Lock()
        self._last_heard = dict.fromkeys(group.peers, time.monotonic())
        group.handlers |= {
            "beat": lambda peer: self._last_heard.update({peer: time.monotonic()}),
            "signal": lambda number: _later(_ECHO_SECONDS, self._repeat_signal, number),
            "failure": self._hear_failure,
        }
        # A shell starts a background job with SIGINT ignored, but a follower may pass one on.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, do_nothing)
        on_first_signal(self._hear_signal)
        group.exchange("the start")
        _later(0, self._warn_of_silence)

    def start_engine(self, model: str, **settings: Any) -> LeadingLLM:
        """As `LLM` does, but over all processes. The last engine must have been closed."""
        settings |= sizes_for(jax.device_count(), settings)
        self._group.send(("engine", model, settings), self._group.peers)
        self._engine = LeadingLLM(model, lambda: not self._silent(), **settings)
        return self._engine

    def finish(self, status: int, reason: str) -> None:
        """Has the others end. The caller then reports the outcome, and exits."""
        try:
            if self._engine:
                self._engine.close()
        finally:
            self._dismiss(status, reason)
            atexit.register(jax.distributed.shutdown)  # Before any slower work at exit.

    def _dismiss(self, status: int, reason: str) -> None:
        self._ending.acquire()  # Never released: a second thread waits here until the exit.
        self._group.send(("end", status, reason), self._group.peers)
        self._group.leave("has ended")
        self._group.join()

    def _end_now(self, status: int, reason: str) -> None:
        """From another thread. Like a kill, this loses no row that a batch job has written."""
        self._dismiss(status, reason)
        _exit(status, reason)

    def _hear_failure(self, reason: str) -> None:
        if self.failure is None:
            self.failure = reason
            _later(_GRACE_SECONDS, self._end_now, 1, self.failure)

    def _hear_signal(self, stop: signal.Signals) -> None:
        self._is_signalled = True
        # A running job or server has handlers of its own, and takes the time that it needs.
        if signal.getsignal(signal.SIGTERM) is do_nothing:
            grace = _GRACE_SECONDS if stop is signal.SIGINT else 0
            _later(grace, self._end_now, 128 + stop, f"stopped by {stop.name}")

    def _repeat_signal(self, number: int) -> None:
        """A signal to any process counts as one to this. A second would cut the shutdown short."""
        if not (self._is_signalled or self._ending.locked()):
            self._is_signalled = True
            os.kill(os.getpid(), number)

    def _silent(self) -> set[int]:
        since = time.monotonic() - _SILENCE_SECONDS
        return {peer for peer, heard in self._last_heard.items() if heard < since}

    def _warn_of_silence(self) -> None:
        """Silence is no proof of death, since these beats need the GIL. So it only warns."""
        known: set[int] = set()
        while not self._ending.locked():
            for peer in (silent := self._silent()) - known:
                logger.warning(
                    "Process %d is silent. If it has died, JAX ends the others within %d s",
                    peer,
                    HEARTBEAT_SECONDS,
                )
            known = silent
            time.sleep(_BEAT_SECONDS)


def follow(group: ProcessGroup) -> NoReturn:
    """Take part in each engine that process 0 starts, until it ends this process."""
    engines: SimpleQueue[tuple[str, dict[str, Any]]] = SimpleQueue()
    group.handlers |= {
        "engine": lambda model, settings: engines.put((model, settings)),
        "end": lambda status, reason: _later(0, _exit, status, reason and f"process 0: {reason}"),
    }
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, do_nothing)
    on_first_signal(lambda stop: group.send(("signal", int(stop)), [0]))
    group.exchange("the start")
    _later(0, _beat, group)
    try:
        while True:
            model, settings = engines.get()
            FollowingLLM(model, **settings).follow()
    except ProcessLost as error:
        group.send(("failure", str(error)), [0])
    except Exception as error:
        if not isinstance(error, ValueError | OSError | MemoryError):
            logger.exception("This process has failed")
        group.send(("failure", f"process {group.index} has failed: {error!r}"), [0])
    while True:  # Until process 0 answers with the end.
        signal.pause()


def _beat(group: ProcessGroup) -> None:
    while not group.departed:
        group.send(("beat", group.index), [0])
        time.sleep(_BEAT_SECONDS)


def _later(seconds: float, function: Callable[..., None], *arguments: Any) -> None:
    timer = threading.Timer(seconds, function, arguments)
    timer.daemon = True
    timer.start()


def _exit(status: int, reason: str) -> NoReturn:
    """Without Python's clean-up, which would wait for threads that may never return from XLA."""
    try:
        if reason:
            print(f"jaxmind: error: {' '.join(reason.split())}", file=sys.stderr, flush=True)
        sys.stdout.flush()
    finally:
        try:
            jax.distributed.shutdown()  # Or JAX would take this for a death, and abort the others.
        finally:
            os._exit(status)
