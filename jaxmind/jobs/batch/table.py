"""What the readers of CSV and of spreadsheets share: a header, and rows of cells under it."""

from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from jaxmind.protocol.columns import find_columns, unclashed
from jaxmind.validation import brief

HEADER_WITHIN = 20  # The header must be within this many lines. A title or notes may be above it.


def column_names(header: list[str]) -> list[str | None]:
    names = [name.strip() or None for name in header]
    [(name, count)] = Counter(filter(None, names)).most_common(1)
    if count > 1:
        raise ValueError(f"{count} columns are named {name!r}: rename all but one")
    return names


def named_cells(names: list[str | None], cells: Sequence[Any]) -> dict[str, Any]:
    """A column with no name is called by its number, in the rows where it is not empty."""
    columns, taken = enumerate(zip_longest(names, cells), 1), set(filter(None, names))
    return {
        name or unclashed(f"column_{number}", taken, ()): cell
        for number, (name, cell) in columns
        if name or cell not in (None, "")
    }


def check_header(line: int, cells: list[str], header: list[str], wanted: tuple[str, ...]) -> None:
    """Raise if `cells` is the real header, and `header` only a title that names a prompt column."""
    named = [name for name in header if name.strip()]
    candidate = [cell for cell in cells if cell.strip()]
    if len(candidate) > len(named) and find_columns(candidate, wanted):
        raise ValueError(
            f"line {line} looks like the header, and so does an earlier one: "
            "delete the lines above the real header"
        )


def no_header(wanted: tuple[str, ...], first: object) -> str:
    return (
        f"no header names a column {' or '.join(wanted)}, and the file starts with "
        f"{brief(first)}: name the prompts' column with --prompt-column or in --prompt-template"
    )
