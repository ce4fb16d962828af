"""Answers one completion or chat request, for as long as its client is there."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.requests import Request as Http
from starlette.types import Receive, Scope, Send

from jaxmind.outputs import Delta
from jaxmind.protocol import ApiError, ApiRequest, ResponseStream, build_response
from jaxmind.protocol.response_size import CHUNK_BYTES
from jaxmind.server.backlog import IndexedDeltas
from jaxmind.server.request_stream import RequestStream
from jaxmind.server.service import Service
from jaxmind.server.wire import (
    CLIENT_LEFT,
    EVENT_HEADERS,
    LAST_EVENT,
    dump_large,
    events,
    read_body,
    send_body,
    send_json,
)
from jaxmind.validation import brief

logger = logging.getLogger(__name__)

_SMALL_BYTES, _LARGE_BYTES = 16 << 10, 1 << 20


class CompletionsEndpoint:
    """Plain ASGI, because a FastAPI handler runs on after its client has left."""

    def __init__(self, service: Service, url: str) -> None:
        self._service, self._url = service, url

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http, status = Http(scope, receive), 500
        with self._service.open_stream() as stream:
            try:
                body = await read_body(http, self._service.settings.max_body_bytes)
                status = await _while_connected(self._answer(stream, body, send), receive)
            except ClientDisconnect:
                status = CLIENT_LEFT
            except ApiError as error:
                status = error.status
                raise
            finally:
                self._record(stream, status)

    async def _answer(self, stream: RequestStream, body: bytearray, send: Send) -> int:
        request = await self._service.start(stream, self._url, body)
        body.clear()
        respond = self._send_events if request.stream else self._send_whole
        return await respond(stream, request, send)

    async def _send_whole(self, stream: RequestStream, request: ApiRequest, send: Send) -> int:
        completions: list[list[Delta]] = [[] for _ in request.prompts]
        async for deltas in stream.updates():
            for index, delta in deltas:
                completions[index].append(delta)

        def render() -> bytes:
            return dump_large(build_response(request, completions, self._service.llm))

        await send_json(send, await asyncio.to_thread(render))
        return 200

    async def _send_events(self, stream: RequestStream, request: ApiRequest, send: Send) -> int:
        response, updates = ResponseStream(request, self._service.llm), stream.updates()
        begun: set[tuple[int, int]] = set()  # The choices, by prompt and sample.

        def render(deltas: IndexedDeltas, large: bool) -> bytes:
            return events(
                (chunk for item in deltas for chunk in response.chunks(*item)), large=large
            )

        async def write(deltas: IndexedDeltas) -> None:
            tokens = sum(len(delta.token_ids) for _, delta in deltas)
            size = tokens * request.size.bytes_per_token + CHUNK_BYTES * len(deltas)
            if len(begun) < request.sequences:  # A choice's first chunk reports on its prompt.
                size += request.size.prompt_bytes
                begun.update((index, delta.sample) for index, delta in deltas)
            # A little plain text is quicker to render here than to hand to a thread.
            if size <= _SMALL_BYTES and request.params.logprobs is None:
                body = render(deltas, large=False)
            else:
                body = await asyncio.to_thread(render, deltas, large=size > _LARGE_BYTES)
            await send_body(send, body)

        # The status waits for the first token, so that a bad grammar still gets a 400.
        first = await anext(updates)
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        try:
            await write(first)
            async for deltas in updates:
                await write(deltas)
            status, closing = 200, response.closing_chunks()
        except ApiError as error:
            status, closing = error.status, [error.body()]
        await send_body(send, events(closing) + LAST_EVENT, is_last=True)
        return status

    def _record(self, stream: RequestStream, status: int) -> None:
        seconds, metrics = time.monotonic() - stream.arrived, self._service.metrics
        metrics.requests.labels(self._url, status).inc()
        line = f"{self._url} {status} in {seconds:.2f} s"
        if request := stream.request:
            line += f", {request.id}" + (f" for {brief(request.user)}" if request.user else "")
        if status == 200 and request:
            metrics.request_seconds.observe(seconds)
            line += f", {sum(map(len, request.prompts))} + {stream.generated} tokens"
        logger.info("%s", line)


async def _while_connected(answer: Coroutine[Any, Any, int], receive: Receive) -> int:
    """Cancel `answer` if the client leaves. After the body, `receive` gives only a disconnect."""
    answering, disconnect = asyncio.ensure_future(answer), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((answering, disconnect), return_when=asyncio.FIRST_COMPLETED)
        return answering.result() if answering.done() else CLIENT_LEFT
    finally:
        answering.cancel()
        disconnect.cancel()
