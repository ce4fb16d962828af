"""How a request stands, in TurboMind's codes."""

from enum import IntEnum


class Status(IntEnum):
    """Every status but OK is final."""

    OK = 0
    INVALID = 1
    CONFLICT = 2
    FAIL = 5
    TOO_LONG = 6
    FINISH = 7
    CANCEL = 8


class Refusal(Exception):
    """A request that never reaches the scheduler, and changes nothing."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status
