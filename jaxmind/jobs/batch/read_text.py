"""Reads .txt: a prompt on each line, unless the file is one of Excel's tables, or JSON."""

import re
from collections.abc import Iterator
from io import TextIOWrapper
from typing import TextIO

from jaxmind.jobs.batch.read_csv import header_delimiter, read_csv
from jaxmind.jobs.batch.read_json import read_json
from jaxmind.jobs.batch.rows import MAX_ROW_SIZE, TOO_LARGE, Row, encoding_fault, limited_lines
from jaxmind.jobs.batch.table import HEADER_WITHIN
from jaxmind.protocol.columns import PROMPT_COLUMNS

_JSON_START = re.compile(r'\s*+\[?\s*+\{\s*"')


def read_text(
    text: TextIOWrapper, prompt_columns: tuple[str, ...], column: str | None
) -> Iterator[Row]:
    """`column` is the name that a line gets. If it is None, the file must have named columns."""
    top = [text.readline(MAX_ROW_SIZE) for _ in range(HEADER_WITHIN)]
    top = [line for line in top if line.strip()]
    text.seek(0)
    keys = tuple(f'"{name}"' for name in (*prompt_columns, "custom_id"))
    has_json_row = any(_JSON_START.match(line) and any(k in line for k in keys) for line in top)
    if _JSON_START.match("".join(top)) or has_json_row:
        text.reconfigure(newline=None)
        return read_json(text)
    if top and (column is None or _is_a_table(top, prompt_columns)):
        return read_csv(text, "\t", prompt_columns)
    text.reconfigure(newline=None)
    return _read_lines(text, column or PROMPT_COLUMNS[0])


def _is_a_table(top: list[str], prompt_columns: tuple[str, ...]) -> bool:
    """A sentence may have the word "prompt" between commas, so below the first line only tabs
    make a header. Equal numbers of tabs are a table whose prompt column is yet to be named."""
    with_tabs = [line for line in top if "\t" in line.lstrip()]
    tab_counts = {line.lstrip().count("\t") for line in top}
    is_aligned = len(top) > 1 and len(tab_counts) == 1 and bool(with_tabs)
    candidates, names = (top[0], *with_tabs), ("id", *prompt_columns)
    return is_aligned or any(header_delimiter(line, "\t", names) for line in candidates)


def _read_lines(text: TextIO, column: str) -> Iterator[Row]:
    for number, line in limited_lines(text, MAX_ROW_SIZE):
        if line is None:
            yield Row(number, error=TOO_LARGE)
        elif fault := encoding_fault(line):
            yield Row(number, error=fault, salvaged={column: line})
        elif line.strip():
            yield Row(number, {column: line})
