"""Converts a table's cell to the value that the same row would have in JSON."""

import json
import re
from contextlib import suppress
from typing import Any

import numpy as np

from jaxmind.sampling_params import SamplingParams
from jaxmind.setting_kinds import BOOLEAN
from jaxmind.settings import names_where

_TEXT_FIELDS = (
    *("system", "guided_regex", "guided_grammar", "suffix", "chat_template", "adapter_name"),
)
_FLAG_FIELDS = (
    *names_where(SamplingParams, lambda each: each.kind is BOOLEAN),
    *("do_sample", "enable_thinking", "add_special_tokens"),
    *("add_generation_prompt", "continue_final_message"),
)
_THOUSANDS = re.compile(r"\s*[1-9]\d{0,2}\.000\s*")


def is_blank(value: object) -> bool:
    """Whether a cell is null, empty or NaN, which is how a table leaves a value out."""
    return value is None or value == "" or value != value  # Only NaN differs from itself.


def read_setting(field: str, cell: Any) -> Any:
    """A table may hold a setting as text, or an integer as 64.0 where its column has gaps."""
    if field in _TEXT_FIELDS:
        return cell
    if field.endswith("_tokens") and _THOUSANDS.fullmatch(cell if isinstance(cell, str) else ""):
        return cell  # "2.000" could be 2 or 2,000. Left as text, it will be refused.
    value = from_text(cell)
    match field, value:
        case "stop" | "bad_words", [str(), *_] | []:
            return value
        case "stop" | "bad_words", _:  # A stop of 42 or "[1]" is that text.
            return [cell] if isinstance(cell, str) else cell
        case "logit_bias", []:  # An empty map in Arrow.
            return {}
        case _, 0 | 1 if field in _FLAG_FIELDS:
            return bool(value)
        case _, float() if value.is_integer():
            value = int(value)
    takes_ids = field in ("stop_token_ids", "allowed_token_ids")
    return [value] if takes_ids and isinstance(value, int) else value


def from_text(cell: Any) -> Any:
    """Parse a cell as JSON. Anything else is returned as it is, for the field's own check."""
    if isinstance(cell, str):
        with suppress(ValueError, RecursionError):
            return json.loads(cell.lower() if cell.lower() in ("true", "false") else cell)
    return cell


def conversation_in(text: str) -> list[Any] | None:
    """A table holds a conversation as JSON text. Any other text is a prompt."""
    value = from_text(text) if text.lstrip().startswith("[") else None
    keys = {"role", "content"}
    if isinstance(value, list) and all(isinstance(m, dict) and m.keys() >= keys for m in value):
        return value or None
    return None


def from_arrow(value: Any) -> Any:
    """Undo Arrow's changes: it adds other rows' keys as nulls, and turns a map into pairs."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    is_map = isinstance(value, list) and value and isinstance(value[0], tuple)
    # JSON has no keys such as dates or lists, so those maps stay pairs.
    if is_map and all(isinstance(key, str | int | float) for key, _ in value):
        value = dict(value)
    if isinstance(value, dict):
        return {key: from_arrow(item) for key, item in value.items() if item is not None}
    return [from_arrow(item) for item in value] if isinstance(value, list) else value
