"""--retry-failed ends as a fresh job would, wherever it is stopped."""

import json
import shutil
from itertools import count

import pytest

from jaxmind.jobs.batch import job, journal, retry, state
from jaxmind.jobs.batch.feeder import Feeder

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("shared_engine")]

ROWS = [
    {"id": "whole", "prompt": "a", "guided_regex": "a"},
    {"id": "cut", "prompt": "b", "ignore_eos": True},
    {"id": "failed", "prompt": "c", "guided_regex": "a{5}"},
    {"id": "hopeless", "prompt": 5},
]
LOW, HIGH = ["--seed=1", "--max-tokens=3"], ["--seed=1", "--max-tokens=9"]


class Killed(BaseException):
    pass


@pytest.fixture
def submitted(monkeypatch):
    ids, submit = [], Feeder._submit

    def record(self, task):
        ids.append(task.id)
        submit(self, task)

    monkeypatch.setattr(Feeder, "_submit", record)
    return ids


def test_only_failed_and_cut_rows_run_again(batch, submitted, tmp_path):
    fresh = batch(ROWS, *HIGH, out="fresh.jsonl").records
    _, first, log = batch(ROWS, *LOW)
    assert "2 failed" in log and "--retry-failed" in log
    assert batch(ROWS, *HIGH).status == 1
    assert batch(ROWS, "--seed=2", "--max-tokens=9", "--retry-failed").status == 1
    for flags, expected in ((LOW, first), (HIGH, fresh)):
        submitted.clear()
        assert batch(ROWS, *flags, "--retry-failed")[:2] == (3, expected)
        assert submitted == ["cut", "failed", "hopeless"]
    assert fresh[2]["text"] == "aaaaa" and not (tmp_path / "out.jsonl.retry").exists()
    submitted.clear()
    assert batch(ROWS, *HIGH).records == fresh and not submitted


@pytest.mark.parametrize("again", [["--retry-failed"], []])
def test_a_kill_at_any_write_leaves_each_row_once_and_resumes(batch, tmp_path, monkeypatch, again):
    fresh = batch(ROWS, *HIGH, out="fresh.jsonl").records
    batch(ROWS, *LOW, out="begun/out.jsonl")
    writes = [(module, "replace_durably") for module in (journal, retry, state)]
    writes += [(journal.Journal, "append"), (retry.Retry, "end")]

    def dying(write, calls, last):
        def call(*arguments):
            if next(calls) == last:
                if write.__name__ == "append":
                    write(arguments[0], arguments[1][:20])
                raise Killed
            return write(*arguments)

        return call

    for last in count():
        out, calls = f"{last}/out.jsonl", count()
        shutil.copytree(tmp_path / "begun", tmp_path / str(last))
        with monkeypatch.context() as patch:
            for owner, name in writes:
                patch.setattr(owner, name, dying(getattr(owner, name), calls, last))
            try:
                batch(ROWS, *HIGH, "--retry-failed", out=out)
                break
            except Killed:
                pass
        rows = [json.loads(line)["row"] for line in (tmp_path / out).read_text().splitlines()]
        assert sorted(rows) == [1, 2, 3, 4]
        # Before its first write, the retry has not begun.
        flags = again if last else ["--retry-failed"]
        assert batch(ROWS, *HIGH, *flags, out=out)[:2] == (3, fresh)
    assert last >= 5


def test_a_stopped_retry_does_not_repeat_its_rows(batch, submitted, tmp_path, monkeypatch):
    batch(ROWS, *LOW)
    generate = job._generate

    def killed_at_the_end(*arguments):
        generate(*arguments)
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(job, "_generate", killed_at_the_end)
        batch(ROWS, *HIGH, "--retry-failed")
    shutil.copy(tmp_path / "out.jsonl.retry", tmp_path / "new.jsonl.retry")
    submitted.clear()
    assert batch(ROWS, *HIGH, "--retry-failed").records[1]["completion_tokens"] == 9
    assert not submitted
    # A retry whose output has been deleted is forgotten.
    assert batch(ROWS, *LOW, out="new.jsonl").records[1]["completion_tokens"] == 3
