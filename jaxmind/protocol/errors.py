"""Why a request gets no answer, as an HTTP status and OpenAI's error object."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jaxmind.errors import code_of
from jaxmind.outputs import Completion

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
# The failures that a client can mend, each with the field to blame.
_FIELDS_AT_FAULT = {"grammar_error": "response_format", "all_tokens_banned": "bad_words"}

# What the contents of a request or a row can raise. Anything else is our fault.
INPUT_FAULTS = (ValueError, OverflowError, RecursionError)


class ApiError(ValueError):
    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


@contextmanager
def refusing_bad_input() -> Iterator[None]:
    """Turns what the contents of a request raise into an ApiError."""
    try:
        yield
    except ApiError:
        raise
    except INPUT_FAULTS as error:
        # Clients shorten a conversation and try again when they see this code.
        code = "context_length_exceeded" if code_of(error) == "context_length_exceeded" else None
        raise ApiError(str(error), code=code) from None


def check_outcome(completion: Completion) -> None:
    """OpenAI has no finish reason for a failure, so one failed sample fails its request."""
    if completion.finish_reason == "abort":
        raise ApiError(completion.error or "the request was cancelled", 503)
    if completion.finish_reason == "error":
        field = _FIELDS_AT_FAULT.get(str(completion.error_code))
        if field and str(completion.error).startswith(("tool_choice", "a schema in tools")):
            field = "tools"
        raise ApiError(str(completion.error), 400 if field else 500, param=field)
