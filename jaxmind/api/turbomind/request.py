"""`ModelRequest`, and the output that it returns at once: to poll, wait for or await."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable, Generator, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from jaxmind.api.turbomind.callbacks import Callbacks
from jaxmind.api.turbomind.dispatcher import Dispatcher
from jaxmind.api.turbomind.generation_config import GenerationConfig
from jaxmind.api.turbomind.inputs import read_inputs
from jaxmind.api.turbomind.tensors import Tensors
from jaxmind.engine.generation import Generation, News
from jaxmind.engine.sessions import SessionParam
from jaxmind.engine.status import Refusal, Status
from jaxmind.interrupts import uninterrupted
from jaxmind.validation import check_instance

_STATUSES = {
    None: Status.OK,
    "stop": Status.FINISH,
    "length": Status.FINISH,
    "abort": Status.CANCEL,
    "error": Status.FAIL,
}


class ModelRequest:
    """A handle for one request after another."""

    def __init__(self, dispatcher: Dispatcher, callbacks: Callbacks, metrics: bool) -> None:
        self._dispatcher, self._callbacks, self._metrics = dispatcher, callbacks, metrics
        self._grammar: Mapping[str, Any] | None = None
        self._latest: Generation | None = None

    def set_grammar(self, response_format: Mapping[str, Any] | None) -> None:
        """For the next `forward` alone, in place of its config's `response_format`."""
        self._grammar = response_format

    def forward(
        self,
        tensors: Mapping[str, Any],
        session: SessionParam | None = None,
        gen_config: GenerationConfig | None = None,
        stream_output: bool = False,
        enable_metrics: bool = True,
        callback: Callable[[], object] | None = None,
    ) -> "RequestOutput":
        """Returns at once. A fault in the tensors, session or grammar shows in the status."""
        config = check_instance("gen_config", gen_config, GenerationConfig)
        dispatcher = self._dispatcher
        dispatcher.gateway.check_open()
        if session is not None:
            check_instance("session", session, SessionParam)
        notify = None if callback is None else partial(self._callbacks.run, callback)
        output = RequestOutput(notify, metrics=enable_metrics and self._metrics)
        grammar, self._grammar, self._latest = self._grammar, None, None
        try:
            response_format = config.response_format if grammar is None else grammar
            config = replace(config, response_format=response_format)
            ids, spans = read_inputs(tensors, dispatcher.intake)
            with uninterrupted():  # Or the session might stay claimed by a turn that never runs.
                generation = dispatcher.prepare(ids, spans, session, config, output._hear)
                generation.streaming, self._latest = bool(stream_output), generation
                output._begin(generation)
                dispatcher.gateway.submit([[generation]])
        except (Refusal, ValueError) as error:
            status = error.status if isinstance(error, Refusal) else Status.INVALID
            output._post(State(status, 0, str(error)))
        return output

    def cancel(self) -> None:
        """Ends the latest request with CANCEL, unless it has finished."""
        if latest := self._latest:
            self._dispatcher.gateway.cancel([latest])
            self._dispatcher.gateway.catch_up()

    def end(
        self, session_id: Hashable, callback: Callable[[Status], object] | None = None
    ) -> Status:
        """Frees a session: OK, INVALID if there is none, or CONFLICT if it is busy."""
        self._dispatcher.gateway.check_open()
        status = self._dispatcher.sessions.end(session_id)
        if callback is not None:
            self._callbacks.run(partial(callback, status))
        return status


@dataclass(frozen=True)
class State:
    status: Status
    seq_len: int  # History, input and output; 0 if the request never ran.
    message: str = ""  # Why it was refused, or failed.


class RequestMetrics:
    """Times are in Unix microseconds."""

    def __init__(self) -> None:
        self.enqueue_time = int(time.time() * 1e6)
        self._generation: Generation | None = None

    @property
    def scheduled_time(self) -> int:
        """When the request first ran; 0 until then."""
        return int((self._generation.scheduled_at or 0) * 1e6) if self._generation else 0

    @property
    def cached_tokens(self) -> int:
        """Tokens of history and input whose KV was already there."""
        return self._generation.cached_tokens if self._generation else 0

    def __repr__(self) -> str:
        names = ("enqueue_time", "scheduled_time", "cached_tokens")
        return f"RequestMetrics({', '.join(f'{n}={getattr(self, n)}' for n in names)})"


class RequestOutput:
    """The state is a mailbox of one slot: a newer state overwrites an unread one, and the callback
    fires only when the slot goes from read to unread. Tensors are valid up to any state seen."""

    def __init__(self, notify: Callable[[], None] | None, *, metrics: bool) -> None:
        self.metrics = RequestMetrics() if metrics else None
        self._tensors = Tensors()
        self.tensors: dict[str, np.ndarray] = self._tensors.by_name
        self._notify = notify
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
        with self._changed:
            if not self._changed.wait_for(lambda: self._state and self._state.status, timeout):
                raise TimeoutError(f"the request is still open after {timeout} s")
            assert self._state
            return self._state

    def __iter__(self) -> Iterator[State]:
        """Each new state, up to the final one."""
        seen = None
        while not (seen and seen.status):
            with self._changed:
                while self._state is seen:
                    self._changed.wait()
                seen = self._state
            assert seen
            yield seen

    async def __aiter__(self) -> AsyncIterator[State]:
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

    def _begin(self, generation: Generation) -> None:
        self._tensors.begin(generation)
        if self.metrics:
            self.metrics._generation = generation

    def _hear(self, news: News) -> None:
        generation, added = news
        seq_len = 0 if generation.scheduled_at is None else len(generation.seq.tokens)
        self._tensors.update(added, seq_len)
        self._post(State(_STATUSES[added.finish_reason], seq_len, added.error or ""))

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
