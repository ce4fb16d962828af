"""Why a request was refused or has failed. Each API maps the code to its own kind of status."""

from typing import Literal

ErrorCode = Literal[
    "invalid_request",
    "context_length_exceeded",
    "request_conflict",  # Its session has another request in flight.
    "grammar_error",  # Its response_format is invalid, or the output does not meet it.
    "all_tokens_banned",
    "internal_error",  # Its own logits or text went wrong. The engine is sound.
    "engine_error",  # A step failed, or the engine was closed. The same request may work later.
]


class RequestError(ValueError):
    """A fault that ends one request and leaves the others alone."""

    def __init__(self, message: str, code: ErrorCode = "invalid_request") -> None:
        super().__init__(message)
        self.code = code


class GrammarError(RequestError):
    def __init__(self, message: str) -> None:
        super().__init__(message, "grammar_error")


def code_of(error: Exception) -> ErrorCode:
    """Checks on a request's fields raise a plain ValueError, which counts as invalid input."""
    return error.code if isinstance(error, RequestError) else "invalid_request"
