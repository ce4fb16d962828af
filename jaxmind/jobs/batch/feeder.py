"""Keeps the engine's queue full from a stream of rows, and hands back each row as it finishes."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, NamedTuple

from jaxmind.jobs.batch.formats import Format, RowRequest, Task
from jaxmind.jobs.batch.journal import as_line
from jaxmind.outputs import Delta
from jaxmind.protocol.errors import INPUT_FAULTS
from jaxmind.protocol.plain import engine_failure

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM

_MIN_WAITING = 64
# Each write gives up the GIL, which the engine's thread is slow to return, so rows share one.
_ROWS_PER_TURN = 32


class Line(NamedTuple):
    """A finished row's record, ready to write."""

    content: bytes
    failed: bool
    cut: bool = False
    unfinished: bool = False


@dataclass
class _Flight:
    task: Task
    work: RowRequest
    samples: dict[tuple[int, int], Delta] = field(default_factory=dict)  # By prompt and sample.
    abandoned: bool = False


class Feeder:
    def __init__(self, llm: "LLM", form: Format, tasks: Iterator[Task]) -> None:
        self._llm, self._form, self._tasks = llm, form, tasks
        self._heard: SimpleQueue[tuple[_Flight, int, Delta]] = SimpleQueue()
        # Should every running sequence end in one step, as many again are already waiting.
        running = llm.config.slots * llm.config.data_parallel_size
        self._room = running + max(running, _MIN_WAITING)
        self._open, self._exhausted = 0, False
        self.tokens = 0
        self.engine_failure: str | None = None  # The rows that it struck get no record.

    @property
    def finished(self) -> bool:
        return self._exhausted and not self._open

    def turn(self, patience: float) -> Iterator[Line]:
        """Take in a few rows and, if that leaves no room, wait. Yields what has finished."""
        for _ in range(_ROWS_PER_TURN):
            if self._open >= self._room or not (task := next(self._tasks, None)):
                self._exhausted = self._exhausted or self._open < self._room
                yield from self.collect(patience if self._open else 0)
                return
            try:
                self._submit(task)
            except INPUT_FAULTS as error:
                yield self._failure(task, error)
        yield from self.collect()

    def collect(self, patience: float = 0) -> Iterator[Line]:
        # Only what is there now, so that the caller soon gets its turn to sync or stop.
        for _ in range(self._heard.qsize() or bool(patience)):
            try:
                flight, prompt, delta = self._heard.get(timeout=patience)
            except Empty:
                return
            self._open -= 1
            if not flight.abandoned and (line := self._hear(flight, prompt, delta)):
                yield line

    def _submit(self, task: Task) -> None:
        if task.row.error:
            raise ValueError(task.row.error)
        flight = _Flight(task, work := self._form.build_request(task, self._llm))
        cancels = []
        try:
            for index, prompt in enumerate(work.prompts):
                listener = partial(self._listen, flight, index)
                cancel = self._llm.submit(prompt, work.params, listener, lora_request=work.adapter)
                cancels.append(cancel)
                self._open += work.params.n
        except INPUT_FAULTS:
            flight.abandoned = True
            for cancel in cancels:
                cancel()
            raise

    def _listen(self, flight: _Flight, prompt: int, delta: Delta) -> None:
        self._heard.put((flight, prompt, delta))

    def _hear(self, flight: _Flight, prompt: int, delta: Delta) -> Line | None:
        if cause := engine_failure(delta):
            self.engine_failure = cause
            return None
        self.tokens += len(delta.token_ids)
        flight.samples[prompt, delta.sample] = delta
        prompts, samples = range(len(flight.work.prompts)), range(flight.work.params.n)
        if len(flight.samples) < len(prompts) * len(samples):
            return None
        try:
            record = flight.work.answer([[flight.samples[p, s] for s in samples] for p in prompts])
            summary = self._form.summarize(record)
            return Line(as_line(record), False, summary.cut, summary.unfinished)
        except INPUT_FAULTS as error:
            return self._failure(flight.task, error)

    def _failure(self, task: Task, error: Exception) -> Line:
        try:
            return Line(as_line(self._form.failure(task, error)), failed=True)
        except RecursionError:  # A column that the record carries is nested too deeply to write.
            bare = replace(task, row=replace(task.row, cells={}, salvaged={}))
            return Line(as_line(self._form.failure(bare, error)), failed=True)
