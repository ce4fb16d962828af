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
from jaxmind.server.request_stream import IndexedDeltas, RequestStream
from jaxmind.server.service import Service
from jaxmind.server.wire import EVENT_HEADERS, LAST_EVENT, events, json_response, read_body
from jaxmind.validation import brief

logger = logging.getLogger(__name__)

_CLIENT_LEFT = 499  # As nginx logs it.
_FEW_DELTAS = 64


class CompletionsEndpoint:
    """Plain ASGI, because a FastAPI handler runs on after its client has left."""

    def __init__(self, service: Service, url: str) -> None:
        self._service, self._url = service, url

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http, status = Http(scope, receive), 500
        with self._service.open_stream() as stream:
            try:
                body = await read_body(http, self._service.settings.max_body_bytes)
                status = await _while_connected(self._answer(stream, body, http, send), receive)
            except ClientDisconnect:
                status = _CLIENT_LEFT
            except ApiError as error:
                status = error.status
                raise
            finally:
                self._record(stream, status)

    async def _answer(self, stream: RequestStream, body: bytearray, http: Http, send: Send) -> int:
        request = await self._service.start(stream, self._url, body)
        body.clear()
        if request.stream:
            return await self._stream(stream, request, send)
        completions: list[list[Delta]] = [[] for _ in request.prompts]
        async for deltas in stream.updates():
            for index, delta in deltas:
                completions[index].append(delta)
        response = await asyncio.to_thread(
            lambda: json_response(build_response(request, completions, self._service.llm))
        )
        await response(http.scope, http.receive, send)
        return 200

    async def _stream(self, stream: RequestStream, request: ApiRequest, send: Send) -> int:
        response_stream, updates = ResponseStream(request, self._service.llm), stream.updates()
        scored = request.params.logprobs is not None or request.show_prompt_logprobs

        def render(deltas: IndexedDeltas) -> bytes:
            return events(chunk for item in deltas for chunk in response_stream.chunks(*item))

        async def write(deltas: IndexedDeltas) -> None:
            # A little text is quicker to render than to hand to a thread.
            bulky = scored or len(deltas) > _FEW_DELTAS
            body = await asyncio.to_thread(render, deltas) if bulky else render(deltas)
            await send({"type": "http.response.body", "body": body, "more_body": True})

        first = await anext(updates)  # Until now a failure, such as a bad grammar, has a status.
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        try:
            await write(first)
            async for deltas in updates:
                await write(deltas)
            status, closing = 200, response_stream.closing_chunks()
        except ApiError as error:
            status, closing = error.status, [error.body()]
        await send({"type": "http.response.body", "body": events(closing) + LAST_EVENT})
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
    """With the body read, all that is left to receive is that the exchange is over."""
    answering, disconnect = asyncio.ensure_future(answer), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((answering, disconnect), return_when=asyncio.FIRST_COMPLETED)
        return answering.result() if answering.done() else _CLIENT_LEFT
    finally:
        answering.cancel()
        disconnect.cancel()
