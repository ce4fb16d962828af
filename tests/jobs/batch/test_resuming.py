"""These start from tests/data/batch-v1: a stopped job that every later release must resume."""

import json
import os
import shutil
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxmind.checkpoint.source import Source
from jaxmind.cli import main
from jaxmind.config import EngineConfig
from jaxmind.jobs.batch import fingerprint, journal
from jaxmind.jobs.batch.fingerprint import describe_model, describe_settings, differences
from jaxmind.jobs.batch.journal import Journal
from jaxmind.runtime.runner import Runner

DATA = Path(__file__).parents[2] / "data"
ROWS = (DATA / "batch-v1/in.jsonl").read_text()
EXPECTED = json.loads((DATA / "batch-v1/expected.json").read_text())
WHOLE = "".join(json.dumps(record) + "\n" for record in EXPECTED).encode()


@pytest.fixture
def out(tmp_path):
    # A plain copy has new paths and times.
    shutil.copytree(DATA / "batch-v1", tmp_path, copy_function=shutil.copy, dirs_exist_ok=True)
    return tmp_path / "out.jsonl"


@pytest.fixture
def state(out):
    return out.with_name("out.jsonl.state.json")


@pytest.fixture
def resume(batch, out):
    def run(*flags, rows=ROWS, **options):
        began_with = ["--seed=1", "--max-tokens=3", "--dtype=float32"]
        return batch(rows, *began_with, *flags, model=out.with_name("model"), **options)

    return run


@pytest.fixture
def refusal(resume, forbid_loading, out, state):
    """The message of a job that must stop before the model loads, and leave the files alone."""
    forbid_loading()

    def run(*flags, **options):
        before = [path.exists() and path.read_bytes() for path in (out, state)]
        status, _, log = resume(*flags, **options)
        assert status == 1
        assert [path.exists() and path.read_bytes() for path in (out, state)] == before
        return log

    return run


@pytest.mark.integration
def test_a_job_of_format_version_1_resumes(resume, out):
    kept = out.read_bytes().rpartition(b"\n")[0]
    status, records, log = resume()
    assert (status, records) == (3, EXPECTED) and out.read_bytes().startswith(kept)
    assert "1 failed; earlier runs did 2" in log


@pytest.mark.integration
def test_a_job_begun_under_the_old_defaults_keeps_them(tmp_path, monkeypatch, capsys, small_flags):
    """The fixture's first release wrote expected.jsonl with this command, and out.jsonl has its
    first line. Today's defaults would change every other row."""
    shutil.copytree(DATA / "batch-v1-defaults", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    free = [flag for flag in small_flags if "max-model-len" not in flag and "num-kv" not in flag]
    command = ["batch", "model", "-i", "in.csv", "-o", "out.jsonl", "--chat", "--seed=1", *free]
    stored = Path("out.jsonl.state.json").read_bytes()
    main(command)
    found, expected = (Path(f"{name}.jsonl").read_bytes() for name in ("out", "expected"))
    assert sorted(found.splitlines()) == sorted(expected.splitlines())
    assert Path("out.jsonl.state.json").read_bytes() == stored
    assert "earlier runs did 1" in capsys.readouterr().err


@pytest.mark.integration
def test_a_job_of_format_version_2_resumes_in_its_own_shape(batch, tmp_path):
    """Its release wrote out.jsonl and then rest.jsonl, and could not read the second row."""
    shutil.copytree(DATA / "batch-v2", tmp_path, dirs_exist_ok=True)
    flags, rows = (
        ["--seed=1", "--max-tokens=3", "--dtype=float32"],
        (tmp_path / "in.csv").read_bytes(),
    )
    lines = [line for name in ("out", "rest") for line in (tmp_path / f"{name}.jsonl").open()]
    status, records, _ = batch(rows, *flags, model=DATA / "batch-v1-defaults/model", name="in.csv")
    mended = records.pop(1)
    assert (status, records) == (0, [*map(json.loads, lines[1:])])
    assert mended["id"] == "b" and mended.keys() == records[0].keys()
    assert json.loads((tmp_path / "out.jsonl.state.json").read_text())["format_version"] == 2


@pytest.mark.parametrize("torn", [b"", b'{"i', b'{"id": "c", "text": "\xc3', b"\0" * 50])
def test_a_finished_job_loads_no_model_and_still_reports_its_failed_row(
    resume, forbid_loading, out, torn
):
    forbid_loading()
    out.write_bytes(WHOLE + torn)
    status, _, log = resume()
    assert (status, out.read_bytes()) == (3, WHOLE) and "1 failed; earlier runs did 4" in log


def test_what_cannot_change_results_may_differ(resume, refusal, out, state):
    out.write_bytes(WHOLE)
    stored = json.loads(state.read_text())
    del stored["fingerprint"]["settings"]["min_p"]  # As if that field were newer than the job.
    state.write_text(json.dumps(stored))
    free = ["--max-num-seqs=2", "--data-parallel-size=2", "--gpu-memory-utilization=0.5", "--n=1"]
    assert resume(*free, name="renamed.jsonl")[:2] == (3, EXPECTED)
    assert "min_p was 0.0, and is now 0.5" in refusal("--min-p=0.5")


def test_a_new_setting_enters_the_fingerprint_only_once_it_is_set(monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class Later(EngineConfig):
        novelty: object = ()

    def current(**given):
        return {"settings": describe_settings(Later(**given), {"seed": 1})}

    stored = {"settings": describe_settings(EngineConfig(), {"seed": 1})}
    monkeypatch.setattr(fingerprint, "EngineConfig", Later)
    assert current() == stored
    assert differences(stored, current(novelty=1)) == {"novelty": "novelty was [], and is now 1"}
    assert differences(current(novelty=1), stored) == {"novelty": "novelty was 1, and is now []"}


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--seed=2", "seed was 1, and is now 2"),
        ("--dtype=bfloat16", "dtype was 'float32'"),
        ("--max-model-len=64", "max_model_len was 128"),
        ("--load-format=dummy", "the model's weights changed"),
        ("--shard=0/2", "shard was '0/1'"),
        ("--max-tokens=2", "max_tokens was 3"),
        ("--max-tokens=4", "add --retry-failed to run the 1 cut rows again"),
        ("--mix-prompt-into-seed", "mix_prompt_into_seed was False"),
    ],
)
def test_changed_settings_are_refused(refusal, flag, cause):
    assert cause in refusal(flag)


def test_a_changed_input_or_model_is_refused(refusal, out):
    assert "the input's content changed" in refusal(rows=ROWS.replace("99", "9"))
    model = out.with_name("model")
    weights = load_file(model / "model.safetensors")
    weights["model.layers.0.self_attn.v_proj.weight"][5, 3] += 1
    save_file(weights, model / "model.safetensors")
    (model / "chat_template.jinja").write_text("{{ messages }}")
    assert "the model's chat_template.jinja changed; the model's weights changed" in refusal()


def test_files_that_are_not_this_jobs_are_refused(refusal, out, state):
    first, second, *_ = WHOLE.splitlines(keepends=True)
    for foreign in (first, b"my notes", second.replace(b'"id": 2', b'"id": "other"')):
        out.write_bytes(first + foreign)
        assert "line 2 of" in refusal()
    state.write_text('{"format_version": 4}')
    assert "format version 4, and this jaxmind reads up to 3" in refusal()
    state.write_text("mine")
    assert "is not a job's state" in refusal()
    state.unlink()
    assert "has no out.jsonl.state.json" in refusal()
    assert "has no in.jsonl.state.json" in refusal(out="in.jsonl")
    assert "name it .jsonl" in refusal(out="out.csv")


def test_a_second_writer_is_refused(refusal, out):
    with closing(Journal(out)):
        assert "another process is writing" in refusal()


@pytest.mark.parametrize("shard", ["1/1", "0/0", "-1/2", "3"])
def test_a_bad_shard_is_a_usage_error(resume, shard):
    status, _, log = resume(f"--shard={shard}")
    assert status == 2 and "from 0 to N-1" in log


def test_results_are_synced_once_they_have_waited(tmp_path, monkeypatch):
    now, synced, path = [100.0], [], tmp_path / "out.jsonl"
    monkeypatch.setattr(journal, "monotonic", lambda: now[0])
    monkeypatch.setattr(os, "fsync", lambda _: synced.append(path.read_bytes()))
    with closing(Journal(path)) as file:
        for line in (b"a\n", b"b\n", b"c\n", b"d\n"):
            file.append(line)
            file.sync()
            now[0] += 0.6
    assert synced == [b"a\nb\nc\n", b"a\nb\nc\nd\n"]


def test_large_tensors_are_sampled_as_in_format_version_1(tmp_path):
    def identity(*shards):
        for old in tmp_path.iterdir():
            old.unlink()
        for number, tensors in enumerate(shards):
            save_file(tensors, tmp_path / f"model-{number}.safetensors")
        return describe_model(Source(tmp_path), EngineConfig(), 1)["weights"]

    large, small = np.arange(100_000, dtype="<f4"), np.ones(3, "<f4")
    stored = "ada8ced958a2fe4122a416643bf9a677"
    assert identity({"a": large, "b": small}) == identity({"b": small}, {"a": large}) == stored
    large[40_000:47_000] = 0
    assert identity({"a": large, "b": small}) != stored


def test_a_new_job_notices_one_changed_weight(tmp_path):
    def identity():
        save_file({"a": large}, tmp_path / "model.safetensors")
        return describe_model(Source(tmp_path), EngineConfig(), 2)["weights"]

    large = np.arange(300_000, dtype="<f4")
    before = identity()
    large[270_000] = 0
    assert identity() != before


def test_a_converted_model_is_known_by_its_checksums(tmp_path):
    folder = shutil.copytree(DATA / "converted-v1", tmp_path / "model")
    before = describe_model(Source(folder), EngineConfig(), 2)
    manifest = json.loads((folder / "jaxmind.json").read_text())
    manifest["digests"]["norm.scale"] = "0"
    (folder / "jaxmind.json").write_text(json.dumps(manifest))
    assert describe_model(Source(folder), EngineConfig(), 2)["weights"] != before["weights"]


@pytest.mark.integration
@pytest.mark.parametrize("left", ["the state", "an empty output", "both"])
def test_a_kill_before_the_first_result_is_recoverable(resume, out, state, left):
    out.write_bytes(b"")
    if left != "both":
        (out if left == "the state" else state).unlink()
    # It is a new job, so its records keep their prompts.
    whole = [json.loads(row) | done for row, done in zip(ROWS.splitlines(), EXPECTED, strict=True)]
    assert resume("--no-mix-prompt-into-seed").records == whole


@pytest.mark.integration
def test_a_pool_that_shortens_the_context_is_refused(resume):
    status, _, log = resume("--num-kvcache-blocks=2")
    assert status == 1 and "limits a row to 32 tokens, where the earlier results had 128" in log


@pytest.mark.integration
def test_an_engine_failure_is_no_rows_error(batch, tmp_path, monkeypatch):
    rows, execute, out = [{"prompt": "Once"}] * 20, Runner.execute, tmp_path / "out.jsonl"

    def failing(*arguments):
        if out.read_bytes():
            raise RuntimeError("the device is lost")
        return execute(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "execute", failing)
        status, _, log = batch(rows, "--seed=1")
    assert status == 1 and "the device is lost" in log and "the same command resumes" in log
    assert 0 < out.read_text().count("\n") < 20 and '"error"' not in out.read_text()
    assert batch(rows, "--seed=1")[:2] == (0, batch(rows, "--seed=1", out="whole").records)
