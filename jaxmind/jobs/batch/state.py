"""The file beside the output that says whose it is. It is written whole, before any result."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from jaxmind.jobs.batch.fingerprint import Fingerprint, differences
from jaxmind.jobs.batch.journal import Journal

FORMAT_VERSION = 1


@dataclass(frozen=True)
class State:
    fingerprint: Fingerprint
    context_tokens: int  # `max_model_len` as it was in force: a small KV pool lowers it.

    def check_context(self, tokens: int) -> None:
        if tokens != self.context_tokens:
            raise ValueError(
                f"the KV pool now limits a row to {tokens} tokens, where the earlier results "
                f"had {self.context_tokens}: size it as before, or choose another output"
            )


def earlier_state(journal: Journal, fingerprint: Fingerprint) -> State | None:
    """An empty output has nothing to lose, and is anyone's."""
    state = _read_state(journal.path)
    if journal.is_empty():
        return None
    if state is None:
        raise ValueError(
            f"{journal.path} exists, and has no {_state_path(journal.path).name} to show that it "
            "is this job's: choose another output"
        )
    if changes := [*differences(state.fingerprint, fingerprint)]:
        raise ValueError(
            f"{journal.path} holds the results of a different job ({'; '.join(changes)}): "
            "undo that, or choose another output"
        )
    return state


def write_state(output: Path, state: State) -> None:
    """Only the holder of the output's lock may call this."""
    path = _state_path(output)
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("w", encoding="utf-8") as file:
        print(json.dumps({"format_version": FORMAT_VERSION, **asdict(state)}, indent=1), file=file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    # Or a power cut could keep results, and lose the name of the file that vouches for them.
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _state_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.state.json")


def _read_state(output: Path) -> State | None:
    if not (path := _state_path(output)).exists():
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
            "format_version": 1,
            "fingerprint": {"model": {}, "input": {}, "settings": {}} as fingerprint,
            "context_tokens": int(tokens),
        }:
            return State(fingerprint, tokens)
    raise ValueError(f"{path} is damaged, or is not a job's state: choose another output")
