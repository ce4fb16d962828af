import json
from contextlib import nullcontext
from typing import NamedTuple

import pytest

import jaxmind
from jaxmind.cli import main
from tests.support.checkpoints import SMALL


class Outcome(NamedTuple):
    status: int
    records: list[dict]
    log: str


@pytest.fixture(scope="session")
def batch_engine(talker):
    with jaxmind.LLM(talker, **SMALL) as llm:
        yield llm


@pytest.fixture
def shared_engine(batch_engine, monkeypatch):
    """Every job gets the same engine, since starting one takes longer than any of them."""
    monkeypatch.setattr(jaxmind, "LLM", lambda *_, **__: nullcontext(batch_engine))
    return batch_engine


@pytest.fixture
def forbid_loading(monkeypatch):
    return lambda: monkeypatch.setattr(jaxmind, "LLM", lambda *_, **__: pytest.fail("it loaded"))


@pytest.fixture
def small_flags():
    return [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]


@pytest.fixture
def batch(request, tmp_path, capsys, small_flags):
    """Runs the command in this process. Its records come back in the input's order."""

    def run(rows, *flags, model=None, name="in.jsonl", out="out.jsonl"):
        if isinstance(rows, list):
            rows = "".join(json.dumps(row) + "\n" for row in rows)
        (tmp_path / name).write_bytes(rows if isinstance(rows, bytes) else rows.encode())
        model = model or request.getfixturevalue("talker")
        paths = [str(model), "-i", str(tmp_path / name), "-o", str(tmp_path / out)]
        try:
            main(["batch", *paths, *small_flags, *flags])
            status = 0
        except SystemExit as stop:
            status = stop.code
        lines = (tmp_path / out).read_text().splitlines() if status in (0, 3) else []
        records = [json.loads(line) for line in lines]
        records.sort(key=lambda record: record.get("row") or int(record["id"].split("_")[-1]))
        return Outcome(status, records, capsys.readouterr().err)

    return run
