"""Rows in OpenAI's batch format, which are answered in that format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jaxmind.jobs.batch.formats import Receipt, Record, Task, Work, carried
from jaxmind.jobs.batch.rows import Row
from jaxmind.protocol import RequestError, build_response, parse_request
from jaxmind.protocol.plain import seeded
from jaxmind.validation import check_choice

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM

_INPUT_FIELDS = ("custom_id", "method", "url", "body")
_OUTPUT_FIELDS = frozenset({"id", "custom_id", "response", "error"})
_ID_PREFIX = "batch_req_"


@dataclass(frozen=True)
class OpenAIFormat:
    sampling: Mapping[str, Any]

    @staticmethod
    def fits(row: Row) -> bool:
        return isinstance(row.cells.get("body"), dict) and bool({"custom_id", "url"} & {*row.cells})

    def own_id(self, row: Row) -> object:
        return row.cells.get("custom_id")

    def work(self, task: Task, llm: "LLM") -> Work:
        cells = task.row.cells
        check_choice("method", cells.get("method", "POST"), ("POST",))
        defaults = seeded(self.sampling, task.id)
        request = parse_request(cells.get("url", ""), cells.get("body"), llm, defaults)
        if request.stream:
            raise RequestError("a batch cannot stream: leave it out", param="stream")
        return Work(
            request.prompts,
            request.params,
            lambda completions: _record(task, 200, build_response(request, completions, llm)),
        )

    def failure(self, task: Task, error: Exception) -> Record:
        fault = error if isinstance(error, RequestError) else RequestError(str(error))
        body = fault.body()
        code = body["error"]["code"] or body["error"]["type"]
        summary = {"code": code, "message": str(fault), "line": task.row.line}
        return _record(task, fault.status, body) | {"error": summary}

    def receipt(self, record: Record) -> Receipt:
        number = int(str(record["id"]).removeprefix(_ID_PREFIX))
        return Receipt(number, record["custom_id"], record["error"] is not None)


def _record(task: Task, status: int, body: Record) -> Record:
    others = {name: value for name, value in task.row.cells.items() if name not in _INPUT_FIELDS}
    return {
        "id": f"{_ID_PREFIX}{task.number}",
        "custom_id": task.id,
        "response": {"status_code": status, "request_id": f"req_{task.number}", "body": body},
        "error": None,
        **carried(others, _OUTPUT_FIELDS),
    }
