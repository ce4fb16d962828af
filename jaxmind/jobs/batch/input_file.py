"""A job's input files. A file's extension selects its reader, and it can be read many times."""

import codecs
import gzip
import io
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jaxmind.jobs.batch.read_csv import read_csv
from jaxmind.jobs.batch.read_json import read_json
from jaxmind.jobs.batch.read_parquet import read_parquet
from jaxmind.jobs.batch.rows import Row
from jaxmind.protocol.columns import PROMPT_COLUMNS

TABLES = (".csv", ".tsv", ".parquet")  # Any other file is JSON.


@dataclass(frozen=True)
class InputFile:
    path: Path
    prompt_column: str | None = None
    encoding: str | None = None  # By default UTF-8, with or without a BOM.

    def __post_init__(self) -> None:
        if not self.path.is_file():
            raise ValueError(f"{self.path} is not a file; a pipe would not do, as it is read twice")

    @property
    def kind(self) -> str:
        suffix = Path(self.path.name.lower().removesuffix(".gz")).suffix
        return suffix if suffix in TABLES else ".json"

    @property
    def prompt_columns(self) -> tuple[str, ...]:
        return (self.prompt_column,) if self.prompt_column else PROMPT_COLUMNS

    def stamp(self) -> tuple[int, int]:
        """The file's size and modification time: a cheap way to notice that it has changed."""
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def rows(self) -> Iterator[Row]:
        """A bad row has an `error`. Raises ValueError if the rows cannot be separated."""
        zipped = self.path.suffix.lower() == ".gz"
        try:
            with gzip.open(self.path) if zipped else self.path.open("rb") as file:
                if self.kind == ".parquet":
                    yield from self._parquet(file, zipped)
                else:
                    yield from self._text(file)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{self.path} is not a whole gzip file: {error}") from None
        except (ValueError, LookupError) as error:
            raise ValueError(f"{self.path}: {error}") from None

    def _text(self, file: Any) -> Iterator[Row]:
        is_table = self.kind in (".csv", ".tsv")
        # In a table, line breaks within a cell are data, and must not be translated.
        newline = "" if is_table else None
        encoding = codecs.lookup(self.encoding or "utf-8").name
        encoding = "utf-8-sig" if encoding == "utf-8" else encoding
        with io.TextIOWrapper(file, encoding, "surrogateescape", newline) as text:
            if is_table:
                yield from read_csv(text, "," if self.kind == ".csv" else "\t", self.prompt_columns)
            else:
                yield from read_json(text)

    def _parquet(self, file: Any, zipped: bool) -> Iterator[Row]:
        if not zipped:
            yield from read_parquet(file)
            return
        # The Parquet reader seeks, and each seek in a gzip file would decompress it again.
        with tempfile.TemporaryFile() as plain:
            shutil.copyfileobj(file, plain)
            yield from read_parquet(plain)


@dataclass(frozen=True)
class InputFiles:
    """Several files, read in order as one input."""

    files: tuple[InputFile, ...]

    def __post_init__(self) -> None:
        if all(file.encoding and file.kind == ".parquet" for file in self.files):
            raise ValueError("Parquet is always UTF-8: leave out --encoding")

    def rows(self) -> Iterator[Row]:
        if len(self.files) == 1:
            return self.files[0].rows()
        return (replace(row, file=str(file.path)) for file in self.files for row in file.rows())
