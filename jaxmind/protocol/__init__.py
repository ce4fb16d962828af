"""Requests as data: OpenAI's, with their responses, and plain rows.

The server, the batch runner and the Ray stage share them.
"""

from jaxmind.protocol.errors import ApiError
from jaxmind.protocol.requests import CHAT_URL, COMPLETIONS_URL, ApiRequest, parse_request
from jaxmind.protocol.responses import ResponseStream, build_response

__all__ = [
    "CHAT_URL",
    "COMPLETIONS_URL",
    "ApiError",
    "ApiRequest",
    "ResponseStream",
    "build_response",
    "parse_request",
]
