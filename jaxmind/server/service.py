"""Admits requests while the queue has room, and submits them to the engine.

Only the event loop touches this state. Only parsing and submitting run in other threads.
"""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from jaxmind.protocol import ApiError, ApiRequest, parse_request
from jaxmind.server.metrics import ServerMetrics
from jaxmind.server.relay import Relay
from jaxmind.server.request_stream import RequestStream
from jaxmind.server.settings import ServerSettings
from jaxmind.server.wire import dump_large, parse_json
from jaxmind.validation import brief, some

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM

TokenizerRoute = Callable[[object, "LLM", Callable[[str], None]], dict[str, Any]]


class Service:
    def __init__(self, llm: "LLM", settings: ServerSettings) -> None:
        self.llm, self.settings = llm, settings
        self.adapters = llm.adapter_names
        self._capacity = llm.config.slots * llm.config.data_parallel_size + settings.max_queue
        # Each open request, and how many sequences it counts as in the queue.
        self._open_streams: dict[RequestStream, int] = {}
        self._admitted = 0
        self.metrics = ServerMetrics(llm, lambda: self._admitted)
        # A pool of its own, so that long prompts and grammars cannot hold up responses.
        self._parsing_pool = ThreadPoolExecutor(thread_name_prefix="jaxmind-parsing")

    @contextmanager
    def open_stream(self) -> Iterator[RequestStream]:
        """A request counts against the queue until its response is sent, which bounds memory."""
        stream = RequestStream(self._relay, self.metrics)
        self._open_streams[stream] = 0
        try:
            yield stream
        finally:
            stream.close()
            self._admitted -= self._open_streams.pop(stream)

    async def start(self, stream: RequestStream, url: str, body: bytearray) -> ApiRequest:
        in_thread = asyncio.get_running_loop().run_in_executor
        self._admit(stream, 1)  # A full server need not even tokenize.
        stream.request = request = await in_thread(self._parsing_pool, self._parse, url, body)
        self._admit(stream, request.sequences)
        await in_thread(self._parsing_pool, stream.submit, request, self.llm)
        return request

    async def ask_tokenizer(self, answer: TokenizerRoute, body: bytearray) -> bytes:
        """Such a request counts as one sequence while it runs, so that their number is bounded."""

        def respond() -> bytes:
            return dump_large(answer(parse_json(body), self.llm, self.check_model))

        with self.open_stream() as stream:
            self._admit(stream, 1)
            return await asyncio.get_running_loop().run_in_executor(self._parsing_pool, respond)

    def check_model(self, name: str) -> None:
        if name not in (models := [self.settings.served_model_name, *self.adapters]):
            served = some(map(repr, models), 8)
            message = f"model={brief(name)} is not served here: use {served}"
            raise ApiError(message, 404, param="model", code="model_not_found")

    def check_health(self) -> None:
        # The cause stays in the log, since /health needs no key.
        if not self.llm.healthy:
            raise ApiError("the engine's loop has died, or lacks a process: see the log", 503)

    def fail_open_requests(self) -> None:
        for stream in self._open_streams:
            stream.fail(ApiError("the server is shutting down", 503))

    def close(self) -> None:
        self._parsing_pool.shutdown(cancel_futures=True)

    @cached_property
    def _relay(self) -> Relay:
        return Relay()  # Made on first use, since it needs the running event loop.

    def _parse(self, url: str, body: bytearray) -> ApiRequest:
        request = parse_request(url, parse_json(body), self.llm, self.settings.defaults)
        if request.model:
            self.check_model(request.model)
        return replace(request, model=request.adapter or self.settings.served_model_name)

    def _admit(self, stream: RequestStream, sequences: int) -> None:
        if sequences > self._capacity:  # No 429, since trying again could never help.
            raise ApiError(
                f"the request asks for {sequences} completions, and the server holds "
                f"{self._capacity} at once (--max-queue): split it"
            )
        admitted = self._admitted - self._open_streams[stream] + sequences
        if admitted > self._capacity:
            raise ApiError("the queue is full: try again later", 429, code="queue_full")
        self._admitted, self._open_streams[stream] = admitted, sequences
