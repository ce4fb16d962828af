"""OpenAI's requests and responses, as plain JSON. The server and the batch runner share them."""

from jaxmind.protocol.errors import RequestError
from jaxmind.protocol.requests import CHAT_URL, COMPLETIONS_URL, Request, parse_request
from jaxmind.protocol.responses import ResponseStream, build_response

__all__ = [
    "CHAT_URL",
    "COMPLETIONS_URL",
    "Request",
    "RequestError",
    "ResponseStream",
    "build_response",
    "parse_request",
]
