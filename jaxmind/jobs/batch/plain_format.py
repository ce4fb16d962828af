"""Rows that hold a prompt, perhaps an id and sampling fields, and any columns of their own."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from jaxmind.jobs.batch.formats import Record, RecordSummary, RowRequest, Task, copied_columns
from jaxmind.jobs.batch.rows import Row
from jaxmind.jobs.batch.state import FORMAT_VERSION
from jaxmind.outputs import Delta
from jaxmind.protocol.cells import is_blank
from jaxmind.protocol.columns import find_columns
from jaxmind.protocol.job_parser import JobParser
from jaxmind.protocol.plain import REPLY_FIELDS, PlainRequest, check_samples, reply_fields, seeded

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM

_OUTPUT_FIELDS = frozenset(
    {"id", "row", "line", "error", "text", "finish_reason", "prompt_tokens", "completion_tokens"}
    | {"token_ids", "logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs", "samples"}
)


@dataclass(frozen=True)
class PlainFormat:
    sampling: Mapping[str, Any]
    parser: JobParser
    version: int = FORMAT_VERSION  # A resumed job's records keep the shape that they began with.
    id_column: str = "id"

    def check(self, row: Row) -> None:
        try:
            self.parser.columns.check(row.cells, row.layout)
        except ValueError as error:
            raise ValueError(f"{row.place}: {error}") from None

    def own_id(self, row: Row) -> object:
        name = find_columns(row.cells, (self.id_column,)).get(self.id_column)
        cell = row.cells[name] if name else None
        return None if is_blank(cell) else cell

    def build_request(self, task: Task, llm: "LLM") -> RowRequest:
        defaults = seeded(self.sampling, task.id)
        request = self.parser.parse(task.row.cells, task.row.layout, defaults, llm)
        answer = partial(self._answer, task, request)
        return RowRequest([request.prompt], request.params, answer, request.adapter)

    def failure(self, task: Task, error: Exception) -> Record:
        record = {"id": task.id, "row": task.number, **task.row.where(), "error": str(error)}
        return record | copied_columns(self._kept_columns(task), self._reserved(task).union(record))

    def summarize(self, record: Record) -> RecordSummary:
        if "error" in record:
            return RecordSummary(record["row"], record["id"], failed=True)
        samples = record.get("samples", [record])
        cut = any(sample["finish_reason"] == "length" for sample in samples)
        counts = record["prompt_tokens"], record["completion_tokens"], len(samples)
        unfinished = self.version >= 3 and any("reasoning_unfinished" in one for one in samples)
        return RecordSummary(record["row"], record["id"], False, cut, *counts, unfinished)

    def _answer(self, task: Task, request: PlainRequest, completions: list[list[Delta]]) -> Record:
        [samples] = completions
        check_samples(samples, request.params)
        shown = ["finish_reason"]
        if request.gave_ids or request.params.logprobs is not None:
            shown.append("token_ids")
        shown += ["logprobs", "top_logprobs"]
        record = {
            "id": task.id,
            "row": task.number,
            **self._reported(samples[0], *shown, "prompt_logprobs", "prompt_top_logprobs"),
            "prompt_tokens": len(request.prompt),
            "completion_tokens": sum(len(sample.token_ids) for sample in samples),
        }
        if len(samples) > 1:
            record["samples"] = [self._reported(sample, *shown) for sample in samples]
        return record | copied_columns(self._kept_columns(task), self._reserved(task))

    def _kept_columns(self, task: Task) -> Record:
        cells = task.row.columns()
        if self.version < 3:
            left_out = [*find_columns(cells, ("id", *self.parser.prompt_sources)).values()]
        else:
            is_the_id = is_blank(own := cells.get("id")) or str(own) == str(task.id)
            left_out = ["id"] if is_the_id and find_columns(["id"], (self.id_column,)) else []
        return {name: value for name, value in cells.items() if name not in left_out}

    def _reported(self, sample: Delta, *names: str) -> Record:
        reply = reply_fields(sample) if self.version >= 3 else {"text": sample.text}
        return reply | {name: x for name in names if (x := getattr(sample, name)) is not None}

    def _reserved(self, task: Task) -> frozenset[str]:
        """A column must have one name in all records, whether or not they failed."""
        return (
            _OUTPUT_FIELDS.union(REPLY_FIELDS, task.row.where())
            if self.version >= 3
            else _OUTPUT_FIELDS
        )
