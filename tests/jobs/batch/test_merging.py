import json
from contextlib import closing
from pathlib import Path

import pytest

from jaxmind.cli import main
from jaxmind.jobs.batch import merge as merging
from jaxmind.jobs.batch.find_inputs import find_inputs
from jaxmind.jobs.batch.journal import Journal, as_line
from jaxmind.jobs.batch.state import JobState, write_state

RECORDS = [{"id": f"r{row}", "row": row, "text": "é\u2028"} for row in range(1, 8)]


def write_part(name, records, rows=7, **settings):
    Path(name).write_bytes(b"".join(map(as_line, records)))
    fingerprint = {"model": {}, "input": {"shard": name}, "settings": settings}
    write_state(Path(name), JobState(3, fingerprint, 128, rows))


@pytest.fixture
def merge(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for shard in range(3):
        write_part(f"part-{shard}.jsonl", RECORDS[shard::3][::-1])

    def run(*arguments):
        parts = {path: path.read_bytes() for path in tmp_path.glob("part-*")}
        try:
            main(["merge", *arguments])
            status = 0
        except SystemExit as stop:
            status = stop.code
        assert parts == {path: path.read_bytes() for path in parts}
        return status, capsys.readouterr().err

    return run


@pytest.mark.parametrize("parts", [["."], ["*"], [f"part-{i}.jsonl" for i in (2, 0, 1)]])
def test_shards_are_joined_in_order_and_the_command_can_be_repeated(merge, parts):
    for _ in range(2):
        assert merge(*parts, "-o", "all.jsonl") == (
            0,
            "jaxmind: 7 rows are in all.jsonl, 0 failed\n",
        )
        assert Path("all.jsonl").read_bytes() == b"".join(map(as_line, RECORDS))


@pytest.mark.parametrize(
    ("mishap", "cause"),
    [
        (lambda: Path("part-1.jsonl").unlink(), "2 of 7 rows are missing (2, 5)"),
        (lambda: write_part("part-0.jsonl", RECORDS[:4:3]), "1 of 7 rows are missing (7)"),
        (
            lambda: write_part("part-3.jsonl", RECORDS[:1]),
            "row 1 is in both part-0.jsonl and part-3",
        ),
        (lambda: write_part("part-2.jsonl", RECORDS[2::3], seed=1), "different jobs (seed was"),
        (lambda: Path("part-1.jsonl").write_bytes(as_line(RECORDS[1])[:-2]), "missing (2, 5)"),
        (lambda: Path("part-3.jsonl").write_text('{"prompt": "a"}\n'), "line 1 of part-3.jsonl"),
        (lambda: Path("part-1.jsonl").write_text('{"id": 1}\r' * 2), "line 1 of part-1.jsonl"),
        (lambda: Path("part-0.jsonl.retry").touch(), "unfinished retry"),
    ],
)
def test_nothing_is_written_unless_each_row_is_there_once(merge, mishap, cause):
    mishap()
    status, log = merge("part-*", "-o", "all.jsonl")
    assert status == 1 and cause in log and not [*Path().glob("*all.jsonl*")]


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf", b" "])
def test_a_part_that_an_editor_saved_gives_whole_lines(merge, start):
    for shard in range(3):
        lines = [start + as_line(record).rstrip() for record in RECORDS[shard::3]]
        Path(f"part-{shard}.jsonl").write_bytes(b"\r\n".join(lines))
    assert merge(".", "-o", "all.jsonl")[0] == 0
    assert Path("all.jsonl").read_bytes() == b"".join(
        start.strip(b"\xef\xbb\xbf") + as_line(r) for r in RECORDS
    )


def test_missing_rows_and_a_shard_with_a_higher_limit_can_be_accepted(merge):
    write_part("part-0.jsonl", RECORDS[:1], max_tokens=9)
    status, log = merge("part-*", "-o", "all.jsonl", "--allow-missing")
    assert status == 0 and "5 rows are in all.jsonl, 0 failed, 2 missing" in log


@pytest.mark.parametrize(
    "name", ["all.jsonl", pytest.param("all.parquet", marks=pytest.mark.integration)]
)
def test_merged_results_are_not_taken_for_more_input(merge, name):
    write_part("part-0.jsonl", [r | {"finish_reason": "stop", "prompt": "a"} for r in RECORDS[::3]])
    assert merge(".", "-o", name)[0] == 0
    assert find_inputs(["."], Path("next.jsonl")) == (Path(name),)
    Path("in.jsonl").write_text('{"id": 1, "row": "B", "prompt": "a"}')
    assert find_inputs(["."], Path("part-0.jsonl")) == (Path("in.jsonl"),)


def test_other_files_are_safe(merge):
    Path("prompts.jsonl").write_text("mine")
    assert "add --overwrite" in merge(".", "-o", "prompts.jsonl")[1]
    assert Path("prompts.jsonl").read_text() == "mine"
    assert "holds a job's results" in merge(".", "-o", "part-0.jsonl", "--overwrite")[1]
    assert "a job's results" in merge(".", "-o", "part-0.jsonl.state.json", "--overwrite")[1]
    assert "name the output .jsonl or .parquet" in merge(".", "-o", "all.csv")[1]
    with closing(Journal(Path("part-1.jsonl"))):
        assert "still writing part-1.jsonl" in merge(".", "-o", "all.jsonl")[1]
    assert merge(".", "-o", "prompts.jsonl", "--overwrite")[0] == 0


def test_a_stopped_merge_leaves_no_output_and_runs_again(merge, monkeypatch):
    def stopped(self):
        yield b"{"
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(merging._Records, "lines", stopped)
        assert merge(".", "-o", "all.jsonl")[0] == 130 and not Path("all.jsonl").exists()
    Path(".all.jsonl.draft").write_text("what a kill leaves " * 99)
    assert merge(".", "-o", "all.jsonl")[0] == 0
    assert [*map(json.loads, Path("all.jsonl").read_bytes().splitlines())] == RECORDS


@pytest.mark.integration
def test_parquet_holds_columns_of_any_types(merge):
    import pyarrow.parquet

    talk = [{"role": "user", "content": "a"}]
    first = {"id": "a", "row": 1, "x": 1, "big": 2**60 + 1, "messages": talk, "meta": {}}
    second = {
        "id": 2,
        "row": 2,
        "x": 0.5,
        "big": 0.5,
        "error": "\ud800",
        "top_logprobs": [{7: -1.0}],
    }
    write_part("typed.jsonl", [second, first], rows=2)
    assert "1 failed" in merge("typed.jsonl", "-o", "all.parquet")[1]
    assert pyarrow.parquet.read_table("all.parquet").to_pylist() == [
        first | {"big": str(2**60 + 1), "meta": "{}", "error": None, "top_logprobs": None},
        second
        | {"id": "2", "big": "0.5", "error": "\\ud800", "messages": None, "meta": None}
        | {"top_logprobs": [[{"token_id": 7, "logprob": -1.0}]]},
    ]
    assert merge("typed.jsonl", "-o", "all.parquet")[0] == 0


@pytest.mark.integration
@pytest.mark.parametrize("openai", [False, True])
def test_merged_shards_are_the_whole_job(batch, shared_engine, merge, openai):
    rows = [{"prompt": text, "row": "mine"} for text in ("a", "", "c")]
    if openai:
        rows = [{"url": "/v1/completions", "body": {"prompt": "a"}, "row": "mine"}] * 3
    flags = ["--seed=1", "--max-tokens=2"]
    parts = [batch(rows, *flags, f"--shard={i}/4", out=f"s/{i}.jsonl").records for i in range(4)]
    assert merge("s", "-o", "all.jsonl")[0] == 0
    assert [[json.loads(line)] for line in Path("all.jsonl").read_bytes().splitlines()] == parts[:3]
    assert "missing (3)" in merge("s/[01].jsonl", "-o", "some.jsonl")[1]
