"""The output file. Whole lines are appended to it, and it is the only record of progress."""

import base64
import errno
import fcntl
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Any

from jaxmind.jobs.batch.formats import Record

SYNC_SECONDS = 1.0
_RECORD_PREFIX = b'{"id": '  # Every record starts with this.
# JSON allows these in a string, but many readers take them for the end of a line.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class Journal:
    """Holds a lock on the file. The system releases it when the process ends, even after a kill."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a regular file, so a job could not resume from it")
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path, self._file = path, path.open("a+b", buffering=0)
        self._torn_at: int | None = None
        self._unsynced_since: float | None = None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise ValueError(
                f"another process is writing {path}: wait for it, or choose another output"
            ) from None

    def lines(self) -> Iterator[tuple[int, bytes]]:
        """Each line with its number, except a last one that was only partly written. Read them all
        before the first `append`."""
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            for number, line in enumerate(file, 1):
                if is_torn(line):
                    self._torn_at = file.tell() - len(line)
                elif line.strip():
                    yield number, line

    def drop_torn_line(self) -> None:
        """Remove the partly written last line, if `lines` found one."""
        if self._torn_at is not None:
            self._file.truncate(self._torn_at)
            self._torn_at = None

    def keep_only(self, keep: Callable[[bytes], bool], then: Iterable[bytes] = ()) -> None:
        """Drop the lines that `keep` rejects, and add those of `then`. The file is replaced
        atomically, so a kill leaves either the old file or the new one."""
        path = self.path.resolve()
        temp_path = path.with_name(f".{path.name}.draft")
        with self._writing():
            with temp_path.open("wb") as file:
                file.writelines(line for _, line in self.lines() if keep(line))
                file.writelines(then)
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(path, temp_path)
            new_file = temp_path.open("a+b", buffering=0)
            fcntl.flock(new_file, fcntl.LOCK_EX)
            replace_durably(temp_path, path)
        self._file.close()
        self._file, self._torn_at = new_file, None

    def append(self, lines: bytes) -> None:
        """The lines survive a kill once this returns, and a power cut once `sync` has run."""
        with self._writing():
            while lines:
                lines = lines[self._file.write(lines) :]
        self._unsynced_since = self._unsynced_since or monotonic()

    def sync(self, max_delay: float = SYNC_SECONDS) -> None:
        """Flush to the disk, if the oldest unsynced line has waited `max_delay` seconds."""
        if self._unsynced_since and monotonic() - self._unsynced_since >= max_delay:
            self._unsynced_since = None
            with self._writing():
                os.fsync(self._file.fileno())
                # An editor saves by replacing the file. Later lines would then go to the old one.
                if not os.path.samestat(os.fstat(self._file.fileno()), self.path.stat()):
                    raise OSError(errno.ESTALE, "it was replaced while the job ran")

    def close(self) -> None:
        with self._file:
            self.sync(max_delay=0)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"cannot write {self.path}: {error.strerror}"
            raise OSError(f"{cause}; once that is mended, the same command resumes") from error


def is_torn(line: bytes) -> bool:
    """Whether this is the start of a record whose end was never written."""
    # After a power cut, what was not yet synced can read as zeros.
    prefix = line[: len(_RECORD_PREFIX)].rstrip(b"\0")
    return not line.endswith(b"\n") and _RECORD_PREFIX.startswith(prefix)


def replace_durably(temp_path: Path, path: Path) -> None:
    """Rename atomically, and sync the folder. Without the sync, a power cut could undo the rename
    but keep results that were written after it."""
    temp_path.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def as_line(record: Record) -> bytes:
    text = json.dumps(_as_json(record), ensure_ascii=False)
    # A lone surrogate cannot be encoded as UTF-8. Python's backslash escape for it is valid JSON.
    return f"{text.translate(_LINE_BREAKS)}\n".encode(errors="backslashreplace")


def _as_json(value: Any) -> Any:
    """Convert what JSON cannot hold: NaN, the infinities, and many of Parquet's types."""
    match value:
        case str() | int() | None:
            return value
        case float():
            return value if math.isfinite(value) else None
        case dict():
            return {key: _as_json(item) for key, item in value.items()}
        case list() | tuple():
            return [_as_json(item) for item in value]
        case bytes():
            return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
