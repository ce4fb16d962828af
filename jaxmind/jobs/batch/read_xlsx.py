"""Reads one sheet of an Excel workbook, a row at a time. Its header is found as in CSV."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from itertools import islice
from typing import IO, Any

from jaxmind.jobs.batch.rows import MAX_ROW_SIZE, TOO_LARGE, Row
from jaxmind.jobs.batch.table import (
    HEADER_WITHIN,
    check_header,
    column_names,
    named_cells,
    no_header,
)
from jaxmind.protocol.columns import find_columns
from jaxmind.validation import check_choice

MAX_SHARED_BYTES = 1 << 29  # A workbook keeps all its text in one part, which is read at once.
_PADDED = re.compile("00+")  # The number format of a postal code, or of an id such as 007.
# What zipfile and openpyxl raise for a damaged or encrypted workbook, besides ValueError.
_DAMAGE = (
    *(zipfile.BadZipFile, OSError, RuntimeError, SyntaxError),
    *(LookupError, TypeError, AttributeError, OverflowError),
)


def read_xlsx(
    file: IO[bytes], sheet: str | None, prompt_columns: tuple[str, ...], for_template: bool
) -> Iterator[Row]:
    """A number in a prompt column becomes text, unless the column is a value `for_template`."""
    try:
        # A cell gives either its formula or that formula's saved result, so both are opened.
        with closing(_open(file, True)) as values, closing(_open(file, False)) as formulas:
            name = _choose_sheet(values, sheet, prompt_columns)
            yield from _rows(values[name], formulas[name], prompt_columns, for_template)
    except _DAMAGE as error:
        raise ValueError(
            f"it cannot be read as .xlsx ({error}): save it again, with no password"
        ) from None


def _open(file: IO[bytes], results: bool) -> Any:
    import openpyxl

    parts = zipfile.ZipFile(file).infolist()
    if any(p.file_size > MAX_SHARED_BYTES for p in parts if "worksheets/" not in p.filename):
        raise ValueError(f"its text is over {MAX_SHARED_BYTES >> 20} MiB: save it as CSV")
    with warnings.catch_warnings(action="ignore"):  # They are about styles and the like.
        book = openpyxl.load_workbook(file, read_only=True, data_only=results, keep_links=False)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs declare too few rows.
    return book


def _choose_sheet(book: Any, given: str | None, wanted: tuple[str, ...]) -> str:
    if given is not None:
        check_choice("--sheet", given, tuple(sheet.title for sheet in book.worksheets))
        return given
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    fitting = [
        sheet.title
        for sheet in visible
        if any(find_columns(_texts(row), wanted) for row in islice(sheet.rows, HEADER_WITHIN))
    ]
    if len(fitting) > 1:
        raise ValueError(f"the sheets {', '.join(fitting)} all have prompts: choose with --sheet")
    return fitting[0] if fitting else book.active.title


def _rows(values: Any, formulas: Any, wanted: tuple[str, ...], for_template: bool) -> Iterator[Row]:
    rows = enumerate(zip(values.rows, formulas.rows, strict=True), 1)
    header = _find_header((cells for _, (cells, _) in islice(rows, HEADER_WITHIN)), wanted)
    names = column_names(header)
    prompts = {names.index(name) for name in find_columns(filter(None, names), wanted).values()}
    for line, (cells, sources) in rows:
        if line <= HEADER_WITHIN:
            check_header(line, _texts(cells), header, wanted)
        if len(header) > 1 and [cell.value for cell in cells] == [name or None for name in header]:
            continue  # Tables that were pasted together repeat their header.
        found, error = [*map(_value, cells)], None
        for place, (cell, source) in enumerate(zip(cells, sources, strict=True)):
            # A formula whose result is empty text has the type "str".
            if source.data_type == "f" and cell.value is None and cell.data_type == "n":
                found[place] = source.value if isinstance(source.value, str) else None
                fault = "is a formula with no saved result: open the file in Excel, and save it"
            else:
                fault = f"has the error {cell.value}" if cell.data_type == "e" else ""
            if place in prompts and fault:
                error = f"the cell {cell.coordinate} {fault}"
            elif place in prompts and found[place] is not None and not for_template:
                found[place] = str(found[place])
        if sum(len(cell) for cell in found if isinstance(cell, str)) > MAX_ROW_SIZE:
            yield Row(line, error=TOO_LARGE)
        elif error or any(str(cell).strip() for cell in found if cell is not None):
            yield Row(line, named_cells(names, found), error, layout="csv")


def _find_header(top: Iterator[Any], wanted: tuple[str, ...]) -> list[str]:
    first: list[str] = []
    for cells in map(_texts, top):
        if find_columns(cells, wanted):
            return cells
        first = first or [*filter(None, cells)]
    raise ValueError(no_header(wanted, first) if first else "its sheet is empty")


def _texts(cells: Any) -> list[str]:
    return ["" if cell.value is None else str(_value(cell)) for cell in cells]


def _value(cell: Any) -> Any:
    from openpyxl.utils.escape import unescape

    match cell.value:
        case str(text):
            # Excel writes a carriage return as _x000D_, and some programs an emoji as two of those.
            return (
                unescape(text).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
            )
        case datetime() as moment:
            return (moment.date() if moment.time() == time() else moment).isoformat()
        case int(number) if _PADDED.fullmatch(cell.number_format):
            return str(number).zfill(len(cell.number_format))
        case float(number) if (
            number.is_integer() and abs(number) <= 2**53
        ):  # Or it would gain digits.
            return int(number)
    return cell.value
