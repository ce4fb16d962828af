"""Rows in OpenAI's batch format, which are answered in that format."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from jaxmind.jobs.batch.formats import (
    OPENAI_ID_PREFIX,
    Record,
    RecordSummary,
    RowRequest,
    Task,
    copied_columns,
)
from jaxmind.jobs.batch.rows import Row
from jaxmind.outputs import Delta
from jaxmind.protocol import ApiError, build_response, parse_request
from jaxmind.protocol.cells import from_arrow
from jaxmind.protocol.job_parser import ChatDefaults
from jaxmind.protocol.plain import check_samples, seeded
from jaxmind.protocol.requests import CHAT_URL
from jaxmind.validation import check_choice

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM

_INPUT_FIELDS = ("custom_id", "method", "url", "body")
_OUTPUT_FIELDS = frozenset({"id", "custom_id", "response", "error"})


@dataclass(frozen=True)
class OpenAIFormat:
    sampling: Mapping[str, Any]
    model: str  # The model that the job runs. Responses name it, unless a row chooses an adapter.
    chat_defaults: ChatDefaults

    @staticmethod
    def fits(row: Row) -> bool:
        return isinstance(row.cells.get("body"), dict) and bool({"custom_id", "url"} & {*row.cells})

    def check(self, row: Row) -> None:
        """Settings are only in `body`, so no column can be mistaken for one."""

    def own_id(self, row: Row) -> object:
        return row.cells.get("custom_id")

    def build_request(self, task: Task, llm: "LLM") -> RowRequest:
        cells = from_arrow(task.row.cells) if task.row.layout == "arrow" else task.row.cells
        check_choice("method", cells.get("method", "POST"), ("POST",))
        defaults = seeded(self.sampling, task.id)
        url, body = cells.get("url", ""), cells.get("body")
        if self.chat_defaults and isinstance(body, dict):
            if url != CHAT_URL:
                raise ApiError(f"the job's options for chats apply only to {CHAT_URL}", param="url")
            body = self.chat_defaults.under(body, body.get("messages"))
        request = parse_request(url, body, llm, defaults)
        if request.stream:
            raise ApiError("a batch cannot stream: leave it out", param="stream")
        # Without adapters a row may ask for any model. With them, a mistyped name must not pass.
        if request.model and (adapters := llm.adapter_names):
            check_choice("model", request.model, (self.model, *adapters))
        model = request.adapter or self.model

        def answer(completions: list[list[Delta]]) -> Record:
            response = build_response(replace(request, model=model), completions, llm)
            for samples in completions:
                check_samples(samples, request.params)
            return _record(task, 200, response)

        return RowRequest(request.prompts, request.params, answer, request.adapter)

    def failure(self, task: Task, error: Exception) -> Record:
        fault = error if isinstance(error, ApiError) else ApiError(str(error))
        body = fault.body()
        code = body["error"]["code"] or body["error"]["type"]
        summary = {"code": code, "message": str(fault), **task.row.where()}
        return _record(task, fault.status, body) | {"error": summary}

    def summarize(self, record: Record) -> RecordSummary:
        number = int(str(record["id"]).removeprefix(OPENAI_ID_PREFIX))
        if record["error"] is not None:
            return RecordSummary(number, record["custom_id"], failed=True)
        body = record["response"]["body"]
        cut = any(choice["finish_reason"] == "length" for choice in body["choices"])
        usage = body["usage"]
        counts = usage["prompt_tokens"], usage["completion_tokens"], len(body["choices"])
        unfinished = any(choice.get("reasoning_unfinished") for choice in body["choices"])
        return RecordSummary(number, record["custom_id"], False, cut, *counts, unfinished)


def _record(task: Task, status: int, body: Record) -> Record:
    others = {
        name: value for name, value in task.row.columns().items() if name not in _INPUT_FIELDS
    }
    return {
        "id": f"{OPENAI_ID_PREFIX}{task.number}",
        "custom_id": task.id,
        "response": {"status_code": status, "request_id": f"req_{task.number}", "body": body},
        "error": None,
        **copied_columns(others, _OUTPUT_FIELDS),
    }
