"""How a request stands, in TurboMind's codes."""

from enum import IntEnum

from jaxmind.errors import code_of


class Status(IntEnum):
    """Every status but OK is final."""

    OK = 0
    INVALID = 1
    CONFLICT = 2
    FAIL = 5
    TOO_LONG = 6
    FINISH = 7
    CANCEL = 8


def status_of_refusal(error: ValueError) -> Status:
    """For a request that never reached the scheduler."""
    statuses = {"context_length_exceeded": Status.TOO_LONG, "request_conflict": Status.CONFLICT}
    return statuses.get(code_of(error), Status.INVALID)
