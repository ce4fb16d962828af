"""The open samples of an engine that spans processes, and the way from each to its receivers."""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from jaxmind.engine.cluster import mirror
from jaxmind.engine.cluster.group import ProcessGroup
from jaxmind.engine.request_state import Receiver, RequestState, RequestUpdate
from jaxmind.outputs import Metrics
from jaxmind.scheduling.step import Finish

_METRICS_PATIENCE = 1  # Seconds. After that, the last figures stand.


@dataclass
class Sample:
    number: int  # The same in every process.
    state: RequestState
    receiver: Receiver | None  # None if the caller is only in another process.
    replica: int | None = None
    rows_sent: dict[str, int] = field(default_factory=dict)


class OpenSamples:
    def __init__(
        self,
        group: ProcessGroup,
        leaders: list[int],
        measure: Callable[[int], Metrics],
        await_steps: Callable[[], None],
    ) -> None:
        """`leaders` has each replica's. `measure` gives the metrics of one that is led here."""
        self._group, self._leaders, self._measure = group, leaders, measure
        self._await_steps = await_steps
        self.audience = group.peers  # Who gets the updates of the samples that run here.
        self.by_number: dict[int, Sample] = {}
        self.by_state: dict[RequestState, Sample] = {}
        self.metrics: dict[int, Metrics] = {}  # Of each replica, as of its last finished sample.
        self._unanswered, self._answered = 0, threading.Condition()  # Requests for metrics.
        self.has_news = threading.Event()
        self._load, self._lock = Counter[int](), threading.RLock()

    def add(self, sample: Sample) -> Sample:
        self.by_number[sample.number] = self.by_state[sample.state] = sample
        return sample

    def assign(self, samples: list[Sample], replica: int) -> None:
        with self._lock:
            for sample in samples:
                if sample.replica is None and sample.number in self.by_number:
                    sample.replica = replica
                    self._load[replica] += 1

    def least_loaded(self) -> int:
        return min(range(len(self._leaders)), key=self._load.__getitem__)

    def leader_of(self, sample: Sample) -> int | None:
        return None if sample.replica is None else self._leaders[sample.replica]

    def remove(self, sample: Sample) -> None:
        with self._lock:
            del self.by_number[sample.number], self.by_state[sample.state]
            if sample.replica is not None:
                self._load[sample.replica] -= 1

    def receive(self, update: RequestUpdate) -> None:
        """From the output thread of a replica that is led here."""
        sample = self.by_state[update.state]
        assert sample.replica is not None
        try:
            if self.audience:
                record = mirror.export_update(update, sample.rows_sent)
                if update.finish_reason:
                    record["metrics"] = sample.replica, dict(self._measure(sample.replica))
                self._group.send(("update", sample.number, record), self.audience)
        except Exception as error:  # The others would wait for this update forever.
            self._group.leave(f"has failed: {error!r}")
        self._deliver(sample, update)

    def absorb(self, number: int, record: mirror.Record) -> None:
        """From the leader of a replica elsewhere."""
        with self._lock:
            if "metrics" in record:
                replica, metrics = record["metrics"]
                self.metrics[replica] = Metrics(**metrics)
            if sample := self.by_number.get(number):
                self._deliver(sample, mirror.absorb_update(sample.state, record))
        self.has_news.set()

    def refresh_metrics(self) -> None:
        others = set(self._leaders) - {self._group.index}
        with self._answered:
            self._unanswered += len(others)
            self._group.send(("measure", self._group.index), others)
            self._answered.wait_for(lambda: not self._unanswered, _METRICS_PATIENCE)

    def note_metrics(self, measured: dict[int, mirror.Record]) -> None:
        with self._answered:
            self.metrics |= {replica: Metrics(**x) for replica, x in measured.items()}
            self._unanswered -= 1
            self._answered.notify_all()

    def end_those_led_by(self, processes: set[int], finish: Finish, version: int) -> None:
        with self._lock:
            for sample in list(self.by_number.values()):
                if self.leader_of(sample) in processes:
                    self._deliver(sample, mirror.last_update(sample.state, finish, version))

    def _deliver(self, sample: Sample, update: RequestUpdate) -> None:
        if update.finish_reason:
            self.remove(sample)
            # The caller may now run its own programs, and a surplus step may still be under way.
            # One that has failed would never end.
            has_failed = update.error and update.error.code == "engine_error"
            if not (self.by_number or has_failed):
                self._await_steps()
        if sample.receiver:
            sample.receiver.receive(update)
