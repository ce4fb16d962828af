"""The Row that every reader yields, and the limits that all readers share."""

import re
from dataclasses import dataclass, field
from typing import Any

from jaxmind.protocol.columns import Layout

MAX_ROW_SIZE = 4_000_000  # In characters; for Parquet, in bytes.

TOO_LARGE = f"the row is over the limit of {MAX_ROW_SIZE:,} characters"
# Undecodable bytes are read as these surrogates, so that only their own row fails.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


@dataclass(frozen=True)
class Row:
    line: int  # The line where the row starts. For Parquet, the row's number.
    cells: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # Why it could not be read.
    layout: Layout = "json"
    file: str | None = None  # Set only if the job has several input files.

    @property
    def place(self) -> str:
        return f"line {self.line}" + (f" of {self.file}" if self.file else "")

    def where(self) -> dict[str, Any]:
        """The row's location, as fields of an error record."""
        return {"line": self.line} | ({"file": self.file} if self.file else {})


def encoding_fault(text: str) -> str | None:
    if not _NOT_TEXT.search(text):
        return None
    return "the text has a NUL or another encoding: save it as UTF-8, or give --encoding"
