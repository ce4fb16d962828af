"""One request's stay in the engine. Once it is closed, nothing of it remains there."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TYPE_CHECKING

from jaxmind.outputs import Delta
from jaxmind.protocol import ApiError, ApiRequest
from jaxmind.protocol.errors import check_outcome
from jaxmind.server.metrics import ServerMetrics
from jaxmind.server.relay import Relay

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM

IndexedDeltas = list[tuple[int, Delta]]  # Each with the index of its prompt.


class RequestStream:
    """News piles up here for as long as the client takes to read it, so the engine never waits."""

    def __init__(self, relay: Relay, metrics: ServerMetrics) -> None:
        self.request: ApiRequest | None = None  # Until it has been parsed.
        self.arrived = time.monotonic()
        self.generated = 0
        self._relay, self._metrics = relay, metrics
        self._cancels: list[Callable[[], None]] = []
        self._unread: IndexedDeltas = []
        self._started_prompts: set[int] = set()
        self._changed = asyncio.Event()
        self._failure: ApiError | None = None
        self._unfinished, self._closed = 0, False

    def submit(self, request: ApiRequest, llm: "LLM") -> None:
        """Runs in a worker thread, since a grammar takes time to compile."""
        self._unfinished = request.sequences
        for index, prompt in enumerate(request.prompts):
            listener = partial(self._relay.call, self._on_delta, index)
            try:
                cancel = llm.submit(prompt, request.params, listener, stream=request.stream)
            except ValueError as error:
                raise ApiError(str(error)) from None
            self._cancels.append(cancel)
            if self._closed:  # Meanwhile, and so perhaps without seeing this prompt.
                cancel()
                return

    async def updates(self) -> AsyncIterator[IndexedDeltas]:
        """Yields all that is new each time, until every sample has finished or one has failed."""
        while self._unfinished or self._unread or self._failure:
            if self._unread:
                deltas, self._unread = self._unread, []
                yield deltas
            elif self._failure:
                raise self._failure
            else:
                await self._changed.wait()
                self._changed.clear()

    def fail(self, error: ApiError) -> None:
        self._failure = self._failure or error
        self._changed.set()
        self.close()

    def close(self) -> None:
        self._closed = True
        while self._cancels:
            self._cancels.pop()()

    def _on_delta(self, index: int, delta: Delta) -> None:
        if self.request and delta.token_ids:
            self._count(self.request, index, len(delta.token_ids))
        if self._closed:
            return
        try:
            check_outcome(delta)
        except ApiError as error:
            self.fail(error)
        else:
            self._unfinished -= delta.finish_reason is not None
            self._unread.append((index, delta))
            self._changed.set()

    def _count(self, request: ApiRequest, index: int, tokens: int) -> None:
        if request.stream and not self._started_prompts:
            self._metrics.first_token_seconds.observe(time.monotonic() - self.arrived)
        if index not in self._started_prompts:
            self._started_prompts.add(index)
            self._metrics.prompt_tokens.inc(len(request.prompts[index]))
        if not request.echo_only:
            self.generated += tokens
            self._metrics.generated_tokens.inc(tokens)
