"""The client of an engine that spans processes. Each has one, with the cores on its own devices.

Every process makes the same calls. A request is checked in all of them and runs in one replica,
whose leader sends its updates to the others. After `lead`, process 0 alone makes the calls.
"""

import atexit
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain, count
from queue import SimpleQueue
from typing import Any

from jaxmind.engine import engine_thread as commands
from jaxmind.engine.client import EngineClient
from jaxmind.engine.cluster import mirror
from jaxmind.engine.cluster.fences import Fences
from jaxmind.engine.cluster.group import ProcessGroup
from jaxmind.engine.cluster.lockstep import StepFollower, StepSender
from jaxmind.engine.cluster.samples import OpenSamples, Sample
from jaxmind.engine.core import EngineCore
from jaxmind.engine.engine_thread import PauseWhen, StepStats
from jaxmind.engine.input_processor import InputProcessor
from jaxmind.engine.request_state import Receiver, RequestState
from jaxmind.errors import RequestError
from jaxmind.outputs import Metrics
from jaxmind.scheduling.step import Finish

_PATIENCE = 10  # Seconds that a process which closes, or has failed, waits for the others.
_POLL_SECONDS = 0.01


class ClusterClient(EngineClient):
    spans_processes = True

    def __init__(
        self,
        cores: Mapping[int, EngineCore],
        members: list[list[int]],
        group: ProcessGroup,
        inputs: InputProcessor,
    ) -> None:
        """`members` has each replica's processes, its leader first, and `cores` those here."""
        super().__init__(list(cores.values()))
        self._members, self._group, self._inputs = members, group, inputs
        self._led: dict[int, int] = {}  # For each replica that is led here, its index in `cores`.
        followers = {}
        for index, (replica, core) in enumerate(cores.items()):
            leader, *others = members[replica]
            if leader == group.index:
                self._led[replica] = index
                core.runner.followers = StepSender(group, replica, others) if others else None
            else:
                followers[replica] = StepFollower(core.runner, inputs.adapters.by_key)
        leaders = [processes[0] for processes in members]
        self._fences = Fences([core.runner for core in self.cores], group)
        self._samples = OpenSamples(
            group, leaders, lambda replica: cores[replica].metrics, self._fences.await_steps
        )
        self._numbers, self._is_led = count(), False
        self._has_told = False  # After `lead`, of the call that is about to pause.
        self._calls: SimpleQueue[tuple[Any, ...] | None] = SimpleQueue()
        group.handlers |= {
            "step": lambda replica, *step: followers[replica].execute(*step),
            "masks": lambda replica, masks: followers[replica].sample(masks),
            "submit": self._take_over,
            "cancel": self._cancel_numbers,
            "update": self._samples.absorb,
            "measure": self._send_metrics,
            "metrics": self._samples.note_metrics,
            "call": lambda *call: self._calls.put(call),
        }
        group.on_departure, group.on_difference = self._end_what_is_lost, self._count_anew
        for replica_thread in self.replicas:
            replica_thread.on_death = lambda error: group.leave(f"has failed: {error!r}")
        self._fences.await_caller()
        self._finish_together("LLM()")
        atexit.register(self.close)

    @property
    def healthy(self) -> bool:
        return super().healthy and not self._group.departed

    @property
    def has_requests(self) -> bool:
        return bool(self._samples.by_number)

    def agree(self, call: str, **facts: Any) -> None:
        self.check_open()
        if not self._is_led:
            self._group.agree(call, facts)

    def _count_anew(self, number: int) -> None:
        """Processes that differ in a call may have made different numbers of samples for it."""
        self._numbers, self._inputs.unseeded = count(number << 32), count(number << 32)

    # One process for all.

    def lead(self) -> None:
        """In process 0, while the others `follow`. Its requests are then its own business."""
        self.agree("lead() or follow()")
        self._is_led, self._samples.audience = True, []

    def tell(self, *call: Any) -> None:
        """After `lead`, and before any call that pauses: has the others make that call too."""
        self._group.send(("call", *call), self._group.peers)
        self._has_told = True

    def follow(self, make_call: Callable[..., object]) -> None:
        """Work for process 0, and make the calls that it tells of, until it closes the engine."""
        self._samples.audience = [0]
        self.agree("lead() or follow()")
        self._is_led = True
        while call := self._calls.get():
            make_call(*call)
        if call is None:
            self._group.check_whole()

    # Requests.

    def submit(
        self, groups: Iterable[list[RequestState]], receiver: Receiver, *, background: bool = True
    ) -> None:
        self._refuse_fork()
        with self._lock:
            if self._closed:
                return super().submit(groups, receiver)
            if not self.has_requests:  # Only then may the caller have run programs of its own.
                self._fences.await_caller()
            # They are known before any other process can send word of them.
            samples = [
                [self._samples.add(Sample(next(self._numbers), state, receiver)) for state in group]
                for group in groups
            ]
            try:
                replicas = self._choose_replicas(samples)
            except BaseException:
                for sample in chain.from_iterable(samples):
                    if sample.number in self._samples.by_number:
                        self._samples.remove(sample)
                raise
            self._start(zip(replicas, samples, strict=True), background=background)

    def _choose_replicas(self, samples: list[list[Sample]]) -> list[int]:
        """Process 0 chooses for all, since each sees the loads change at other times."""
        chosen = []
        for group in samples if self._group.index == 0 else ():
            chosen.append(self._samples.least_loaded())
            self._samples.assign(group, chosen[-1])
        if self._is_led:
            return chosen
        facts = mirror.digests([sample.state for sample in chain.from_iterable(samples)])
        return self._group.agree("a batch of requests", facts, offer=chosen)

    def _start(self, groups: Iterable[tuple[int, list[Sample]]], *, background: bool) -> None:
        here, elsewhere, states = [], defaultdict(list), []
        for replica, samples in groups:
            self._samples.assign(samples, replica)
            states += (own := [sample.state for sample in samples])
            if replica in self._led:
                here.append((self._led[replica], own))
            elif self._is_led:
                described = replica, samples[0].number, mirror.describe_requests(own)
                elsewhere[self._members[replica][0]].append(described)
        for leader, described_groups in elsewhere.items():
            self._group.send(("submit", described_groups), [leader])
        self._enqueue(here, self._samples, background=background)
        self.cancel(state for state in states if state.is_cancelled)
        if self._group.departed:
            self._end_what_is_lost()

    def _take_over(self, groups: list[tuple[int, int, list[mirror.Record]]]) -> None:
        """Run requests for process 0."""
        started = []
        for replica, first_number, records in groups:
            states = enumerate(mirror.rebuild_requests(records, self._inputs), first_number)
            started.append((replica, [self._samples.add(Sample(*x, None)) for x in states]))
        self._start(started, background=True)

    def cancel(self, states: Iterable[RequestState]) -> None:
        super().cancel(states := list(states))
        by_leader = defaultdict(list)
        for sample in filter(None, map(self._samples.by_state.get, states)):
            if (leader := self._samples.leader_of(sample)) not in (None, self._group.index):
                by_leader[leader].append(sample.number)
        for leader, numbers in by_leader.items():
            self._group.send(("cancel", numbers), [leader])

    def _cancel_numbers(self, numbers: list[int]) -> None:
        samples = filter(None, map(self._samples.by_number.get, numbers))
        super().cancel(sample.state for sample in samples)

    def step(self) -> StepStats:
        """Of the replicas that are led here. If they are idle, wait a little for the others."""
        self._samples.has_news.clear()
        stats = super().step()
        if not stats.num_computed:
            self._samples.has_news.wait(_POLL_SECONDS)
        return stats

    def metrics(self) -> list[Metrics]:
        """Any process may ask alone. The replicas elsewhere are as of their last finish, except
        after `lead`: process 0 then asks for them, since a server must show what is running."""
        here = super().metrics()
        if self._is_led and not self._group.departed:
            self._samples.refresh_metrics()
        latest = self._samples.metrics | {replica: here[i] for replica, i in self._led.items()}
        return [latest[replica] for replica in range(len(self._members))]

    def _send_metrics(self, asker: int) -> None:
        self._group.send(("metrics", self._own_metrics()), [asker])

    def _own_metrics(self) -> dict[int, dict[str, Any]]:
        """Of the replicas that are led here, in a form that can be sent."""
        return {replica: dict(self.cores[index].metrics) for replica, index in self._led.items()}

    # Pausing and ending.

    @contextmanager
    def paused(self, when: PauseWhen = PauseWhen.NOW) -> Iterator[None]:
        if self._is_led and self._group.index == 0 and not self._has_told:
            raise RuntimeError("the other processes follow this one, and would not make this call")
        self._has_told = False
        with super().paused(when):
            # A leader's word comes after its steps, so its followers have started them all.
            self._group.exchange("a pause")
            try:
                self._fences.await_steps()
                self._group.check_whole()
                yield
                self._fences.await_caller()
            except Exception as error:
                with suppress(TimeoutError, RuntimeError, ValueError):
                    self._finish_together("the end of a pause", error)
                raise
            except BaseException as error:
                self._group.leave(f"has been stopped: {error!r}")
                raise
            self._finish_together("the end of a pause")

    def _finish_together(self, call: str, error: Exception | None = None) -> None:
        """The engine outlives an error only if every process has had one, as from bad input."""
        for core in self.cores:
            core.measure()
        own, patience = self._own_metrics(), _PATIENCE if error else None
        try:
            shares = self._group.exchange(call, (error and repr(error), own), patience)
        except ValueError as difference:  # Another process is still in the middle of the work.
            self._group.leave(f"has failed: {error or difference!r}")
            raise
        for _, measured in shares:
            self._samples.metrics |= {replica: Metrics(**x) for replica, x in measured.items()}
        failed = {index: fault for index, (fault, _) in enumerate(shares) if fault}
        if 0 < len(failed) < len(shares):
            self._group.leave("cannot go on after process {} had {}".format(*failed.popitem()))
            self._group.check_whole()

    def _end_what_is_lost(self) -> None:
        """The samples whose leaders are out of reach, and the replicas that lack a process."""
        group = self._group
        gone = set(group.peers) if group.index in group.departed else set(group.departed)
        finish = Finish("error", RequestError(group.first_departure, "engine_error"))
        self._samples.end_those_led_by(gone, finish, self.cores[0].runner.weight_version)
        for replica, index in self._led.items():
            if gone & set(self._members[replica]):
                self.replicas[index].inbox.put(commands.Fail(finish))
        self._calls.put(None)

    def close(self) -> None:
        """With the others if they close too, so that no step is left waiting for this process."""
        self._refuse_fork()
        self._refuse_reentry()
        atexit.unregister(self.close)
        if self._is_led and self._group.index == 0:
            self.tell()
        try:
            with suppress(TimeoutError, RuntimeError, ValueError):
                self._group.exchange("close()", timeout=_PATIENCE)
                with self.paused():
                    for core in self.cores:
                        core.sleep(frees_pool=False)
                super().close()
                self._group.exchange("close()")  # It follows the open requests' last updates.
        finally:
            self._group.leave("has closed it")
            self._group.join(_PATIENCE)  # Meanwhile, the steps that leaders have begun still run.
            super().close()
