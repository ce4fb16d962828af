"""Turns the files, folders and patterns on a command line into a list of files. The order must be
the same on every machine, since it numbers the rows."""

import glob
import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from jaxmind.jobs.batch.formats import is_openai_record
from jaxmind.jobs.batch.input_file import SUFFIXES, InputFile, suffix_of
from jaxmind.jobs.batch.state import is_side_file, state_path
from jaxmind.validation import some

logger = logging.getLogger(__name__)

# What Spark, Excel and dataset publishers leave beside the data.
_NOT_DATA = re.compile(
    r"([._]|~\$).*|(readme|licen[sc]e)(\b.*\.(txt|md|rst))?"
    r"|(dataset_infos?|dataset_dict|state)\.json",
    re.IGNORECASE,
)


def find_inputs(
    names: Sequence[str], output: Path, documents: Collection[Path] = ()
) -> tuple[Path, ...]:
    """A job's results may lie among its inputs, and a rerun must not take them for new rows.
    Nor does a folder or a pattern give `documents`, which are the files of other flags, or a file
    that the job already has."""
    named = [Path(name) for name in names if Path(name).is_file()]
    taken = {path.resolve() for path in (*documents, *named)}
    found = [path for name in names for path in _inputs_in(name, taken)]
    others = [
        path
        for path in found
        if not (is_side_file(path) or (_is_same(path, output) and state_path(output).exists()))
    ]
    return tuple(others or found)


def find_parts(names: Sequence[str], output: Path) -> tuple[Path, ...]:
    """The outputs of jobs, to be merged into `output`."""
    found = []
    for name in names:
        files = _expand(name)
        if files != [Path(name)]:
            files = [path for path in files if not _is_same(path, output)]
        if Path(name).is_dir():
            files = [path for path in files if state_path(path).exists()]
        found += [path for path in files if not is_side_file(path)]
    if not found:
        raise ValueError(f"there is no output of a job in {', '.join(names)}")
    return tuple(found)


def _inputs_in(name: str, taken: set[Path]) -> list[Path]:
    """Adds the files that it gives to `taken`."""
    if (files := _expand(name)) == [Path(name)]:
        return files
    # A job's output is empty, and has no state yet, while its model loads.
    files = [path for path in files if path.stat().st_size and not is_side_file(path)]
    data = [path for path in files if not _NOT_DATA.fullmatch(path.name)]
    if Path(name).is_dir():
        data = [path for path in data if suffix_of(path) in SUFFIXES]
    # Results alone are the input of a job that follows another.
    stateless = [path for path in data if not state_path(path).exists()]
    data = [path for path in stateless if not _is_merged(path)] or stateless or data
    if not data:
        raise ValueError(f"{name} has no file with rows in {', '.join(SUFFIXES)}")
    first_names = {path.resolve(): path for path in reversed(data)}
    data = sorted((p for real, p in first_names.items() if real not in taken), key=_natural_order)
    taken.update(first_names)
    skipped = sorted(map(str, {*files} - {*data}))
    logger.info(
        "%s gives %s%s",
        name,
        some([str(path) for path in data]) or "no further file",
        f"; leaving out {some(skipped)}" if skipped else "",
    )
    return data


def _is_merged(path: Path) -> bool:
    """Whether `jaxmind merge` wrote it. Its records keep their prompts, so they would run again."""
    if suffix_of(path) not in (".jsonl", ".ndjson", ".json", ".parquet"):
        return False
    try:
        first = next(InputFile(path, encoding="utf-8").rows()).cells
    except (ValueError, StopIteration):  # Reading it as input will report the fault.
        return False
    has_outcome = bool(first.keys() & {"finish_reason", "error"})
    return is_openai_record(first) or ([*first][:2] == ["id", "row"] and has_outcome)


def _expand(name: str) -> list[Path]:
    if (path := Path(name)).is_dir():
        matches = [
            file
            for file in path.rglob("*")
            if not any(part.startswith((".", "_")) for part in file.relative_to(path).parts)
        ]
    elif path.exists():
        return [path]
    elif not (matches := [*map(Path, glob.glob(str(path.expanduser()), recursive=True))]):
        raise FileNotFoundError(f"{name} does not exist, and matches no file")
    return sorted(filter(Path.is_file, matches), key=_natural_order)


def _natural_order(path: Path) -> tuple[list[str | int], Path]:
    """part-2 comes before part-10."""
    pieces = re.split(r"(\d+)", str(path))
    return [int(piece) if piece.isdecimal() else piece for piece in pieces], path


def _is_same(path: Path, other: Path) -> bool:
    return other.exists() and path.samefile(other)
