"""Plain rows: a prompt, and perhaps a request's fields. The batch runner and the Ray stage share
this, so a row means the same to both."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash

from jaxmind.outputs import Completion, Delta
from jaxmind.protocol.cells import conversation_in, from_arrow, from_text, is_blank, read_setting
from jaxmind.protocol.columns import NESTED_COLUMNS, Columns, Layout, find_columns
from jaxmind.protocol.errors import ApiError
from jaxmind.protocol.field_names import ALIASES, CHAT_FIELDS
from jaxmind.protocol.fields import Fields
from jaxmind.protocol.reader import (
    Chat,
    open_request,
    read_adapter,
    read_chat,
    read_sampling,
    refuse_the_rest,
)
from jaxmind.protocol.response_size import (
    TOKEN_BYTES,
    ResponseSize,
    check_response_size,
    logprob_bytes,
    longest_answers,
)
from jaxmind.response_format import read_response_format
from jaxmind.sampling_params import SamplingParams
from jaxmind.text.messages import is_conversation
from jaxmind.tools import demands_a_call
from jaxmind.validation import brief

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM

REPLY_FIELDS = ("text", "reasoning", "tool_calls", "reasoning_unfinished")


class PlainRequest(NamedTuple):
    prompt: list[int]
    params: SamplingParams
    gave_ids: bool  # Whether the row's prompt was token ids, and not text or messages.
    adapter: str | None


@dataclass(frozen=True)
class RowParser:
    columns: Columns
    chat: bool = False

    def parse(
        self, cells: Mapping[str, Any], layout: Layout, defaults: Mapping[str, Any], llm: "LLM"
    ) -> PlainRequest:
        """The row's fields override `defaults`. Raises one of INPUT_FAULTS."""
        try:
            prompt, fields = self.select(cells, layout)
            request = self._request(prompt, open_request(fields), defaults, llm)
        except ApiError as error:
            columns = self.columns.settings(cells)
            by_own_name = {ALIASES.get(field, field): name for field, name in columns.items()}
            if not (column := (by_own_name | columns).get(error.param or "")):
                raise
            advice = self.columns.advice("data", column)
            raise ValueError(f"{error}; if it is only data, give {advice}") from None
        _check_result_size(request, llm.max_model_len)
        return request

    def select(self, cells: Mapping[str, Any], layout: Layout) -> tuple[Any, dict[str, Any]]:
        """The row's text, token ids or conversation, and the fields of its request."""

        def filled(columns: Mapping[str, str]) -> dict[str, Any]:
            read = from_arrow if layout == "arrow" else lambda cell: cell
            found = {field: read(cells[name]) for field, name in columns.items()}
            return {field: cell for field, cell in found.items() if not is_blank(cell)}

        prompt = self._prompt(filled(find_columns(cells, self.columns.prompts)), layout)
        fields = {}
        for name, cell in filled(self.columns.settings(cells)).items():
            if not is_blank(value := read_setting(ALIASES.get(name, name), cell)):
                fields[name] = value
        return prompt, _flattened(fields)

    def _prompt(self, cells: Mapping[str, Any], layout: Layout) -> Any:
        if not cells:
            raise ValueError(f"the row has no {' or '.join(self.columns.prompts)}")
        if len(cells) > 1:
            option = self.columns.option("prompt_column")
            raise ValueError(f"the row has {' and '.join(cells)}: choose with {option}")
        [(name, prompt)] = cells.items()
        if find_columns([name], ("messages", "conversations", "prompt_token_ids")):
            if not isinstance(prompt := from_text(prompt), list):
                raise ValueError(f"{name}={brief(prompt)} is invalid: use a list, in JSON")
        elif isinstance(prompt, str):
            if layout == "csv" and (conversation := conversation_in(prompt)):
                return conversation
            if self.chat:
                return [{"role": "user", "content": prompt}]
        return prompt

    def _request(
        self, prompt: Any, body: Fields, defaults: Mapping[str, Any], llm: "LLM"
    ) -> PlainRequest:
        params = SamplingParams(**read_sampling(body, defaults, llm, (int, bool)))
        adapter = read_adapter(body, llm)
        if is_conversation(prompt):
            chat = read_chat(body, prompt, llm)
            if tools := chat.variables.get("tools"):
                params = replace(params, tools=params.tools or tools)
            refuse_the_rest(body, params)
            return PlainRequest(chat.encode(llm, params), params, gave_ids=False, adapter=adapter)
        given = {name: body.take(name) for name in CHAT_FIELDS} | {"tools": params.tools or None}
        for name, value in given.items():
            if value not in (None, [], {}):
                option = self.columns.option("chat")
                raise ApiError(f"{name} needs messages, or {option}", param=name)
        add_special_tokens = body.take("add_special_tokens", bool, default=True)
        refuse_the_rest(body, params)
        [ids] = llm.encode([prompt], add_special_tokens=add_special_tokens, truncate_for=params)
        return PlainRequest(ids, params, gave_ids=not isinstance(prompt, str), adapter=adapter)


def seeded(sampling: Mapping[str, Any], row_id: object) -> Mapping[str, Any]:
    """A job's sampling fields, with one row's seed."""
    if (seed := sampling.get("seed")) is None:
        return sampling
    # Stored jobs resume by this formula.
    own = xxhash.xxh3_64_intdigest(f"{seed} {row_id}".encode(errors="surrogatepass"))
    return {**sampling, "seed": own}


def check_with_trial_request(llm: "LLM", params: SamplingParams, chat: bool) -> None:
    """Try a job's settings once, so that a bad one stops the job and does not fail every row."""
    trial = replace(params, n=1, min_tokens=0, max_tokens=1)
    if not params.tools:  # The rows may bring the tools that `tool_choice` is about.
        trial = replace(trial, tool_choice=None)
    if chat:
        Chat([{"role": "user", "content": "Hello"}], {}).encode(llm, trial)
    [output] = llm.generate([[0]], trial, use_tqdm=False)
    # An error after the first token is about this trial's answer, and not about the settings.
    if output.error and not output.token_ids:
        raise ValueError(output.error)


def check_samples(samples: Sequence[Completion], params: SamplingParams) -> None:
    """A row fails with any of its samples, and the start of a valid output is not a valid one."""
    for sample in samples:
        if sample.error:
            raise ValueError(sample.error)
        if sample.finish_reason != "length":
            continue
        goal = "finished its tool calls" if demands_a_call(params.tool_choice) else None
        if goal or read_response_format(params.response_format):
            limit = "max_tokens or max_model_len" if params.max_tokens else "max_model_len"
            raise ValueError(
                f"the output was cut short before it had {goal or 'met its response_format'}: "
                f"raise {limit}"
            )


def reply_fields(sample: Completion) -> dict[str, Any]:
    """A row's result has the answer alone as its `text`, and the other parts where they occur."""
    parts = {name: sample[name] for name in REPLY_FIELDS[1:] if sample[name]}
    return {"text": sample.content, **parts}


def engine_failure(sample: Delta) -> str | None:
    """Why the sample failed, if that says nothing about its row."""
    if sample.finish_reason == "abort" or sample.error_code == "engine_error":
        return sample.error or "the engine dropped a request"
    return None


def _check_result_size(request: PlainRequest, max_model_len: int) -> None:
    prompt, params, *_ = request
    size = ResponseSize(
        prompt_bytes=len(prompt) * logprob_bytes(params.prompt_logprobs),
        bytes_per_token=TOKEN_BYTES + logprob_bytes(params.logprobs),
    )
    check_response_size(size, longest_answers([prompt], params, max_model_len), params)


def _flattened(fields: dict[str, Any]) -> dict[str, Any]:
    for column in NESTED_COLUMNS:
        nested = fields.pop(column, {})
        if not isinstance(nested, dict):
            raise ApiError(f"{column}={brief(nested)} is invalid: use an object", param=column)
        for name, value in nested.items():
            if value is not None and fields.setdefault(name, value) != value:
                raise ValueError(f"{name} differs from that in {column}: give one")
    return fields
