"""Bytes in and out: bounded JSON bodies, JSON responses and server-sent events."""

import asyncio
import io
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from jaxmind.protocol import ApiError

EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the tokens back.
]
CLIENT_LEFT = 499  # The status that nginx logs for a disconnect.
LAST_EVENT = b"data: [DONE]\n\n"

_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
_ITEMS_PER_DUMP = 16  # An item can be one token's 1,024 alternatives.
_BYTES_PER_WRITE = 256 << 10


async def read_body(request: Request, limit: int) -> bytearray:
    def check(size: int) -> None:
        if size > limit:
            raise ApiError(f"the body is larger than {limit} bytes (--max-body-bytes)", 413)

    check(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for part in request.stream():  # A chunked body declares no length.
        check(len(body) + len(part))
        body += part
    return body


def parse_json(body: bytearray) -> object:
    try:
        return json.loads(body, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None


def json_response(content: object) -> Response:
    return Response(_dump(content), media_type="application/json")


def error_response(error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
    headers = headers or _ERROR_HEADERS.get(error.status)
    return Response(_dump(error.body()), error.status, headers, "application/json")


def events(chunks: Iterable[dict[str, Any]], *, large: bool = False) -> bytes:
    dump = dump_large if large else _dump
    return b"".join([part for chunk in chunks for part in (b"data: ", dump(chunk), b"\n\n")])


def dump_large(response: dict[str, Any]) -> bytes:
    """A response or a chunk as JSON, for a worker thread.

    One call of the JSON encoder holds the GIL throughout, which would stall the event loop and the
    engine. So this encodes a little at a time.
    """
    body = io.BytesIO()
    body.writelines(_dump_in_parts(response))
    return body.getvalue()


async def send_json(send: Send, body: bytes) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send_body(send, body, is_last=True)


async def send_body(send: Send, body: bytes, *, is_last: bool = False) -> None:
    """In slices, so that other connections get their turns, and no second copy is buffered."""
    for start in range(0, len(body), _BYTES_PER_WRITE):
        if start:
            await asyncio.sleep(0)
        end = start + _BYTES_PER_WRITE
        more = end < len(body) or not is_last
        await send({"type": "http.response.body", "body": body[start:end], "more_body": more})


def _dump_in_parts(value: Any, key: str = "") -> Iterator[bytes]:
    """Walks into objects and into the list of choices. Any other list goes out in slices."""
    if isinstance(value, dict):
        yield b"{"
        for i, (name, item) in enumerate(value.items()):
            yield (b"," if i else b"") + _dump(name) + b":"
            yield from _dump_in_parts(item, name)
        yield b"}"
    elif key == "choices":
        yield b"["
        for i, choice in enumerate(value):
            yield b"," if i else b""
            yield from _dump_in_parts(choice)
        yield b"]"
    elif isinstance(value, list):
        yield b"["
        for i in range(0, len(value), _ITEMS_PER_DUMP):
            without_brackets = _dump(value[i : i + _ITEMS_PER_DUMP])[1:-1]
            yield (b"," if i else b"") + without_brackets
        yield b"]"
    else:
        yield _dump(value)


def _dump(content: object) -> bytes:
    """In ASCII: some clients end a line at U+2028, and an error may quote a lone surrogate."""
    return _ENCODER.encode(content).encode()


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")
