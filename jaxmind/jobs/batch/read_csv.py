"""Reads CSV and TSV. The header is the first line that names a prompt column; cells stay text."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Self, TextIO

from jaxmind.jobs.batch.rows import MAX_ROW_SIZE, TOO_LARGE, Row, encoding_fault
from jaxmind.protocol.columns import find_columns
from jaxmind.validation import brief

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20  # The header must be within this many lines. A title or notes may be above it.


def read_csv(text: TextIO, usual_delimiter: str, prompt_columns: tuple[str, ...]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    lines = _Lines(text)
    header_line, delimiter = _find_header(lines, usual_delimiter + _DELIMITERS, prompt_columns)
    # Keep leading spaces, which may be part of a prompt, unless the header has a space after every
    # delimiter.
    padded = header_line.count(f"{delimiter} ") == header_line.count(delimiter) > 0
    records = csv.reader(
        chain([header_line], lines), delimiter=delimiter, skipinitialspace=padded, strict=True
    )
    header = next(records)
    names = _column_names(header)
    while True:
        line = lines.start_row()
        try:
            cells = next(records)
        except StopIteration:
            return
        except csv.Error as error:
            fault = f"a quote is out of place ({error}): quote the cell, and double those inside"
            # The open quote took in later lines, which may be separate rows.
            if lines.number > line:
                raise ValueError(f"line {line}: {fault}") from None
            yield Row(line, error=fault)
        else:
            # Concatenated files repeat their header.
            repeats_header = len(header) > 1 and cells == header
            if line <= _HEADER_WITHIN and _is_a_better_header(cells, header, prompt_columns):
                raise ValueError(
                    f"line {line} looks like the header, and so does an earlier one: "
                    "delete the lines above the real header"
                )
            if delimiter == "\t" and _quote_spans_rows(cells):
                raise ValueError(
                    f"line {line}: a quote joins lines that look like rows of their own: "
                    "quote the cells that hold quotes, and double those inside"
                )
            # Skip rows of several empty cells, which spreadsheets leave at the end. A single empty
            # cell is a row whose prompt is missing.
            is_row = cells == [""] or any(cell.strip() for cell in cells)
            if is_row and not repeats_header:
                yield _row(line, names, cells)


class _Lines:
    """Iterates over lines, and raises once a row exceeds MAX_ROW_SIZE. A row can span many lines,
    since a quoted cell may contain line breaks."""

    def __init__(self, text: TextIO) -> None:
        self._text, self.number = text, 0
        self.start_row()

    def start_row(self) -> int:
        self._first, self._chars_left = self.number + 1, MAX_ROW_SIZE
        return self._first

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if not (line := self._text.readline(max(self._chars_left, 0) + len("\r\n"))):
            raise StopIteration
        if len(line.rstrip("\r\n")) > self._chars_left:
            raise ValueError(f"line {self._first}: {TOO_LARGE}, or a quote is never closed")
        self.number += 1
        self._chars_left -= len(line)
        return line.lstrip("\ufeff") if self.number == self._first else line


def _find_header(lines: _Lines, delimiters: str, wanted: tuple[str, ...]) -> tuple[str, str]:
    """The header's line, and its delimiter."""
    first = ""
    for line in islice(lines, _HEADER_WITHIN):
        splits = {
            d: next(csv.reader([line], delimiter=d, skipinitialspace=True)) for d in delimiters
        }
        if fitting := [d for d, cells in splits.items() if find_columns(cells, wanted)]:
            if fault := encoding_fault(line):
                raise ValueError(f"line {lines.number}: {fault}")
            return line, max(fitting, key=lambda delimiter: len(splits[delimiter]))
        first = first or line.strip()
    if not first:
        raise ValueError("it is empty, or starts with many blank lines")
    raise ValueError(
        encoding_fault(first)
        or f"no header names a column {' or '.join(wanted)}, and the file starts with "
        f"{brief(first)}: name the prompts' column with --prompt-column"
    )


def _is_a_better_header(cells: list[str], header: list[str], wanted: tuple[str, ...]) -> bool:
    """Whether `cells` is the real header, and `header` only a title that names a prompt column."""
    # A one-cell title does not reveal the delimiter, so try the others.
    if len(header) == len(cells) == 1:
        cells = re.split("[;\t|]", cells[0])
    named = [name for name in header if name.strip()]
    candidate = [cell for cell in cells if cell.strip()]
    return len(candidate) > len(named) and bool(find_columns(candidate, wanted))


def _quote_spans_rows(cells: list[str]) -> bool:
    """Whether a quoted cell seems to contain whole rows. Many tools write TSV without quoting, so a
    quote in a prompt can be misread as opening a cell that runs over several rows."""
    text = "".join(cells)
    tabs, line_breaks = text.count("\t"), text.count("\n")
    has_tabs_of_whole_rows = tabs > 0 and tabs == line_breaks * (len(cells) - 1)
    is_indented_text = "\n\t" in text
    return has_tabs_of_whole_rows and not is_indented_text


def _column_names(header: list[str]) -> list[str | None]:
    [(name, count)] = Counter(filter(str.strip, header)).most_common(1)
    if count > 1:
        raise ValueError(f"{count} columns are named {name!r}: rename all but one")
    return [name.strip() or None for name in header]


def _row(line: int, names: list[str | None], cells: list[str]) -> Row:
    if fault := encoding_fault("".join(cells)):
        return Row(line, error=fault)
    lacks_named_column, has_extra_cell = any(names[len(cells) :]), any(cells[len(names) :])
    if lacks_named_column or has_extra_cell:
        fault = f"the header has {len(names)} cells, and the row {len(cells)}"
        return Row(line, error=f"{fault}: quote any cell that holds a delimiter or a line break")
    columns = enumerate(zip(names, cells, strict=False), 1)
    named = {name or f"column_{i}": cell for i, (name, cell) in columns if name or cell}
    return Row(line, named, layout="csv")
