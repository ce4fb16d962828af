"""The thread that runs a replica's core. Other threads reach it only through its inbox.

It steps for as long as some request runs in the background, and otherwise only when asked to.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from enum import Enum, auto
from queue import SimpleQueue
from typing import NamedTuple

from jaxmind.engine.core import CoreOutput, EngineCore
from jaxmind.engine.output_thread import OutputThread
from jaxmind.errors import RequestError
from jaxmind.request import SessionKV
from jaxmind.runtime.devices import allow_host_transfers
from jaxmind.scheduling.sequence import Sequence
from jaxmind.scheduling.step import Finish

logger = logging.getLogger(__name__)

CLOSED = "the engine is closed: create a new one"


def closing_finish() -> Finish:
    return Finish("abort", RequestError(CLOSED, "engine_error"))


class StepStats(NamedTuple):
    num_computed: int = 0
    num_sampled: int = 0
    has_prefill: bool = False


class Add(NamedTuple):
    seqs: list[Sequence]


class RunInBackground(NamedTuple):
    seq_ids: list[int]


class Abort(NamedTuple):
    seq_ids: list[int]


class ForgetKV(NamedTuple):
    session_kv: SessionKV


class Step(NamedTuple):
    done: Future[StepStats]  # Set once the step's updates have been delivered.


class Sync(NamedTuple):
    done: threading.Event  # Set once the earlier commands show in the metrics.


class PauseWhen(Enum):
    """How far a replica steps before it pauses."""

    NOW = auto()
    CAUGHT_UP = auto()  # Before KV is dropped: all that lost theirs last time have a new token.
    SETTLED = auto()  # Before the weights change under the KV.
    IDLE = auto()  # Every open request has finished.


class Pause(NamedTuple):
    paused: threading.Event
    resumed: threading.Event
    when: PauseWhen


class Start(NamedTuple):
    """Background requests wait for this."""


class Fail(NamedTuple):
    finish: Finish  # For every request, now and later.


class Stop(NamedTuple):
    closes: bool  # Whether to end the open requests and free the device's memory first.


Command = Add | RunInBackground | Abort | ForgetKV | Step | Sync | Pause | Start | Fail | Stop


class EngineThread:
    def __init__(self, core: EngineCore) -> None:
        self.core, self.outputs = core, OutputThread()
        self.fatal_error: Finish | None = None  # How every request ends, once the core is lost.
        self.on_death: Callable[[BaseException], None] = lambda error: None
        # This queue needs no lock. A dropped stream cancels from wherever the garbage collector
        # happens to run, and that may be the middle of a step.
        self.inbox: SimpleQueue[Command] = SimpleQueue()
        self._background: set[int] = set()
        self._unprocessed_step: Future[list[int]] | None = None  # At the output thread.
        self._latest_output = self.outputs.put(CoreOutput({}, 0))
        self._has_started = self._has_stopped = False
        self._thread = threading.Thread(target=self._run, name="jaxmind-engine", daemon=True)
        self._thread.start()

    def join(self) -> None:
        """Wait for a Stop to take effect, unless that would be a thread waiting for itself."""
        threads = self._thread, self.outputs.thread
        if threading.current_thread() not in threads:
            for thread in threads:
                thread.join()

    @allow_host_transfers()
    def _run(self) -> None:
        while not self._has_stopped:
            if not self._has_work:
                self._handle(self.inbox.get())  # Sleeps until there is a command.
            # Only the commands that are there now, or a steady flow of them would stop the steps.
            for _ in range(self.inbox.qsize()):
                self._handle(self.inbox.get())
            if self._has_work:
                self._step()
            if not self._has_work:
                self._await_outputs()
        self.outputs.stop()

    @property
    def _has_work(self) -> bool:
        return bool(self._background) and self._has_started and not self.core.asleep

    def _handle(self, command: Command) -> None:
        try:
            self._apply(command)
        except BaseException as error:
            self._give_up(error)

    def _apply(self, command: Command) -> None:
        core = self.core
        match command:
            case Add(seqs) if self.fatal_error:
                self._emit(core.end([seq.id for seq in seqs], self.fatal_error))
            case Add(seqs):
                for seq in seqs:
                    core.scheduler.add(seq)
                core.measure()
            case RunInBackground(seq_ids):
                self._background.update(i for i in seq_ids if i in core.scheduler.seqs)
            case Abort(seq_ids):
                self._emit(core.end(seq_ids, Finish("abort")))
            case ForgetKV(session_kv):
                core.scheduler.pool.forget(session_kv.keys)
            case Step(done):
                stats = self._step()
                self._await_outputs()
                wait([self._latest_output])
                done.set_result(stats)
            case Sync(done):
                core.measure()
                done.set()
            case Pause(paused, resumed, when):
                while not (self._may_pause(when) or resumed.is_set()):
                    self._step(settling=when is PauseWhen.SETTLED)
                self._await_outputs()
                wait([self._latest_output])
                paused.set()
                resumed.wait()
                core.measure()
            case Start():
                self._has_started = True
            case Fail(finish):
                self._end_all(finish)
            case Stop(closes):
                self._has_started, self._has_stopped = False, True
                if closes:
                    self._end_all(closing_finish())
                    core.runner.close()

    def _may_pause(self, when: PauseWhen) -> bool:
        core = self.core
        if core.asleep or self.fatal_error:  # No step could run.
            return True
        match when:
            case PauseWhen.NOW:
                return True
            case PauseWhen.CAUGHT_UP:
                return not core.is_set_back
            case PauseWhen.SETTLED:
                return core.is_settled
            case PauseWhen.IDLE:
                return not core.scheduler.seqs

    def _step(self, *, settling: bool = False) -> StepStats:
        if self.core.asleep or self.fatal_error:
            return StepStats()
        try:
            core_output = self.core.step_to_settle() if settling else self.core.step()
        except BaseException as error:
            self._give_up(error)
            return StepStats()
        # In the background, stop strings in step N take effect after step N+1. If they did as soon
        # as they were found, batches would depend on timing, and so would rounding in 16 bits.
        processed = self._emit(core_output) if core_output.needs_output_thread else None
        self._await_outputs()
        self._unprocessed_step = processed
        _, _, step, output = core_output
        if not (step and output):
            return StepStats()
        return StepStats(int(step.num_tokens.sum()), int(output.counts.sum()), step.has_prefill)

    def _emit(self, core_output: CoreOutput) -> Future[list[int]]:
        self._background.difference_update(core_output.finished)
        self._latest_output = self.outputs.put(core_output)
        return self._latest_output

    def _await_outputs(self) -> None:
        """Wait for the output thread to deal with the earlier step, and end what it has ended."""
        processed, self._unprocessed_step = self._unprocessed_step, None
        try:
            if processed and (ended := processed.result()):
                self._emit(self.core.end(ended, Finish("stop")))
        except BaseException as error:
            self._give_up(error)

    def _give_up(self, error: BaseException) -> None:
        logger.error("The engine cannot go on, and its requests fail", exc_info=error)
        cause = RequestError(f"the engine's loop has died: {error!r}", "engine_error")
        self._end_all(Finish("error", cause))
        self.on_death(error)

    def _end_all(self, finish: Finish) -> None:
        self.fatal_error = self.fatal_error or finish
        core_output = self.core.abandon(finish)
        # The output thread may also know of some that the core lost while it failed.
        core_output.finished.update(dict.fromkeys(list(self.outputs.states), finish))
        self._emit(core_output)
