"""One request's link to the engine. Once it is closed, nothing of the request remains there."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TYPE_CHECKING

from jaxmind.outputs import Delta
from jaxmind.protocol import ApiError, ApiRequest
from jaxmind.protocol.errors import check_outcome
from jaxmind.server.backlog import Backlog, IndexedDeltas
from jaxmind.server.metrics import ServerMetrics
from jaxmind.server.relay import Relay

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM


class RequestStream:
    """Output waits in a backlog until the client reads it, so the engine never has to wait."""

    _backlog: Backlog  # Set by `submit`.

    def __init__(self, relay: Relay, metrics: ServerMetrics) -> None:
        self.request: ApiRequest | None = None  # None until it has been parsed.
        self.arrived = time.monotonic()
        self.generated = 0
        self._relay, self._metrics = relay, metrics
        self._cancels: list[Callable[[], None]] = []
        self._started_prompts: set[int] = set()
        self._changed = asyncio.Event()
        self._failure: ApiError | None = None
        self._unfinished, self._closed = 0, False

    def submit(self, request: ApiRequest, llm: "LLM") -> None:
        """Runs in a worker thread, since a grammar takes time to compile."""
        self._unfinished = request.sequences
        self._backlog = Backlog(request, llm.max_model_len)
        every_step = self._backlog.wants_every_step
        for index, prompt in enumerate(request.prompts):
            listener = partial(self._relay.call, self._on_delta, index)
            try:
                cancel = llm.submit(
                    prompt,
                    request.params,
                    listener,
                    stream=every_step,
                    lora_request=request.adapter,
                )
            except ValueError as error:
                raise ApiError(str(error)) from None
            self._cancels.append(cancel)
            if self._closed:  # `close` ran during the submission, and may have missed this prompt.
                cancel()
                return

    async def updates(self) -> AsyncIterator[IndexedDeltas]:
        """Yields all that is new each time, until every sample has finished or one has failed."""
        while True:
            if deltas := self._backlog.take():
                yield deltas
            elif self._failure:
                raise self._failure
            elif not self._unfinished:
                return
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
            self._backlog.add(index, delta)
        except ApiError as error:
            self.fail(error)
        else:
            self._unfinished -= delta.finish_reason is not None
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
