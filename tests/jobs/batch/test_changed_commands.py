"""A job resumes under a change that cannot alter its finished rows, and ends as a fresh one."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from jaxmind.jobs.batch.journal import Journal

pytestmark = pytest.mark.integration

GREEDY = ["--temperature=0", "--ignore-eos"]
BARE_MODEL = Path(__file__).parents[2] / "data/batch-v1/model"


@pytest.mark.parametrize(
    ("content", "name", "advice"),
    [
        ("id,prompt\na,plain\nb,Привет\n".encode("cp1251"), "in.csv", "--encoding=cp1251"),
        ([{"prompt": "a"}, {"prompt": "b", "messages": []}], "in.jsonl", "--prompt-column=prompt"),
        ([{"prompt": "a"}, {"prompt": "b", "system": "c"}], "in.jsonl", "--data-column=system"),
        ([{"prompt": "b", "system": "c"}], "in.jsonl", "--chat"),
        (
            [{"prompt": "a", "guided_regex": regex} for regex in ("a", "a{5}")],
            "in.jsonl",
            "--max-tokens=9",
        ),
    ],
)
def test_following_an_errors_advice_runs_the_failed_rows_again(
    batch, shared_engine, forbid_loading, content, name, advice
):
    flags = [*GREEDY, "--max-tokens=2"]
    status, records, _ = batch(content, *flags, name=name)
    assert status == 3 and advice.split("=")[0][2:] in records[-1]["error"].replace("_", "-")
    fresh = batch(content, *flags, advice, name=name, out="fresh.jsonl").records
    status, records, log = batch(content, *flags, advice, name=name)
    assert (status, records) == (0, fresh)
    assert ("earlier runs did 1" in log) == (len(fresh) == 2)
    forbid_loading()
    assert batch(content, *flags, advice, name=name)[:2] == (0, fresh)


def completion(**body):
    return {"url": "/v1/completions", "body": {"prompt": "a", **body}}


@pytest.mark.parametrize(
    ("rows", "before", "resumes"),
    [
        ([{"prompt": "a", "max_tokens": 2}], ["--max-tokens=10"], True),
        ([{"prompt": "a", "n": 8}], ["--max-tokens=20"], False),
        ([{"prompt": "a", "guided_regex": "a{3}"}], [], True),
        ([{"prompt": "a", "guided_regex": "a{50}"}], [], False),
        ([completion(guided_regex="a"), completion(guided_regex="a{30}")], [], True),
        ([completion()], [], False),
    ],
)
def test_max_tokens_may_change_if_it_would_end_no_finished_row_elsewhere(
    batch, shared_engine, rows, before, resumes
):
    batch(rows, *GREEDY, *before)
    assert batch(rows, *GREEDY, "--max-tokens=40").status == (0 if resumes else 1)


@pytest.mark.parametrize("change", ["--encoding=cp1252", "--chat", "--data-column=max_tokens"])
def test_a_change_to_how_a_finished_row_reads_is_refused(batch, shared_engine, tmp_path, change):
    rows = '{"prompt": "café", "max_tokens": 1}\n{"prompt": 5}\n'
    assert batch(rows, *GREEDY).status == 3
    before = (tmp_path / "out.jsonl").read_bytes()
    status, _, log = batch(rows, *GREEDY, change)
    assert status == 1 and "a different job" in log
    assert (tmp_path / "out.jsonl").read_bytes() == before


@pytest.mark.parametrize("small", ["--max-model-len=16", "--num-kvcache-blocks=1"])
def test_a_larger_context_runs_the_rows_that_the_smaller_one_failed_or_cut(batch, small):
    rows = [{"prompt_token_ids": [1] * length} for length in (2, 14, 20)]
    flags = [*GREEDY, "--max-tokens=6"]
    _, records, _ = batch(rows, *flags, small, model=BARE_MODEL)
    assert [record.get("completion_tokens") for record in records] == [6, 2, None]
    status, records, log = batch(rows, *flags, model=BARE_MODEL)
    assert (status, records) == batch(rows, *flags, model=BARE_MODEL, out="fresh.jsonl")[:2]
    assert status == 0 and "earlier runs did 1" in log


def test_a_context_left_to_the_pool_may_shrink_if_the_finished_rows_fit(
    batch, small_flags, tmp_path
):
    small_flags.remove("--max-model-len=128")
    rows, out = [{"prompt_token_ids": [1] * 20}] * 2, tmp_path / "out.jsonl"

    def run(pages):
        flags = [*GREEDY, "--max-tokens=2", f"--num-kvcache-blocks={pages}"]
        return batch(rows, *flags, model=BARE_MODEL)

    whole = run(3).records
    out.write_text(json.dumps(whole[0]) + "\n")
    assert "limits a row to 16 tokens" in run(1).log
    assert run(2).records == whole


def test_a_flag_that_overrides_the_models_default_is_a_change(batch, tmp_path):
    model = shutil.copytree(BARE_MODEL, tmp_path / "model")
    (model / "generation_config.json").write_text('{"temperature": 0.5}')
    rows = [{"prompt_token_ids": [1], "max_tokens": 1}]
    assert batch(rows, model=model).status == batch(rows, "--temperature=.5", model=model)[0] == 0
    assert "temperature was 0.5, and is now 1.0" in batch(rows, "--temperature=1", model=model).log


def test_a_rewritten_output_keeps_its_lock_its_link_and_its_mode(tmp_path):
    real, link = tmp_path / "real.jsonl", tmp_path / "out.jsonl"
    real.write_bytes(b"a\nb\nc\n")
    real.chmod(0o600)
    link.symlink_to(real)
    with closing(Journal(link)) as journal:
        journal.keep_only(lambda line: line != b"b\n")
        journal.append(b"d\n")
        with pytest.raises(ValueError, match="another process"):
            Journal(link)
    assert (real.read_bytes(), real.stat().st_mode & 0o777) == (b"a\nc\nd\n", 0o600)
    assert link.is_symlink()
