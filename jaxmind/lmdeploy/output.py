"""What `forward` returns at once: to poll, wait for or await."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from jaxmind.engine.request_state import RequestState, RequestUpdate
from jaxmind.lmdeploy.status import Status
from jaxmind.lmdeploy.tensors import OutputTensors
from jaxmind.scheduling.sequence import Sequence

logger = logging.getLogger(__name__)

_STATUSES = {
    None: Status.OK,
    "stop": Status.FINISH,
    "length": Status.FINISH,
    "abort": Status.CANCEL,
    "error": Status.FAIL,
}


@dataclass(frozen=True)
class State:
    status: Status
    seq_len: int  # History, input and output; 0 if the request never ran.
    message: str = ""  # Why it was refused, or failed.


class RequestMetrics:
    """Times are in Unix microseconds."""

    def __init__(self) -> None:
        self.enqueue_time = int(time.time() * 1e6)
        self._seq: Sequence | None = None

    @property
    def scheduled_time(self) -> int:
        """When the request first ran; 0 until then."""
        return int((self._seq.scheduled_at or 0) * 1e6) if self._seq else 0

    @property
    def cached_tokens(self) -> int:
        """Tokens of history and input whose KV was already there."""
        return self._seq.num_cached_tokens if self._seq else 0

    def __repr__(self) -> str:
        names = ("enqueue_time", "scheduled_time", "cached_tokens")
        return f"RequestMetrics({', '.join(f'{n}={getattr(self, n)}' for n in names)})"


class RequestOutput:
    """The state is a mailbox of one slot: a newer state overwrites an unread one, and the callback
    fires only when the slot goes from read to unread. Tensors are valid up to any state seen."""

    def __init__(
        self, notify: Callable[[], None] | None, started: threading.Event, *, metrics: bool
    ) -> None:
        self.metrics = RequestMetrics() if metrics else None
        self._tensors = OutputTensors()
        self.tensors: dict[str, np.ndarray] = self._tensors.by_name
        self._notify, self._started = notify, started
        self._state: State | None = None
        self._unread = False
        self._changed = threading.Condition()
        self._wakers: list[Callable[[], None]] = []

    @property
    def state(self) -> State | None:
        """The latest state, or None before the first. This counts as reading it."""
        with self._changed:
            self._unread = False
            return self._state

    def consume(self) -> State | None:
        """The latest state, unless it has been read."""
        with self._changed:
            return self.state if self._unread else None

    def wait(self, timeout: float | None = None) -> State:
        """The final state. After a TimeoutError the request runs on."""
        self._warn_unless_started()
        with self._changed:
            if not self._changed.wait_for(lambda: self._state and self._state.status, timeout):
                raise TimeoutError(f"the request is still open after {timeout} s")
            assert self._state
            return self._state

    def __iter__(self) -> Iterator[State]:
        """Each new state, up to the final one."""
        self._warn_unless_started()
        seen = None
        while not (seen and seen.status):
            with self._changed:
                while self._state is seen:
                    self._changed.wait()
                seen = self._state
            assert seen
            yield seen

    async def __aiter__(self) -> AsyncIterator[State]:
        self._warn_unless_started()
        seen, loop = None, asyncio.get_running_loop()
        while not (seen and seen.status):
            changed = asyncio.Event()
            with self._changed:
                if (latest := self._state) is seen:
                    self._wakers.append(partial(_wake, loop, changed))
            if latest and latest is not seen:
                yield (seen := latest)
            else:
                await changed.wait()

    def __await__(self) -> Generator[Any, None, State]:
        async def final() -> State:
            async for _ in self:
                pass
            return self.wait()

        return final().__await__()

    def _warn_unless_started(self) -> None:
        """No error, since another thread may be about to start it."""
        if self._state is None and not self._started.is_set():
            logger.warning("Waiting for an engine that has not been started: call engine.start()")

    def _begin(self, state: RequestState) -> None:
        self._tensors.begin(state)
        if self.metrics:
            self.metrics._seq = state.seq

    def _update(self, update: RequestUpdate) -> None:
        state, seq_len = update.state, 0
        if state.seq.scheduled_at is not None:
            seq_len = len(state.request.prompt) + len(state.tokens)
        self._tensors.update(update, seq_len)
        self._post(State(_STATUSES[update.finish_reason], seq_len, str(update.error or "")))

    def _post(self, state: State) -> None:
        with self._changed:
            was_unread, wakers = self._unread, self._wakers
            self._state, self._unread, self._wakers = state, True, []
            self._changed.notify_all()
        for wake in wakers:
            wake()
        if self._notify and not was_unread:
            self._notify()


def _wake(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    with suppress(RuntimeError):  # The waiter's event loop has been closed.
        loop.call_soon_threadsafe(event.set)
