"""Sorts a row's columns into the prompt, settings and data, and renames data that would clash."""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from jaxmind.protocol.cells import from_text, is_blank
from jaxmind.protocol.field_names import (
    ALIASES,
    CHAT_FIELDS,
    GRAMMAR_FIELDS,
    REQUEST_FIELDS,
    UNSUPPORTED,
)
from jaxmind.validation import brief

Layout = Literal["json", "csv", "arrow"]

PROMPT_COLUMNS = ("prompt", "messages", "prompt_token_ids")
# Objects that hold further fields.
NESTED_COLUMNS = ("sampling_params", "extra_body", "gen_config", "generation_config")
SETTING_COLUMNS = (
    *REQUEST_FIELDS,
    *GRAMMAR_FIELDS,
    *CHAT_FIELDS,
    *ALIASES,
    *UNSUPPORTED,
    *NESTED_COLUMNS,
    *("top_logprobs", "do_sample", "adapter_name"),
)
# Fields whose names ordinary data may also have. An inexact name differs from the field's in
# letter case or separators, as `Stop` does from `stop`.
_AMBIGUOUS_IF_INEXACT = ("system", "tools")
_AMBIGUOUS_IF_INEXACT_OR_IN_A_TABLE = (
    *("n", "stop", "stop_words", "seed", "random_seed", "temperature", "logprobs"),
)
_ALWAYS_AMBIGUOUS = (
    *("documents", "echo", "functions", "generation_config", "json_schema", "modalities"),
    *("regex", "suffix", "verbosity"),
)
_MAX_TEMPERATURE = 2  # The highest temperature that OpenAI's API takes.


@dataclass(frozen=True)
class Columns:
    """What the user has said about the columns."""

    prompt_column: str | None = None
    data_columns: tuple[str, ...] = ()
    setting_columns: tuple[str, ...] = ()
    as_flags: bool = True  # Whether messages name command-line flags, or Python keywords.

    def __post_init__(self) -> None:
        for name in self.setting_columns:
            if not find_columns([name], SETTING_COLUMNS):
                raise ValueError(f"{self.advice('setting', name)} names no field of a request")
            if name in self.data_columns:
                raise ValueError(f"the column {name!r} cannot be both a setting and data")

    @property
    def prompts(self) -> tuple[str, ...]:
        return (self.prompt_column,) if self.prompt_column else PROMPT_COLUMNS

    def settings(self, names: Iterable[str]) -> dict[str, str]:
        """Each field of a request that has a column among `names`, with that column's name."""
        return _settings(tuple(names), (*self.prompts, *self.data_columns))

    def check(self, cells: Mapping[str, Any], layout: Layout) -> None:
        """Raise if a column could be either a setting or data, and the user has not said which."""
        declared_settings = find_columns(cells, self.setting_columns).values()
        for field, name in self.settings(cells).items():
            # Ray gives a tensor as an array, which is neither equal nor unequal to anything.
            cell = cells[name].tolist() if hasattr(cells[name], "tolist") else cells[name]
            if name not in declared_settings and _could_be_data(field, name, cell, layout):
                raise ValueError(
                    f"the column {name!r}, with {brief(cell)}, could be data or a request's "
                    f"{field}: give {self.advice('data', name)} or {self.advice('setting', name)}"
                )

    def option(self, name: str) -> str:
        return f"--{name.replace('_', '-')}" if self.as_flags else name

    def advice(self, kind: Literal["data", "setting"], column: str) -> str:
        if self.as_flags:
            return f"--{kind}-column {shlex.quote(column)}"
        return f"{kind}_columns=[{column!r}]"


def find_columns(names: Iterable[str], wanted: tuple[str, ...]) -> dict[str, str]:
    """Each of `wanted` that is among `names`, with its name there: `Max Tokens` will do for
    `max_tokens`. The exact name wins, and otherwise the first."""
    return _find_columns(tuple(names), wanted)


def unclashed(name: str, reserved: Collection[str], taken: Collection[str]) -> str:
    """An input column's name in the output, with `input_` before it if a result has that name."""
    if name in reserved:
        while name in reserved or name in taken:
            name = f"input_{name}"
    return name


def _could_be_data(field: str, name: str, cell: Any, layout: Layout) -> bool:
    if field in _AMBIGUOUS_IF_INEXACT:
        return name != field and not is_blank(cell)
    if field not in _AMBIGUOUS_IF_INEXACT_OR_IN_A_TABLE:
        return field in _ALWAYS_AMBIGUOUS and not is_blank(cell)
    if is_blank(value := from_text(cell)):
        return False
    if name == field and layout == "json":
        return field == "seed" and isinstance(value, str)  # A seed text, and so data.
    match field, value:
        case "temperature", int() | float():
            return not 0 <= value <= _MAX_TEMPERATURE
        case "temperature", _:  # A word such as "hot". A mistyped number fails only its own row.
            return isinstance(value, str) and value.isalpha()
        case "logprobs", _:  # Earlier results have a list under this name.
            return isinstance(value, list | dict)
    return True


@lru_cache(maxsize=16)
def _settings(names: tuple[str, ...], others: tuple[str, ...]) -> dict[str, str]:
    taken = find_columns(names, others).values()
    return find_columns([name for name in names if name not in taken], SETTING_COLUMNS)


@lru_cache(maxsize=64)  # The rows of a file mostly have the same columns.
def _find_columns(names: tuple[str, ...], wanted: tuple[str, ...]) -> dict[str, str]:
    by_folded_name = {_folded(name): name for name in reversed(names)}
    found = {want: want if want in names else by_folded_name.get(_folded(want)) for want in wanted}
    return {want: name for want, name in found.items() if name is not None}


@lru_cache(maxsize=1024)
def _folded(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()
