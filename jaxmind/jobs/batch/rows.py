"""The Row that every reader yields, and the limits that all readers share."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TextIO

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
    # What could be made of the cells of a row that could not be read. They are only copied.
    salvaged: dict[str, Any] = field(default_factory=dict)

    @property
    def place(self) -> str:
        return f"line {self.line}" + (f" of {self.file}" if self.file else "")

    def columns(self) -> dict[str, Any]:
        """The cells for the row's record to keep."""
        return self.cells or _readable(self.salvaged)

    def where(self) -> dict[str, Any]:
        """The row's location, as fields of an error record."""
        return {"line": self.line} | ({"file": self.file} if self.file else {})


def limited_lines(text: TextIO, limit: int) -> Iterator[tuple[int, str | None]]:
    """Each line with its number. A line over the limit is None, and is never held whole."""
    for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
        if len(content := line.removesuffix("\n")) <= limit:
            # Concatenated files may have a BOM at the start of any line.
            yield number, content.lstrip("\ufeff")
            continue
        while line and not line.endswith("\n"):
            line = text.readline(limit)
        yield number, None


def _readable(cells: dict[str, Any]) -> dict[str, Any]:
    return {k: _NOT_TEXT.sub("\ufffd", v) if isinstance(v, str) else v for k, v in cells.items()}


def encoding_fault(text: str) -> str | None:
    if not _NOT_TEXT.search(text):
        return None
    return "the text has a NUL or another encoding: save it as UTF-8, or give --encoding"
