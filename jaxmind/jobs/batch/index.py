"""A first pass over the input, which keeps only each row's id and line number.

It runs before the model loads, and finds every error that rejects the whole file. Every shard
indexes the whole input, so that all agree on row numbers and on which of two rows with the same id
is the duplicate.
"""

from array import array
from collections.abc import Collection, Iterator
from dataclasses import replace
from decimal import Decimal
from itertools import compress, islice
from math import inf
from uuid import UUID

from tqdm import tqdm

from jaxmind.jobs.batch.formats import Format, Id, Task
from jaxmind.jobs.batch.input_file import InputFiles
from jaxmind.protocol.cells import is_blank
from jaxmind.validation import brief

MAX_ID_CHARS = 1024
_CHECK_EVERY = 32  # Rows between checks that the input files are unchanged.


class Index:
    def __init__(self, source: InputFiles, row_format: Format) -> None:
        self._source, self._row_format = source, row_format
        self._stamps = {str(file.path): (file, file.stamp()) for file in source.files}
        self._own_ids: list[Id | None] = []
        self._lines = array("Q")
        self._first_row_by_id: dict[
            str, int
        ] = {}  # Ids are compared as text, because a table cannot distinguish 7 from "7".
        for row in tqdm(source.rows(), "Reading the input", unit="row", leave=False, delay=1):
            row_format.check(row)
            own = _valid_id(row_format.own_id(row))
            self._own_ids.append(own)
            self._lines.append(row.line)
            if own is not None:
                self._first_row_by_id.setdefault(str(own), len(self))

    def __len__(self) -> int:
        return len(self._own_ids)

    def id_of(self, number: int) -> Id | None:
        """The row's own id, or else its number. None if that number is another row's id."""
        if (own := self._own_ids[number - 1]) is not None:
            return own
        return None if str(number) in self._first_row_by_id else number

    def tasks(self, wanted: bytearray) -> Iterator[Task]:
        """Read the input again, and yield the rows whose numbers are set in `wanted`."""
        numbered = compress(enumerate(self._source.rows(), 1), wanted[1:])
        while chunk := [*islice(numbered, _CHECK_EVERY)]:
            # Only these rows' files, or the work would grow with files times rows.
            self.check_unchanged({row.file for _, row in chunk if row.file})
            for number, row in chunk:
                fault = row.error or self._id_fault(number, self._row_format.own_id(row))
                yield Task(number, self.id_of(number), replace(row, error=fault))
        self.check_unchanged()

    def check_unchanged(self, paths: Collection[str] = ()) -> None:
        """Raise if one of these files has changed. By default, all are checked."""
        for path in paths or self._stamps:
            file, stamp = self._stamps[path]
            if file.stamp() != stamp:
                raise ValueError(f"{file.path} was changed while the job was reading it")

    def _id_fault(self, number: int, cell: object) -> str | None:
        own = _valid_id(cell)
        if own is None and not is_blank(cell):
            remedy = f"use a number, or text of up to {MAX_ID_CHARS} characters"
            return f"the id {brief(cell)} is invalid: {remedy}"
        first_row = self._first_row_by_id.get(str(number if own is None else own), number)
        if first_row == number:
            return None
        other = f"row {first_row}, on line {self._lines[first_row - 1]}"
        if own is None:
            return f"the row has no id, and its number is the id of {other}: give it an id"
        return f"duplicate id: {brief(own)} is also the id of {other}"


def _valid_id(cell: object) -> Id | None:
    cell = str(cell) if isinstance(cell, Decimal | UUID) else cell
    if isinstance(cell, bool) or not isinstance(cell, Id) or is_blank(cell) or cell in (inf, -inf):
        return None
    return cell if len(str(cell)) <= MAX_ID_CHARS else None
