"""Rows that hold a prompt, perhaps an id and sampling fields, and any columns of their own."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from jaxmind.jobs.batch.formats import Receipt, Record, Task, Work, carried
from jaxmind.jobs.batch.rows import Row
from jaxmind.outputs import Delta
from jaxmind.protocol.columns import find_columns, is_blank
from jaxmind.protocol.plain import RowParser, describe_fault, seeded

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM

_OUTPUT_FIELDS = frozenset(
    {"id", "row", "line", "error", "text", "finish_reason", "prompt_tokens", "completion_tokens"}
    | {"token_ids", "logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs", "samples"}
)


@dataclass(frozen=True)
class PlainFormat:
    sampling: Mapping[str, Any]
    parser: RowParser

    def own_id(self, row: Row) -> object:
        cell = _cells(row, ("id",)).get("id")
        return None if is_blank(cell) else cell

    def work(self, task: Task, llm: "LLM") -> Work:
        cells = _cells(task.row, self.parser.columns)
        prompt, params, gave_ids = self.parser.parse(cells, seeded(self.sampling, task.id), llm)
        show_ids = gave_ids or params.logprobs is not None
        return Work([prompt], params, partial(self._answer, task, len(prompt), show_ids))

    def failure(self, task: Task, error: Exception) -> Record:
        message = describe_fault(error)
        return {"id": task.id, "row": task.number, "line": task.row.line, "error": message}

    def receipt(self, record: Record) -> Receipt:
        if "error" not in record and "finish_reason" not in record:
            raise KeyError("finish_reason")
        return Receipt(record["row"], record["id"], "error" in record)

    def _answer(
        self, task: Task, prompt_tokens: int, show_ids: bool, completions: list[list[Delta]]
    ) -> Record:
        [samples] = completions
        if errors := [sample.error for sample in samples if sample.error]:
            raise ValueError(errors[0])
        shown = ["text", "finish_reason", *["token_ids"] * show_ids, "logprobs", "top_logprobs"]
        used = find_columns(task.row.cells, ("id", *self.parser.prompt_columns)).values()
        others = {name: value for name, value in task.row.cells.items() if name not in used}
        return {
            "id": task.id,
            "row": task.number,
            **_reported(samples[0], *shown, "prompt_logprobs", "prompt_top_logprobs"),
            "prompt_tokens": prompt_tokens,
            "completion_tokens": sum(len(sample.token_ids) for sample in samples),
            **({"samples": [_reported(each, *shown) for each in samples]} if samples[1:] else {}),
            **carried(others, _OUTPUT_FIELDS),
        }


def _cells(row: Row, wanted: tuple[str, ...]) -> dict[str, Any]:
    return {want: row.cells[name] for want, name in find_columns(row.cells, wanted).items()}


def _reported(sample: Delta, *names: str) -> Record:
    return {name: value for name in names if (value := getattr(sample, name)) is not None}
