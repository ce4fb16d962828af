"""Chooses a file's row format, by its first row that is in either."""

import logging
from collections.abc import Mapping
from typing import Any

from jaxmind.jobs.batch.formats import Format
from jaxmind.jobs.batch.input_file import TABLES, InputFile
from jaxmind.jobs.batch.openai_format import OpenAIFormat
from jaxmind.jobs.batch.plain_format import PlainFormat
from jaxmind.jobs.batch.rows import Row
from jaxmind.protocol.columns import SETTING_COLUMNS, find_columns
from jaxmind.protocol.plain import RowParser
from jaxmind.validation import brief

logger = logging.getLogger(__name__)


def choose_format(source: InputFile, sampling: Mapping[str, Any], chat: bool) -> Format:
    first = None
    for row in source.rows():
        if find_columns(row.cells, source.prompt_columns):
            _report(row, source)
            return PlainFormat(sampling, RowParser(source.prompt_columns, chat, "--prompt-column"))
        if OpenAIFormat.fits(row):
            if chat or source.prompt_column:
                flag = "--chat" if chat else "--prompt-column"
                raise ValueError(f"{source.path} is in OpenAI's batch format: leave out {flag}")
            return OpenAIFormat(sampling)
        first = first or row
    if first is None:
        raise ValueError(f"{source.path} holds no rows")
    raise ValueError(f"{source.path} has no row with a prompt; {_diagnosis(first, source)}")


def _report(row: Row, source: InputFile) -> None:
    """A column of data can be named like a setting, and a setting can be misspelt."""
    roles = find_columns(row.cells, ("id", *source.prompt_columns, *SETTING_COLUMNS)).values()
    others = [name for name in row.cells if name not in roles]
    copied = f"; only copying {', '.join(others)[:200]}" if others else ""
    logger.info("The first row, on line %d, gives %s%s", row.line, ", ".join(roles), copied)


def _diagnosis(row: Row, source: InputFile) -> str:
    if not row.error:
        return f"the first has {brief([*row.cells])}: name its column with --prompt-column"
    found = f"on line {row.line}, {row.error}"
    if source.kind in TABLES:
        return found
    return f"{found} (it was read as JSON, as its name has none of {', '.join(TABLES)})"
