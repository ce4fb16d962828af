"""Runs rows again without losing what they had.

New records go to a file beside the output, and replace the old ones in one atomic rewrite. So the
output holds each row once at all times. That file exists for as long as the retry is unfinished,
and tells a later run which rows it has reached.
"""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from jaxmind.jobs.batch.formats import row_number
from jaxmind.jobs.batch.journal import Journal, replace_durably
from jaxmind.jobs.batch.state import retry_path


class Retry:
    """Only the holder of the output's lock may use this."""

    def __init__(self, output: Journal) -> None:
        self._output, self._path = output, retry_path(output.path)

    @property
    def unfinished(self) -> bool:
        return self._path.exists()

    @contextmanager
    def running(self) -> Iterator[Journal]:
        """The journal for the new records. If this fails, the next run applies them."""
        with closing(Journal(self._path)) as new:
            yield new
        self.apply()

    def apply(self) -> set[int]:
        """Put the new records in the output, and return their rows. Doing it twice is harmless."""
        if not self.unfinished:
            return set()
        with closing(Journal(self._path)) as new:
            rows = {_row_of(line, self._path) for _, line in new.lines()}
            new.drop_torn_line()
            if rows:
                self._output.keep_only(
                    lambda line: _row_of(line, self._output.path) not in rows,
                    then=(line for _, line in new.lines()),
                )
        return rows

    def start_over(self) -> None:
        """Forget which rows were reached. Their records must have been applied."""
        draft = self._path.with_name(f".{self._path.name}.draft")
        draft.write_bytes(b"")
        replace_durably(draft, self._path)

    def end(self) -> None:
        self._path.unlink(missing_ok=True)


def _row_of(line: bytes, path: Path) -> int:
    try:
        if line.endswith(b"\n"):
            return row_number(json.loads(line))
    except (ValueError, TypeError, LookupError):
        pass
    raise ValueError(f"{path} has a damaged line, {line[:40]!r}: delete that line")
