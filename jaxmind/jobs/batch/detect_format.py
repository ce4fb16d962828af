"""Detects whether the input has plain rows or OpenAI's, from each file's first recognisable row."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxmind.jobs.batch.formats import Format
from jaxmind.jobs.batch.input_file import TABLES, InputFile, InputFiles
from jaxmind.jobs.batch.openai_format import OpenAIFormat
from jaxmind.jobs.batch.plain_format import PlainFormat
from jaxmind.jobs.batch.rows import Row
from jaxmind.jobs.batch.state import FORMAT_VERSION
from jaxmind.protocol.columns import find_columns
from jaxmind.protocol.errors import INPUT_FAULTS
from jaxmind.protocol.job_parser import JobParser
from jaxmind.validation import brief

logger = logging.getLogger(__name__)


def choose_format(
    source: InputFiles,
    parser: JobParser,
    sampling: Mapping[str, Any],
    model: str,
    version: int = FORMAT_VERSION,
    id_column: str | None = None,
) -> Format:
    # Data that is saved in parts often has some empty ones.
    nonempty = [file for file in source.files if any(file.rows())]
    if not nonempty:
        raise ValueError(f"{source.files[0].path} holds no rows")
    plain_path = openai_path = None
    logged: set[tuple[str, ...]] = set()
    for file in nonempty:
        if row := _first_plain_row(file, parser):
            if (names := tuple(row.cells)) not in logged:
                _log_columns(row, file, parser, id_column or "id")
                logged.add(names)
            plain_path = file.path
        else:
            openai_path = file.path
    if plain_path and openai_path:
        raise ValueError(
            f"{openai_path} is in OpenAI's batch format, and {plain_path} is not: "
            "give each its own job"
        )
    if id_column is not None:
        _check_id_column(id_column, nonempty, openai_path)
    if plain_path:
        parser = replace(parser, chat=parser.chat or bool(sampling.get("tools")))
        return PlainFormat({"max_tokens": None, **sampling}, parser, version, id_column or "id")
    return OpenAIFormat(sampling, model, parser.chat_defaults)


def _first_plain_row(file: InputFile, parser: JobParser) -> Row | None:
    """None if the file is in OpenAI's format."""
    for row in file.rows():
        if find_columns(row.cells, file.prompt_columns) and not _template_fault(row, parser):
            return row
        if OpenAIFormat.fits(row):
            flags = {
                "--prompt-template": parser.template,
                "--prompt-column": file.prompt_column,
                "--chat": parser.chat and not parser.chat_defaults,
            }
            if flag := next((flag for flag, given in flags.items() if given), None):
                raise ValueError(f"{file.path} is in OpenAI's batch format: leave out {flag}")
            return None
    first = next(file.rows())
    cause = (not first.error and _template_fault(first, parser)) or _diagnosis(first, file)
    raise ValueError(f"{file.path} has no row with a prompt; {cause}")


def _check_id_column(name: str, files: list[InputFile], openai_path: Path | None) -> None:
    """With a mistyped name, every row would silently get its number as its id."""
    if openai_path:
        raise ValueError(f"{openai_path} is in OpenAI's batch format: leave out --id-column")
    for file in files:
        if not any(find_columns(row.cells, (name,)) for row in file.rows()):
            raise ValueError(f"no row of {file.path} has the column {name!r}: correct --id-column")


def _template_fault(row: Row, parser: JobParser) -> str | None:
    try:
        if parser.template:
            parser.template.render(row.cells)
    except INPUT_FAULTS as error:
        return str(error)
    return None


def _log_columns(row: Row, file: InputFile, parser: JobParser, id_column: str) -> None:
    """Log which columns are used and which are only copied, so that a mistyped name is noticed."""
    used = [
        *find_columns(row.cells, (id_column, *parser.prompt_sources)).values(),
        *parser.columns.settings(row.cells).values(),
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
    if source.kind != ".json":
        return found
    return f"{found} (it was read as JSON, as its name has none of {', '.join(TABLES)}, .txt)"
