"""How a caller runs requests and reads their updates, in its own thread."""

import math
from collections.abc import Generator, Iterable
from contextlib import suppress
from itertools import chain
from queue import Empty, SimpleQueue

from jaxmind.engine.client import EngineClient
from jaxmind.engine.request_state import RequestState, RequestUpdate

SampleGroups = list[list[RequestState]]


class Collector:
    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._updates: SimpleQueue[RequestUpdate] = SimpleQueue()
        self.unfinished: set[RequestState] = set()  # Their last updates have not been read.

    def receive(self, update: RequestUpdate) -> None:
        self._updates.put(update)

    def submit(self, groups: SampleGroups, *, background: bool = True) -> None:
        for group in groups:
            self.unfinished.update(group)
        self._client.submit(groups, self, background=background)

    def cancel(self) -> None:
        self._client.cancel(self.unfinished)

    def ready(self) -> Generator[RequestUpdate, None, None]:
        """The updates that have arrived. Does not wait."""
        with suppress(Empty):
            while True:
                yield self._take(block=False)

    def wait(self) -> Generator[RequestUpdate, None, None]:
        """Every update, until all that runs in the background has finished."""
        while self.unfinished:
            if self._updates.empty():
                self._client.check_may_wait()
            yield self._take(block=True)

    def run(
        self, batches: Iterable[SampleGroups], *, backlog: float = math.inf, lazy: bool = False
    ) -> Generator[RequestUpdate, None, None]:
        """Submit the batches, and yield every update. However this ends, none of its requests
        stays behind in the engine.

        Exactly one step separates two batches, or more while `backlog` samples are open. The device
        then works while the next batch is prepared, and batching does not depend on timing.
        If `lazy`, the engine also steps no further than the reader has read.
        """
        num_aborts = self._client.num_aborts
        if lazy and self._client.spans_processes:
            # Readers may stop at any update, and each process gets those at its own pace.
            batches = [list(chain.from_iterable(batches))]
        try:
            for groups in batches:
                self.submit(groups, background=False)
                if self._client.num_aborts != num_aborts:
                    self.cancel()
                yield from self._step()
                while len(self.unfinished) >= backlog:
                    yield from self._step()
            while lazy and self.unfinished:
                yield from self._step()
            self._client.run_in_background(self.unfinished)
            yield from self.wait()
        finally:
            self.cancel()

    def _step(self) -> Generator[RequestUpdate, None, None]:
        if self._updates.empty():
            self._client.step()
        yield from self.ready()

    def _take(self, *, block: bool) -> RequestUpdate:
        update = self._updates.get(block)
        if update.finish_reason:
            self.unfinished.discard(update.state)
        return update
