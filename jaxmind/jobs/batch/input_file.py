"""A job's input files. A file's extension selects its reader, and it can be read many times."""

import codecs
import gzip
import io
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxmind.jobs.batch.encoding import detect_encoding
from jaxmind.jobs.batch.read_csv import read_csv
from jaxmind.jobs.batch.read_json import read_json
from jaxmind.jobs.batch.read_parquet import read_parquet
from jaxmind.jobs.batch.read_text import read_text
from jaxmind.jobs.batch.read_xlsx import read_xlsx
from jaxmind.jobs.batch.rows import Row
from jaxmind.protocol.columns import PROMPT_COLUMNS

TABLES = (".csv", ".tsv", ".parquet", ".xlsx", ".xlsm")
# What a folder is searched for. A file that is named on its own, and has none of them, is JSON.
SUFFIXES = (".jsonl", ".ndjson", ".json", ".txt", *TABLES)
_WORKBOOKS = (".xlsx", ".xlsm")
_OTHER_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@dataclass(frozen=True)
class InputFile:
    path: Path
    prompt_column: str | None = None
    encoding: str | None = None  # By default it is detected.
    sheet: str | None = None
    template_columns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.path.is_file():
            raise ValueError(f"{self.path} is not a file; a pipe would not do, as it is read twice")
        if suffix_of(self.path) in _OTHER_WORKBOOKS:
            raise ValueError(f"{self.path} is a workbook of another kind: save it as .xlsx")

    @property
    def kind(self) -> str:
        suffix = suffix_of(self.path)
        return suffix if suffix in (*TABLES, ".txt") else ".json"

    @property
    def prompt_columns(self) -> tuple[str, ...]:
        if self.prompt_column:
            return (self.prompt_column,)
        return self.template_columns or PROMPT_COLUMNS

    @property
    def is_binary(self) -> bool:
        return self.kind in (".parquet", *_WORKBOOKS)

    @cached_property
    def detected_encoding(self) -> str:
        """It is UTF-8 if there is nothing to detect."""
        if self.encoding or self.is_binary:
            return "utf-8"
        with self._open() as file:
            return detect_encoding(file, str(self.path))

    def stamp(self) -> tuple[int, int]:
        """The file's size and modification time: a cheap way to notice that it has changed."""
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def rows(self) -> Iterator[Row]:
        """A bad row has an `error`. Raises ValueError if the rows cannot be separated."""
        encoding = self.encoding or self.detected_encoding
        with self._open() as file:
            yield from self._binary(file) if self.is_binary else self._text(file, encoding)

    @property
    def _is_zipped(self) -> bool:
        return self.path.suffix.lower() == ".gz"

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with gzip.open(self.path) if self._is_zipped else self.path.open("rb") as file:
                yield file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            if not self._is_zipped:
                raise ValueError(f"{self.path} is damaged: {error}") from None
            raise ValueError(f"{self.path} is not a whole gzip file: {error}") from None
        except (ValueError, LookupError) as error:
            raise ValueError(f"{self.path}: {error}") from None

    def _text(self, file: Any, encoding: str) -> Iterator[Row]:
        # In a table, line breaks within a cell are data, and must not be translated.
        newline = None if self.kind == ".json" else ""
        encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        with io.TextIOWrapper(file, encoding, "surrogateescape", newline) as text:
            if self.kind == ".json":
                yield from read_json(text)
            elif self.kind == ".txt":
                needs_header = self.prompt_column or len(self.template_columns) > 1
                column = None if needs_header else self.prompt_columns[0]
                yield from read_text(text, self.prompt_columns, column)
            else:
                yield from read_csv(text, "," if self.kind == ".csv" else "\t", self.prompt_columns)

    def _binary(self, file: Any) -> Iterator[Row]:
        # These readers seek, and each seek in a gzip file would decompress it again.
        with tempfile.TemporaryFile() if self._is_zipped else nullcontext(file) as plain:
            if self._is_zipped:
                shutil.copyfileobj(file, plain)
            if self.kind == ".parquet":
                yield from read_parquet(plain)
            else:
                for_template = bool(self.template_columns)
                yield from read_xlsx(plain, self.sheet, self.prompt_columns, for_template)


@dataclass(frozen=True)
class InputFiles:
    """Several files, read in order as one input."""

    files: tuple[InputFile, ...]

    def __post_init__(self) -> None:
        if all(file.encoding and file.is_binary for file in self.files):
            raise ValueError("Parquet and .xlsx are always UTF-8: leave out --encoding")
        if all(file.sheet and file.kind not in _WORKBOOKS for file in self.files):
            raise ValueError("only a workbook has sheets: leave out --sheet")

    def rows(self) -> Iterator[Row]:
        if len(self.files) == 1:
            return self.files[0].rows()
        return (replace(row, file=str(file.path)) for file in self.files for row in file.rows())
