"""The state file beside the output, which identifies the job that wrote it. It is written
atomically, before any result."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from jaxmind.jobs.batch.fingerprint import Fingerprint
from jaxmind.jobs.batch.journal import replace_durably

FORMAT_VERSION = 3
_STATE_SUFFIX, _RETRY_SUFFIX = ".state.json", ".retry"


@dataclass(frozen=True)
class JobState:
    format_version: int  # A resumed job keeps the version that it began with.
    fingerprint: Fingerprint
    context_tokens: int  # The engine's actual `max_model_len`, which a small KV pool lowers.
    rows: int | None = None  # Of the whole input. It is stored from version 3 on.


def earlier_state(output: Path) -> JobState | None:
    """The state of the job that wrote `output`. None if the output is missing or empty: any job may
    then use it."""
    state = read_state(output)
    if not (output.is_file() and output.stat().st_size):
        return None
    if state is None:
        raise ValueError(
            f"{output} exists, and has no {state_path(output).name} to show that it "
            "is this job's: choose another output"
        )
    return state


def write_state(output: Path, state: JobState) -> None:
    """Only the holder of the output's lock may call this."""
    path = state_path(output)
    temp_path = path.with_name(f".{path.name}.draft")
    with temp_path.open("w", encoding="utf-8") as file:
        stored = {name: value for name, value in asdict(state).items() if value is not None}
        print(json.dumps(stored, indent=1), file=file)
        file.flush()
        os.fsync(file.fileno())
    replace_durably(temp_path, path)


def state_path(output: Path) -> Path:
    return output.with_name(output.name + _STATE_SUFFIX)


def retry_path(output: Path) -> Path:
    return output.with_name(output.name + _RETRY_SUFFIX)


def is_side_file(path: Path) -> bool:
    return path.name.endswith((_STATE_SUFFIX, _RETRY_SUFFIX))


def read_state(output: Path) -> JobState | None:
    if not (path := state_path(output)).exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
    except ValueError:
        stored = None
    match stored:
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version}, and this jaxmind reads up to "
                f"{FORMAT_VERSION}: upgrade it"
            )
        case {
            "format_version": 1 | 2 | 3 as version,
            "fingerprint": {"model": {}, "input": {}, "settings": {}} as fingerprint,
            "context_tokens": int(tokens),
        } if isinstance(stored.get("rows"), int | None):
            return JobState(version, fingerprint, tokens, stored.get("rows"))
    raise ValueError(f"{path} is damaged, or is not a job's state: choose another output")
