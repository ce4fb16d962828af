"""Plain rows: a prompt, and perhaps sampling fields. The batch runner and the Ray stage share this,
so a row means the same to both."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash

from jaxmind.outputs import Delta
from jaxmind.protocol.columns import SETTING_COLUMNS, find_columns, is_blank
from jaxmind.protocol.prompts import without_nulls
from jaxmind.sampling_params import SamplingParams
from jaxmind.validation import brief

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM


class PlainRequest(NamedTuple):
    prompt: list[int]
    params: SamplingParams
    gave_ids: bool  # And not text or messages.


@dataclass(frozen=True)
class RowParser:
    prompt_columns: tuple[str, ...]
    chat: bool
    prompt_option: str  # By which the user names the prompt column.

    @property
    def columns(self) -> tuple[str, ...]:
        return *self.prompt_columns, *SETTING_COLUMNS

    def parse(
        self, cells: Mapping[str, Any], defaults: Mapping[str, Any], llm: "LLM"
    ) -> PlainRequest:
        """`cells` has some of `columns`, and overrides `defaults`. Raises one of INPUT_FAULTS."""
        given = {name: cell for name, cell in cells.items() if not is_blank(cell)}
        settings = {name: _setting(name, given[name]) for name in given if name in SETTING_COLUMNS}
        settings = {name: value for name, value in settings.items() if not is_blank(value)}
        variables = settings.pop("chat_template_kwargs", None)
        params = SamplingParams(**{**defaults, **settings})
        if not isinstance(variables, dict | None):
            raise ValueError(f"chat_template_kwargs={brief(variables)} is invalid: use an object")
        prompt = self._prompt(given)
        if isinstance(prompt, list) and any(isinstance(each, dict) for each in prompt):
            [ids] = llm.encode_chats([[*map(without_nulls, prompt)]], variables)
            return PlainRequest(ids, params, gave_ids=False)
        if variables:
            raise ValueError("chat_template_kwargs needs messages, or --chat")
        [ids] = llm.encode([prompt])
        return PlainRequest(ids, params, gave_ids=not isinstance(prompt, str))

    def _prompt(self, cells: Mapping[str, Any]) -> Any:
        """Text, token ids or a conversation."""
        names = [name for name in self.prompt_columns if name in cells]
        if not names:
            raise ValueError(f"the row has no {' or '.join(self.prompt_columns)}")
        if len(names) > 1:
            raise ValueError(f"the row has {' and '.join(names)}: choose with {self.prompt_option}")
        prompt = cells[names[0]]
        if find_columns(names, ("messages", "prompt_token_ids")):
            if not isinstance(prompt := _from_text(prompt), list):
                raise ValueError(f"{names[0]}={brief(prompt)} is invalid: use a list, in JSON")
        elif self.chat and isinstance(prompt, str):
            return [{"role": "user", "content": prompt}]
        return prompt


def seeded(sampling: Mapping[str, Any], row_id: object) -> Mapping[str, Any]:
    """A job's sampling fields, with one row's seed."""
    if (seed := sampling.get("seed")) is None:
        return sampling
    # Stored jobs resume by this formula.
    own = xxhash.xxh3_64_intdigest(f"{seed} {row_id}".encode(errors="surrogatepass"))
    return {**sampling, "seed": own}


def rehearse(llm: "LLM", params: SamplingParams, chat: bool) -> None:
    """A setting that this model cannot take would otherwise be recorded as every row's error."""
    if chat:
        llm.encode_chats([[{"role": "user", "content": "Hello"}]])
    trial = replace(params, n=1, min_tokens=0, max_tokens=1)
    if error := llm.generate([[0]], trial, use_tqdm=False)[0].error:
        raise ValueError(error)


def engine_failure(sample: Delta, llm: "LLM") -> str | None:
    """Why the sample failed, if that says nothing about its row."""
    if sample.finish_reason == "abort" or (sample.error and not llm.healthy):
        return sample.error or "the engine dropped a request"
    return None


def describe_fault(error: Exception) -> str:
    # The engine numbers the prompts of a call, and each row is a call of its own.
    return str(error).replace("prompt 0 ", "the prompt ", 1)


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
