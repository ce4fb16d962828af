"""The interface of a row format. There are two: plain rows, and OpenAI's batch format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from jaxmind.jobs.batch.rows import Row
from jaxmind.outputs import Delta
from jaxmind.protocol.columns import unclashed
from jaxmind.sampling_params import SamplingParams

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM

Id = str | int | float
Record = dict[str, Any]  # One line of the output.
OPENAI_ID_PREFIX = "batch_req_"


@dataclass(frozen=True)
class Task:
    number: int  # The row's position in the whole input, from 1.
    id: Id | None  # None only if the row has an error.
    row: Row


@dataclass(frozen=True)
class RowRequest:
    """What to generate for one row, and how to turn the samples into its record."""

    prompts: list[list[int]]
    params: SamplingParams
    answer: Callable[[list[list[Delta]]], Record]  # Takes each prompt's samples, in order.
    adapter: str | None = None


class RecordSummary(NamedTuple):
    """What a resumed job needs to know about a record in the output."""

    number: int
    id: Id | None
    failed: bool
    cut: bool = False  # Whether a sample ended at a length limit.
    prompt_tokens: int = 0
    completion_tokens: int = 0  # Of all samples together.
    samples: int = 1
    unfinished: bool = False  # Whether a sample ended in its reasoning, with no answer.


class Format(Protocol):
    @property
    def sampling(self) -> Mapping[str, Any]:
        """The job's defaults for SamplingParams. A row's own fields override them."""

    def check(self, row: Row) -> None:
        """Raises ValueError if the job must not start with this row."""

    def own_id(self, row: Row) -> object:
        """The cell that holds the row's id, or None."""

    def build_request(self, task: Task, llm: "LLM") -> RowRequest:
        """Raises ValueError if the row is invalid. So does the request's `answer`."""

    def failure(self, task: Task, error: Exception) -> Record: ...

    def summarize(self, record: Record) -> RecordSummary:
        """Raises ValueError, TypeError or KeyError for a record that is not of this format."""


def is_openai_record(record: Record) -> bool:
    """Either format may have copied a column with one of the other's names."""
    return [*record][:3] == ["id", "custom_id", "response"]


def row_number(record: Record) -> int:
    """Raises ValueError, TypeError or KeyError for a record of neither format."""
    if is_openai_record(record):
        number = int(str(record["id"]).removeprefix(OPENAI_ID_PREFIX))
    else:
        number = record["row"]
    if type(number) is not int or number < 1:
        raise ValueError(f"{number!r} is not a row's number")
    return number


def copied_columns(cells: Mapping[str, Any], reserved: frozenset[str]) -> Record:
    """Input columns to copy to the output, renamed where they clash with a `reserved` name."""
    return {unclashed(name, reserved, cells): value for name, value in cells.items()}
