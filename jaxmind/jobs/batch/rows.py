"""What every reader yields."""

import re
from dataclasses import dataclass, field
from typing import Any

from jaxmind.protocol.columns import Layout

MAX_ROW_SIZE = 4_000_000  # In characters; for Parquet, in bytes.

TOO_LARGE = f"the row is over the limit of {MAX_ROW_SIZE:,} characters"
# Bytes that did not decode arrive as these surrogates, so that they spoil their own row alone.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


@dataclass(frozen=True)
class Row:
    line: int  # Where it starts. For Parquet, its number.
    cells: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # Why it could not be read.
    layout: Layout = "json"
    file: str | None = None  # Only in a job with several.

    @property
    def place(self) -> str:
        return f"line {self.line}" + (f" of {self.file}" if self.file else "")

    def where(self) -> dict[str, Any]:
        """The same as the fields of an error record."""
        return {"line": self.line} | ({"file": self.file} if self.file else {})


def encoding_fault(text: str) -> str | None:
    if not _NOT_TEXT.search(text):
        return None
    return "the text has a NUL or another encoding: save it as UTF-8, or give --encoding"
