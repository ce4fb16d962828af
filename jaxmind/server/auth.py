"""Refuses a request without the API key, before anything reads its body."""

import hashlib
import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from jaxmind.protocol import ApiError
from jaxmind.server.wire import error_response


class RequireKey:
    def __init__(self, app: ASGIApp, key: str, exempt: str) -> None:
        self._app, self._digest, self._exempt = app, _digest(key.encode()), exempt

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        known = hmac.compare_digest(_digest(key.strip()), self._digest)
        if (known and scheme.lower() == b"bearer") or scope["path"] == self._exempt:
            await self._app(scope, receive, send)
        else:
            message = "the API key is missing or wrong: send it as 'Authorization: Bearer KEY'"
            error = ApiError(message, 401, code="invalid_api_key")
            await error_response(error)(scope, receive, send)


def _digest(key: bytes) -> bytes:
    """Digests are of one length, so the time to compare them hides the key's length too."""
    return hashlib.sha256(key).digest()
