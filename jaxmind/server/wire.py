"""Bytes in and out: bounded JSON bodies, JSON responses and server-sent events."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from starlette.requests import Request
from starlette.responses import Response

from jaxmind.protocol import ApiError

EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the tokens back.
]
LAST_EVENT = b"data: [DONE]\n\n"

_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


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


def events(chunks: Iterable[dict[str, Any]]) -> bytes:
    return b"".join(b"data: %b\n\n" % _dump(chunk) for chunk in chunks)


def _dump(content: object) -> bytes:
    """In ASCII: some clients end a line at U+2028, and an error may quote a lone surrogate."""
    return json.dumps(content, separators=(",", ":"), allow_nan=False).encode()


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")
