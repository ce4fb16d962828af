"""Reads CSV and TSV. The header is the first line that names a prompt column; cells stay text."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Self, TextIO

from jaxmind.jobs.batch.rows import MAX_ROW_SIZE, TOO_LARGE, Row, encoding_fault
from jaxmind.jobs.batch.table import (
    HEADER_WITHIN,
    check_header,
    column_names,
    named_cells,
    no_header,
)
from jaxmind.protocol.columns import find_columns

_DELIMITERS = ",;\t|"


def read_csv(text: TextIO, usual_delimiter: str, prompt_columns: tuple[str, ...]) -> Iterator[Row]:
    lines = _Lines(text)
    header_line, delimiter = _find_header(lines, usual_delimiter, prompt_columns)
    # Keep leading spaces, which may be part of a prompt, unless the header has a space after every
    # delimiter.
    padded = header_line.count(f"{delimiter} ") == header_line.count(delimiter) > 0
    records = csv.reader(
        chain([header_line], lines), delimiter=delimiter, skipinitialspace=padded, strict=True
    )
    line = lines.number
    try:
        header = next(records)
    except csv.Error as error:
        raise ValueError(f"line {line}: {_quote_fault(error)}") from None
    names = column_names(header)
    while True:
        line = lines.start_row()
        try:
            cells = next(records)
        except StopIteration:
            return
        except csv.Error as error:
            # The open quote took in later lines, which may be separate rows.
            if lines.number > line:
                raise ValueError(f"line {line}: {_quote_fault(error)}") from None
            yield Row(line, error=_quote_fault(error))
        else:
            # Concatenated files repeat their header.
            repeats_header = len(header) > 1 and cells == header
            if line <= HEADER_WITHIN:
                # A one-cell title does not reveal the delimiter, so try the others.
                split = re.split("[;\t|]", cells[0]) if len(header) == len(cells) == 1 else cells
                check_header(line, split, header, prompt_columns)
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


def header_delimiter(line: str, usual: str, wanted: tuple[str, ...]) -> str | None:
    """The delimiter with which `line` names a wanted column, if there is one. A sniffer that looks
    at the rows would take the commas in a column of sentences for delimiters."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    splits = {
        delimiter: next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        for delimiter in usual + _DELIMITERS
    }
    fitting = [delimiter for delimiter, cells in splits.items() if find_columns(cells, wanted)]
    return max(fitting, key=lambda delimiter: len(splits[delimiter]), default=None)


def _find_header(lines: _Lines, usual_delimiter: str, wanted: tuple[str, ...]) -> tuple[str, str]:
    """The header's line, and its delimiter."""
    first = ""
    for line in islice(lines, HEADER_WITHIN):
        if delimiter := header_delimiter(line, usual_delimiter, wanted):
            if fault := encoding_fault(line):
                raise ValueError(f"line {lines.number}: {fault}")
            return line, delimiter
        first = first or line.strip()
    if not first:
        raise ValueError("it is empty, or starts with many blank lines")
    raise ValueError(encoding_fault(first) or no_header(wanted, first))


def _quote_fault(error: csv.Error) -> str:
    return f"a quote is out of place ({error}): quote the cell, and double those inside"


def _quote_spans_rows(cells: list[str]) -> bool:
    """Whether a quoted cell seems to contain whole rows. Many tools write TSV without quoting, so a
    quote in a prompt can be misread as opening a cell that runs over several rows."""
    text = "".join(cells)
    tabs, line_breaks = text.count("\t"), text.count("\n")
    has_tabs_of_whole_rows = tabs > 0 and tabs == line_breaks * (len(cells) - 1)
    is_indented_text = "\n\t" in text
    return has_tabs_of_whole_rows and not is_indented_text


def _row(line: int, names: list[str | None], cells: list[str]) -> Row:
    named = named_cells(names, cells)
    if fault := encoding_fault("".join(cells)):
        return Row(line, error=fault, salvaged=named)
    lacks_named_column, has_extra_cell = any(names[len(cells) :]), any(cells[len(names) :])
    if lacks_named_column or has_extra_cell:
        fault = f"the header has {len(names)} cells, and the row {len(cells)}"
        remedy = "quote any cell that holds a delimiter or a line break"
        return Row(line, error=f"{fault}: {remedy}", salvaged=named)
    return Row(line, named, layout="csv")
