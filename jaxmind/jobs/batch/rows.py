"""What every reader yields, and which of a row's columns mean something to us."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

MAX_ROW_SIZE = 4_000_000  # In characters; for Parquet, in bytes.
PROMPT_COLUMNS = ("prompt", "messages", "prompt_token_ids")

TOO_LARGE = f"the row is over the limit of {MAX_ROW_SIZE:,} characters"
# Bytes that did not decode arrive as these surrogates, so that they spoil their own row alone.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


@dataclass(frozen=True)
class Row:
    line: int  # Where it starts. For Parquet, its number.
    cells: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # Why it could not be read.


def encoding_fault(text: str) -> str | None:
    if not _NOT_TEXT.search(text):
        return None
    return "the text has a NUL or another encoding: save it as UTF-8, or give --encoding"


def find_columns(names: Iterable[str], wanted: tuple[str, ...]) -> dict[str, str]:
    """Each of `wanted` that is among `names`, with its spelling there: `Max Tokens` will do for
    `max_tokens`. The exact spelling wins, and otherwise the first."""
    return _find_columns(tuple(names), wanted)


def is_blank(value: object) -> bool:
    """Tables have no way to leave a cell out but these."""
    return value is None or value == "" or value != value


@lru_cache(maxsize=16)  # The rows of a file mostly have the same columns.
def _find_columns(names: tuple[str, ...], wanted: tuple[str, ...]) -> dict[str, str]:
    spellings = {_folded(name): name for name in reversed(names)}
    found = {want: want if want in names else spellings.get(_folded(want)) for want in wanted}
    return {want: name for want, name in found.items() if name is not None}


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()
