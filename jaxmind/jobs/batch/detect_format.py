"""Detects whether the input has plain rows or OpenAI's, from each file's first recognisable row."""

import logging
from collections.abc import Mapping
from typing import Any

from jaxmind.jobs.batch.formats import Format
from jaxmind.jobs.batch.input_file import TABLES, InputFile, InputFiles
from jaxmind.jobs.batch.openai_format import OpenAIFormat
from jaxmind.jobs.batch.plain_format import PlainFormat
from jaxmind.jobs.batch.rows import Row
from jaxmind.protocol.columns import Columns, find_columns
from jaxmind.protocol.plain import RowParser
from jaxmind.validation import brief

logger = logging.getLogger(__name__)


def choose_format(
    source: InputFiles, parser: RowParser, sampling: Mapping[str, Any], model: str
) -> Format:
    # Data that is saved in parts often has some empty ones.
    nonempty = [file for file in source.files if any(file.rows())]
    if not nonempty:
        raise ValueError(f"{source.files[0].path} holds no rows")
    plain_path = openai_path = None
    for file in nonempty:
        if _is_plain(file, parser):
            plain_path = file.path
        else:
            openai_path = file.path
    if plain_path and openai_path:
        raise ValueError(
            f"{openai_path} is in OpenAI's batch format, and {plain_path} is not: "
            "give each its own job"
        )
    if plain_path:
        return PlainFormat({"max_tokens": None, **sampling}, parser)
    return OpenAIFormat(sampling, model)


def _is_plain(file: InputFile, parser: RowParser) -> bool:
    for row in file.rows():
        if find_columns(row.cells, file.prompt_columns):
            _log_columns(row, file, parser.columns)
            return True
        if OpenAIFormat.fits(row):
            if parser.chat or file.prompt_column:
                flag = "--chat" if parser.chat else "--prompt-column"
                raise ValueError(f"{file.path} is in OpenAI's batch format: leave out {flag}")
            return False
    first = next(file.rows())
    raise ValueError(f"{file.path} has no row with a prompt; {_diagnosis(first, file)}")


def _log_columns(row: Row, file: InputFile, columns: Columns) -> None:
    """Log which columns are used and which are only copied, so that a mistyped name is noticed."""
    used = [
        *find_columns(row.cells, ("id", *columns.prompts)).values(),
        *columns.settings(row.cells).values(),
    ]
    others = [name for name in row.cells if name not in used]
    copied = f"; only copying {', '.join(others)[:200]}" if others else ""
    logger.info(
        "The first row of %s, on line %d, gives %s%s", file.path, row.line, ", ".join(used), copied
    )


def _diagnosis(row: Row, source: InputFile) -> str:
    """Explain why `row`, the first of its file, has no prompt."""
    if not row.error:
        return f"the first has {brief([*row.cells])}: name its column with --prompt-column"
    found = f"on line {row.line}, {row.error}"
    if source.kind in TABLES:
        return found
    return f"{found} (it was read as JSON, as its name has none of {', '.join(TABLES)})"
