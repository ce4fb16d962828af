"""Joins the outputs of a job's shards into one file, in the input's order. It only reads them, and
its own output appears whole or not at all."""

import codecs
import fcntl
import filecmp
import json
import logging
import os
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from jaxmind.extras import require_extra
from jaxmind.jobs.batch.fingerprint import differences
from jaxmind.jobs.batch.formats import row_number
from jaxmind.jobs.batch.input_file import TABLES
from jaxmind.jobs.batch.journal import Journal, is_torn, replace_durably
from jaxmind.jobs.batch.state import JobState, is_side_file, read_state, retry_path, state_path
from jaxmind.jobs.batch.write_parquet import write_parquet

logger = logging.getLogger(__name__)

# One shard may have been resumed under these changes, which cannot alter a finished row.
_MAY_DIFFER = {
    *("max_tokens", "max_model_len", "allow_long_max_model_len"),
    *("encoding", "detected_encodings", "data_columns", "setting_columns"),
}
_SHOWN = 5  # How many missing rows a message lists.


class Merged(NamedTuple):
    rows: int
    failed: int
    missing: int


def merge_parts(
    parts: Sequence[Path], output: Path, *, allow_missing: bool, overwrite: bool
) -> Merged:
    _check_output(parts, output)
    with ExitStack() as stack:
        files = [stack.enter_context(part.open("rb")) for part in parts]
        for part, file in zip(parts, files, strict=True):
            _hold_still(part, file)
        total = _check_one_job([part for part in parts if part.stat().st_size])
        records = _Records.find(parts, files)
        missing = records.check(total, allow_missing)
        _write(records, output, overwrite)
    return Merged(len(records.numbers), records.failed, missing)


@dataclass(frozen=True)
class _Records:
    """Where each record is, in the order of their rows. The records stay on the disk."""

    files: Sequence[IO[bytes]]
    numbers: np.ndarray
    places: np.ndarray  # For each record: its file's index, its offset and its length.
    failed: int

    @classmethod
    def find(cls, parts: Sequence[Path], files: Sequence[IO[bytes]]) -> "_Records":
        found, failed = array("q"), 0
        for index, file in enumerate(files):
            for line_number, line in enumerate(file, 1):
                # An editor may have added a BOM, or dropped the last line break.
                if not (content := line.removeprefix(codecs.BOM_UTF8)).strip():
                    continue
                try:
                    record = json.loads(content.decode())
                    start = file.tell() - len(content)
                    found.extend((row_number(record), index, start, len(content.rstrip())))
                except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
                    if is_torn(line) and b"\r" not in line:  # With a CR, it is several lines.
                        continue
                    raise ValueError(
                        f"line {line_number} of {parts[index]} is not a record of `jaxmind batch` "
                        "in UTF-8"
                    ) from None
                failed += record.get("error") is not None
        table = np.frombuffer(found, np.int64).reshape(-1, 4)
        table = table[np.argsort(table[:, 0], kind="stable")]
        return cls(files, table[:, 0], table[:, 1:], failed)

    def check(self, total: int | None, allow_missing: bool) -> int:
        """Raise unless each row is there once. Returns the number of missing rows."""
        if not len(self.numbers):
            raise ValueError("there are no records to merge")
        if len(repeats := np.flatnonzero(np.diff(self.numbers) == 0)):
            first, second = (self.files[self.places[repeats[0] + i, 0]].name for i in (0, 1))
            raise ValueError(
                f"row {self.numbers[repeats[0]]} is in both {first} and {second} "
                f"({len(repeats):,} repeated in all): give each shard once"
            )
        if total is not None and self.numbers[-1] > total:
            raise ValueError(f"there is a row {self.numbers[-1]}, and the input had {total:,}")
        total = total or int(self.numbers[-1])
        if (missing := total - len(self.numbers)) and not allow_missing:
            candidates = np.arange(1, min(total, len(self.numbers) + _SHOWN) + 1)
            listed = ", ".join(map(str, np.setdiff1d(candidates, self.numbers)[:_SHOWN]))
            raise ValueError(
                f"{missing:,} of {total:,} rows are missing ({listed}{', ...' * (missing > _SHOWN)}"
                "): give every shard and let each finish, or add --allow-missing"
            )
        return missing

    def lines(self) -> Iterator[bytes]:
        for index, offset, length in self.places:
            yield os.pread(self.files[index].fileno(), length, offset) + b"\n"


def _check_output(parts: Sequence[Path], output: Path) -> None:
    suffix = output.suffix.lower()
    if suffix == ".parquet":
        require_extra("data", "Parquet", "pyarrow")
    elif suffix in (*TABLES, ".gz"):
        raise ValueError(f"merge cannot write {suffix}: name the output .jsonl or .parquet")
    if output.exists() and not output.is_file():
        raise ValueError(f"{output} is not a regular file")
    is_a_jobs = state_path(output).exists() or is_side_file(output)
    if output.exists() and (is_a_jobs or any(map(output.samefile, parts))):
        raise ValueError(f"{output} holds a job's results: choose another output")


def _hold_still(part: Path, file: IO[bytes]) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ValueError(f"a job is still writing {part}: wait for it") from None
    if retry_path(part).exists():
        raise ValueError(f"{part} has an unfinished retry: run its command again")


def _check_one_job(parts: Sequence[Path]) -> int | None:
    """Raise if the parts come from different jobs. Returns the input's rows, if they are known."""
    states: dict[Path, JobState] = {}
    for part in parts:
        if state := read_state(part):
            states[part] = state
        else:
            logger.warning("%s has no %s to show which job wrote it", part, state_path(part).name)
    first = next(iter(states), None)
    for part, state in states.items():
        assert first is not None
        changes = differences(states[first].fingerprint, state.fingerprint)
        changes.pop("shard", None)
        if changes.keys() - _MAY_DIFFER:
            causes = "; ".join(changes.values())
            raise ValueError(f"{first} and {part} are from different jobs ({causes})")
        if changes:
            logger.warning("From %s to %s, %s", first, part, "; ".join(changes.values()))
    total = max((state.rows for state in states.values() if state.rows), default=None)
    if total is None:
        logger.warning("No state file counts the input's rows, so any missing at its end go unseen")
    return total


def _write(records: _Records, output: Path, overwrite: bool) -> None:
    output = output.resolve()
    draft = output.with_name(f".{output.name}.draft")
    lock = Journal(draft)  # Or two merges could write into one draft.
    try:
        with draft.open("wb") as file:
            if output.suffix.lower() == ".parquet":
                write_parquet(records.lines, file)
            else:
                file.writelines(records.lines())
            file.flush()
            os.fsync(file.fileno())
        # An equal file is from this command, which was run before.
        if output.exists() and not overwrite and not filecmp.cmp(draft, output, shallow=False):
            raise ValueError(f"{output} exists: choose another output, or add --overwrite")
        replace_durably(draft, output)
    finally:
        draft.unlink(missing_ok=True)
        lock.close()
