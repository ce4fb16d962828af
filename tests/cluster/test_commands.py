"""The commands over two real processes. Each has its own folder, and only the first has files."""

import json
import re
import shutil
import signal
import socket
import sys
from contextlib import closing, contextmanager
from functools import partial

import pytest

from jaxmind.cli import main
from tests.server.harness import MARKS, NAME, PATIENCE, Served, require_extras, wait_for
from tests.support.checkpoints import SMALL, VOCAB, random_prompts
from tests.support.processes import free_address, running
from tests.support.tokenizers import byte_level

pytestmark = MARKS

SIZES = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
SCHEMA |= {"additionalProperties": False}
INPUTS = ["-i", "a.jsonl", "b.jsonl"]  # As a shell expands a pattern.
NUM_ROWS = 120
FAILING_STEPS = """
from jaxmind.engine.core import EngineCore
EngineCore.step = lambda _: 1 / 0
"""
# Indexing the harness's own thousands of tasks takes seconds.
ONLY_OUR_TASKS = """
import functools, lm_eval.tasks as tasks
tasks.TaskManager = functools.partial(tasks.TaskManager, include_defaults=False)
"""


class Pair:
    def __init__(self, processes, folder):
        self.processes, self._folder = processes, folder

    def log(self, index):
        return (self._folder / f"{index}.log").read_text()

    def wait_for(self, condition):
        def is_met():
            assert all(each.poll() is None for each in self.processes), self.log(0) + self.log(1)
            return condition()

        return wait_for(is_met)

    def served(self):
        return Served(int(self.wait_for(lambda: re.search(r":(\d+)/v1", self.log(0)))[1]))

    def ends_with(self, status):
        statuses = [process.wait(5 * PATIENCE) for process in self.processes]
        logs = self.log(0) + self.log(1)
        assert statuses == [status] * 2 and "Traceback" not in logs, logs


@pytest.fixture
def pair(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()

    @contextmanager
    def start(*arguments, slurm=False, only_second=(), preludes=("", "")):
        address, commands = free_address(), []
        for index, folder in enumerate([".", "elsewhere"]):
            variables, flags = [], ["--coordinator-address", address, "--num-processes=2"]
            flags += [f"--process-id={index}"]
            if slurm:
                variables = ["SLURM_JOB_ID=1", "SLURM_STEP_NODELIST=127.0.0.1", "SLURM_NTASKS=2"]
                variables += [f"SLURM_PROCID={index}", f"SLURM_LOCALID={index}"]
                variables += [f"JAX_COORDINATOR_PORT={address.partition(':')[2]}"]
                flags = ["--distributed"]
            program = f"{preludes[index]}\nimport jaxmind.__main__"
            launch = ["env", "-C", folder, *variables, sys.executable, "-c", program]
            commands.append([*launch, *map(str, arguments), *flags, *only_second * index])
        with running(commands, tmp_path, devices=1) as processes:
            yield Pair(processes, tmp_path)
        assert not any((tmp_path / "elsewhere").iterdir())

    return start


def job(model, folder=None):
    paths = ["-i", *(str(folder / name) for name in INPUTS[1:])] if folder else INPUTS
    output = str(folder / "out.jsonl") if folder else "out.jsonl"
    return ["batch", str(model), *paths, "-o", output, "--seed=1", "--max-tokens=24", *SIZES]


def records_in(folder):
    lines = (folder / "out.jsonl").read_text().splitlines()
    return sorted(map(json.loads, lines), key=lambda record: record["row"])


@pytest.fixture(scope="module")
def finished(talker, tmp_path_factory):
    """The folder of a job that has run in one process."""
    folder = tmp_path_factory.mktemp("alone")
    schema = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    kinds = [{}, {"response_format": schema, "max_tokens": 100}, {"n": 2, "stop": ["a", "b"]}]
    rows = [{"prompt": f"Row {n}:" * (1 + n % 4), **kinds[n % 3]} for n in range(NUM_ROWS)]
    for name, part in zip(INPUTS[1:], (rows[:5], rows[5:]), strict=True):
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in part))
    main(job(talker, folder))
    assert json.loads(records_in(folder)[1]["text"]).keys() == {"ok"}
    return folder


@pytest.fixture
def begun(finished, tmp_path):
    """Puts that job into the first process's folder, as it was after some rows."""

    def copy(num_rows):
        shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
        lines = (output := tmp_path / "out.jsonl").read_bytes().splitlines(keepends=True)
        output.write_bytes(b"".join(lines[:num_rows]))
        return output

    return copy


def test_under_slurm_replicas_in_each_process_finish_a_job_that_began_in_one(
    pair, talker, finished, begun, tmp_path
):
    begun(NUM_ROWS - 30)
    with pair(*job(talker), slurm=True) as both:
        both.ends_with(0)
    assert "tensor_parallel_size=1 and data_parallel_size=2" in both.log(0)
    assert records_in(tmp_path) == records_in(finished)


def test_a_job_sharded_across_processes_is_stopped_then_killed_and_resumes_in_one(
    pair, talker, finished, begun, tmp_path
):
    output = begun(0)

    def rows_written():
        return output.read_bytes().count(b"\n")

    with pair(*job(talker), "--tensor-parallel-size=2") as both:
        both.wait_for(lambda: rows_written() >= 6)
        both.processes[1].terminate()
        both.ends_with(128 + signal.SIGTERM)
    assert "stopped by SIGTERM, and the same command resumes" in both.log(0)

    before = rows_written()
    with pair(*job(talker), "--tensor-parallel-size=2") as both:
        both.wait_for(lambda: rows_written() > before)
        written = output.read_bytes()
        both.processes[1].kill()
        assert both.processes[0].wait(PATIENCE) != 0
    assert output.read_bytes().startswith(written)

    main(job(talker))
    assert records_in(tmp_path) == records_in(finished)


def test_a_refused_resume_ends_both_with_its_reason(pair, talker, begun):
    before = (output := begun(9)).read_bytes()
    with pair(*job(talker), "--top-k=3") as both:
        both.ends_with(1)
    assert "error: process 0: out.jsonl holds the results of a different job" in both.log(1)
    assert output.read_bytes() == before


def test_different_arguments_are_named(pair, talker):
    with pair(*job(talker), "--top-k=3", only_second=["--top-k=4"]) as both:
        both.ends_with(1)
    for index in (0, 1):
        assert "processes 0 and 1 differ in --top-k ('3' and '4')" in both.log(index)


def test_the_server_streams_from_both_and_drains_after_a_signal_to_both(pair, talker, adapters):
    require_extras()
    hf, prompts = byte_level(), random_prompts(4, 5, 6, 7)
    greedy = partial(adapters[0].greedy, suppress_tokens=list(range(len(hf), VOCAB)))
    flags = ["--port=0", f"--served-model-name={NAME}", "--ignore-eos", "--shutdown-timeout=600"]
    flags += [*SIZES, "--max-model-len=8192", "--allow-long-max-model-len"]
    flags += ["--num-kvcache-blocks=512", f"--lora-modules=tuned={adapters[0].folder}"]
    with pair("serve", talker, *flags) as both:
        served = both.served()
        with served.client:
            assert served.ask("GET", "/health")[0] == 200
            texts = [""] * len(prompts)
            fields = {"temperature": 0, "max_tokens": 12, "stream": True}
            for chunk in served.complete(prompts, {"model": "tuned"}, **fields):
                texts[chunk.choices[0].index] += chunk.choices[0].text
            assert texts == [hf.decode(greedy(x, 12), skip_special_tokens=True) for x in prompts]

            # One runs in each process, and neither would end for a long time.
            with served.complete(prompts[:2], max_tokens=8000, stream=True):
                wait_for(lambda: served.metric("active_seqs") == 2)
            served.wait_until_empty()
            assert served.metric("requests_total", status="499") == 1
            assert served.metric("generated_tokens_total") < 8000
            assert served.metric("free_blocks") + served.metric("cached_blocks") == 2 * 512

            ended = served.metric("requests_total")
            body = {"prompt": prompts[:2], "max_tokens": 200}
            with closing(served.send("POST", "/v1/completions", body)) as connection:
                wait_for(
                    lambda: served.metric("active_seqs") or served.metric("requests_total") > ended
                )
                for process in both.processes:
                    process.terminate()
                assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 400
        both.ends_with(0)


def test_the_server_ends_when_the_other_process_fails(pair, talker):
    require_extras()
    with pair("serve", talker, "--port=0", *SIZES, preludes=("", FAILING_STEPS)) as both:
        served = both.served()
        with served.client, closing(served.send("POST", "/v1/completions", {"prompt": ["a", "b"]})):
            assert [process.wait(PATIENCE) for process in both.processes] == [1, 1]
    assert re.search("error: .*process 1 has failed: ZeroDivisionError", both.log(0))


def test_eval_runs_a_series_with_a_cache(pair, talker, tiny, tmp_path, monkeypatch):
    tasks = pytest.importorskip("lm_eval.tasks")
    from tests.api.test_live_weights import trained
    from tests.support.eval_tasks import write_tasks

    for name, value in {"DATASETS_CACHE": tmp_path / "data", "UPDATE_DOWNLOAD_COUNTS": 0}.items():
        monkeypatch.setenv(f"HF_{name}", str(value))
        monkeypatch.setattr(f"datasets.config.HF_{name}", value)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    write_tasks(tmp_path, documents=3)
    models = [shutil.copytree(talker, tmp_path / name) for name in ("first", "second", "third")]
    (models[2] / "generation_config.json").write_text('{"eos_token_id": 7}')
    trained(tiny()).model.save_pretrained("trained")
    shutil.copy("trained/model.safetensors", "second")
    command = [
        "eval",
        *map(str, models),
        *SIZES,
        "--tasks",
        "rolling",
        "choices",
        "--include_path",
        ".",
    ]
    cached = [*command, "--output_path", "two", "--use_cache", "cache"]
    with pair(*cached, preludes=(ONLY_OUR_TASKS, "")) as both:
        both.ends_with(0)
    assert re.findall(r"Starting a new engine, since \S*/(\w+)", both.log(0)) == ["third"]
    monkeypatch.setattr(tasks, "TaskManager", partial(tasks.TaskManager, include_defaults=False))
    main([*command, "--output_path", "one"])

    def scores(folder):
        runs = [json.loads(x.read_text()) for x in sorted((tmp_path / folder).rglob("results_*"))]
        keys = ("rolling", "word_perplexity,none"), ("choices", "acc,none")
        return [run["results"][task][metric] for run in runs for task, metric in keys]

    expected = scores("one")
    assert len(expected) == 6 and expected[0] != pytest.approx(expected[2], rel=1e-2)
    assert scores("two") == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--distributed", "give all three, or start the command with Slurm's srun"),
        ("--num-processes=2 --process-id=0", "give all three"),
        ("--num-processes=2 --process-id=2 --coordinator-address={}", "2 processes are 0 to 1"),
        ("--num-processes=2 --process-id=0 --coordinator-address=127.0.0.1", "HOST:PORT"),
        ("--num-processes=2 --process-id=0 --coordinator-address={}", "another port"),
    ],
)
def test_a_wrong_place_fails_before_joining(flags, message, capsys, monkeypatch):
    for name in ("SLURM_JOB_ID", "JAX_COORDINATOR_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match="1"):
        main([*job("model"), *flags.format(f"127.0.0.1:{taken.getsockname()[1]}").split()])
    assert message in capsys.readouterr().err


def test_slurm_alone_joins_nothing(talker, begun, tmp_path, monkeypatch, capsys):
    variables = {"JOB_ID": 1, "STEP_NODELIST": "127.0.0.1", "NTASKS": 2, "PROCID": 1, "LOCALID": 1}
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    begun(NUM_ROWS)
    main(job(talker, tmp_path))
    assert f"earlier runs did {NUM_ROWS}" in capsys.readouterr().err


def test_the_sizes_fill_all_devices():
    from jaxmind.jobs.cluster.joining import sizes_for

    tp, dp = "tensor_parallel_size", "data_parallel_size"
    assert sizes_for(16, {}) == {tp: 1, dp: 16}
    assert sizes_for(16, {tp: 8}) == sizes_for(16, {dp: 2}) == {tp: 8, dp: 2}
    for given in ({tp: 3}, {dp: 32}, {tp: 2, dp: 1}):
        with pytest.raises(ValueError, match="make the two multiply to 16"):
            sizes_for(16, given)
