"""Rows that hold a prompt, perhaps an id and sampling fields, and any columns of their own."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import partial
from typing import TYPE_CHECKING, Any

from jaxmind.jobs.batch.formats import Receipt, Record, Task, Work, carried
from jaxmind.jobs.batch.rows import Row, find_columns, is_blank
from jaxmind.outputs import Delta
from jaxmind.sampling_params import SamplingParams
from jaxmind.validation import brief

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM

SETTING_COLUMNS = (*(field.name for field in fields(SamplingParams)), "chat_template_kwargs")
_OUTPUT_FIELDS = frozenset(
    {"id", "row", "line", "error", "text", "finish_reason", "prompt_tokens", "completion_tokens"}
    | {"token_ids", "logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs", "samples"}
)


@dataclass(frozen=True)
class PlainFormat:
    sampling: Mapping[str, Any]
    prompt_columns: tuple[str, ...]
    chat: bool

    def own_id(self, row: Row) -> object:
        return _filled(row, ("id",)).get("id")

    def work(self, task: Task, llm: "LLM") -> Work:
        given = _filled(task.row, SETTING_COLUMNS)
        settings = {name: _setting(name, value) for name, value in given.items()}
        settings = {name: value for name, value in settings.items() if not is_blank(value)}
        variables = settings.pop("chat_template_kwargs", None)
        params = SamplingParams(**task.seeded(self.sampling) | settings)
        if not isinstance(variables, dict | None):
            raise ValueError(f"chat_template_kwargs={brief(variables)} is invalid: use an object")
        prompt = self._prompt(task.row)
        is_chat = isinstance(prompt, list) and any(isinstance(each, dict) for each in prompt)
        if variables and not is_chat:
            raise ValueError("chat_template_kwargs needs messages, or --chat")
        [ids] = llm.encode_chats([prompt], variables) if is_chat else llm.encode([prompt])
        show_ids = params.logprobs is not None or not (is_chat or isinstance(prompt, str))
        return Work([ids], params, partial(self._answer, task, len(ids), show_ids))

    def failure(self, task: Task, error: Exception) -> Record:
        # The engine numbers the prompts of a call, and each row is a call of its own.
        message = str(error).replace("prompt 0 ", "the prompt ", 1)
        return {"id": task.id, "row": task.number, "line": task.row.line, "error": message}

    def receipt(self, record: Record) -> Receipt:
        if "error" not in record and "finish_reason" not in record:
            raise KeyError("finish_reason")
        return Receipt(record["row"], record["id"], "error" in record)

    def _prompt(self, row: Row) -> Any:
        """Text, token ids or a conversation."""
        given = _filled(row, self.prompt_columns)
        if not given:
            raise ValueError(f"the row has no {' or '.join(self.prompt_columns)}")
        if len(given) > 1:
            raise ValueError(f"the row has {' and '.join(given)}: choose with --prompt-column")
        [(name, prompt)] = given.items()
        if find_columns([name], ("messages", "prompt_token_ids")):
            if not isinstance(prompt := _from_text(prompt), list):
                raise ValueError(f"{name}={brief(prompt)} is invalid: use a list, in JSON")
        elif self.chat and isinstance(prompt, str):
            return [{"role": "user", "content": prompt}]
        return prompt

    def _answer(
        self, task: Task, prompt_tokens: int, show_ids: bool, completions: list[list[Delta]]
    ) -> Record:
        [samples] = completions
        if errors := [sample.error for sample in samples if sample.error]:
            raise ValueError(errors[0])
        shown = ["text", "finish_reason", *["token_ids"] * show_ids, "logprobs", "top_logprobs"]
        used = find_columns(task.row.cells, ("id", *self.prompt_columns)).values()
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


def _filled(row: Row, wanted: tuple[str, ...]) -> dict[str, Any]:
    cells = {want: row.cells[name] for want, name in find_columns(row.cells, wanted).items()}
    return {want: value for want, value in cells.items() if not is_blank(value)}


def _reported(sample: Delta, *names: str) -> Record:
    return {name: value for name in names if (value := getattr(sample, name)) is not None}


def _setting(name: str, cell: Any) -> Any:
    """Tables spell a setting as text, or an integer as 64.0 where its column has gaps."""
    value = _from_text(cell)
    match name, value:
        case "stop" | "bad_words", [str(), *_] | []:
            return value
        case "stop" | "bad_words", _:
            return cell  # A stop of 42 or "[1]" is that text.
        case "stop_token_ids", int():
            return [value]
        case "logit_bias", [tuple(), *_] | []:  # A map in Parquet.
            return dict(value)
        case _, float() if value.is_integer():
            return int(value)
    return value


def _from_text(cell: Any) -> Any:
    """What is not JSON stays as it is, for the field's own check to judge."""
    if isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            return json.loads(cell.lower() if cell.lower() in ("true", "false") else cell)
    return cell
