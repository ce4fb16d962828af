import json
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from jaxmind import SamplingParams
from jaxmind.cli import main
from jaxmind.integrations.ray import GenerateStage
from jaxmind.runtime.runner import Runner
from tests.support.checkpoints import SMALL
from tests.support.pages import blocks
from tests.support.tokenizers import byte_level

pytestmark = pytest.mark.integration

# With no tokenizer, an actor starts without the seconds that importing transformers takes.
MODEL = Path(__file__).parents[1] / "data/batch-v1/model"
SEEDED = SamplingParams(seed=1, max_tokens=6)


@pytest.fixture(scope="module")
def seeded_stage():
    return GenerateStage(MODEL, SEEDED, **SMALL)


@pytest.fixture
def cluster(ray, monkeypatch, tmp_path):
    """Ray hands out the GPUs that it is told of, and the actors compute on the CPU."""
    monkeypatch.chdir(tmp_path)  # Workers start where the cluster did.
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)  # Ray claims no more than it lists.
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "8")
    small = {
        "num_cpus": 3,  # One for each of two actors, and one to read and write.
        "num_gpus": 2,
        "resources": {"TPU": 0},
        "object_store_memory": 100 << 20,
    }
    ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", **small)
    try:
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        yield ray
    finally:
        ray.shutdown()


def test_a_template_and_a_system_message_give_the_chat_that_they_spell(ray, talker):
    import pyarrow

    stage = GenerateStage(talker, {"max_tokens": 1}, prompt_template="{n}?", system="Be", **SMALL)
    asked, empty = stage(pyarrow.table({"n": [12, None]})).to_pylist()
    messages = [{"role": "system", "content": "Be"}, {"role": "user", "content": "12?"}]
    ids = byte_level().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert (asked["n"], asked["prompt_tokens"]) == (12, len(ids)) and "has no n" in empty["error"]


def test_two_actors_of_which_one_is_killed_agree_with_the_batch_command(cluster, tmp_path):
    rows = [{"id": f"r{i}", "prompt_token_ids": [i % 3], "text": i} for i in range(64)]
    rows[5]["prompt_token_ids"] = [999]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    files = ["-i", str(tmp_path / "in.jsonl"), "-o", str(tmp_path / "out.jsonl")]
    with pytest.raises(SystemExit, match="3"):
        main(["batch", str(MODEL), *files, "--seed=1", "--max-tokens=6", *flags])
    expected = [*map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())]

    class Doomed(GenerateStage):
        """Once both actors are at work, the first to finish a batch dies holding it."""

        def __call__(self, batch):
            (tmp_path / f"actor-{os.getpid()}").touch()
            for _ in range(1200):
                if len([*tmp_path.glob("actor-*")]) >= 2:
                    break
                time.sleep(0.05)
            results = super().__call__(batch)
            try:
                (tmp_path / "killed").mkdir()
            except FileExistsError:
                return results
            (tmp_path / "killed/actors").write_text(str(len([*tmp_path.glob("actor-*")])))
            os.kill(os.getpid(), signal.SIGKILL)

    done = (
        cluster.data.from_items(rows, override_num_blocks=16)
        .map_batches(
            Doomed,
            fn_constructor_kwargs={"model": MODEL, "sampling_params": SEEDED, **SMALL},
            batch_size=4,
            compute=cluster.data.ActorPoolStrategy(size=2),
        )
        .take_all()
    )
    assert (tmp_path / "killed/actors").read_text() == "2"
    shared = ("id", "token_ids", "finish_reason", "prompt_tokens", "completion_tokens", "error")
    found, wanted = (
        sorted([row.get(name) for name in shared] for row in r) for r in (done, expected)
    )
    assert found == wanted and sum(row["error"] is not None for row in done) == 1
    assert all(row["id"] == f"r{row['input_text']}" for row in done)


def test_the_manuals_example_runs(cluster):
    import pyarrow.parquet

    page = Path(__file__).parents[2] / "docs/batch.md"
    [example] = [block for block in blocks(page) if "GenerateStage" in block.code]
    question = [{"role": "user", "content": "What is the capital of France?"}]
    Path("prompts").mkdir()
    prompts = pyarrow.table({"id": [7], "messages": [question], "temperature": [0]})
    pyarrow.parquet.write_table(prompts, "prompts/0.parquet")
    exec(example.code, {})
    [row] = pyarrow.parquet.read_table("results").to_pylist()
    assert (row["id"], row["error"]) == (7, None) and "Paris" in row["text"]


def test_rows_of_each_kind_give_transformers_tokens(ray, talker, tiny):
    import pyarrow

    tokenizer, hello = byte_level(), [{"role": "user", "content": "Hi"}]
    greedy = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
    stage = GenerateStage(talker, greedy, setting_columns=["n"], **SMALL)

    def expected(ids, count=3):
        return tiny().greedy(ids, count, suppress_tokens=list(range(len(tokenizer), 331)))

    table = stage(
        pyarrow.table(
            {
                "messages": [hello, None, None, None],
                "prompt_token_ids": [None, [5, 6], [999], None],
                "n": [None, 2.0, None, None],
                "logprobs": [None, 1, None, None],
            }
        )
    )
    chat, ids, bad, empty = table.to_pylist()
    rendered = tokenizer.apply_chat_template(hello, add_generation_prompt=True)["input_ids"]
    assert chat["token_ids"] == expected(rendered) and chat["prompt_tokens"] == len(rendered)
    assert [sample["token_ids"] for sample in ids["samples"]] == [expected([5, 6])] * 2
    scores = tiny().logprobs([5, 6])[1]
    assert ids["logprobs"][0] == pytest.approx(scores[ids["token_ids"][0]], abs=1e-4)
    assert ids["top_logprobs"][0][0]["token_id"] == scores.argmax() and ids["input_logprobs"] == 1
    assert "token id 999" in bad["error"] and "has no prompt" in empty["error"]

    # Ray's default format holds lists of one length as a matrix, and others as objects.
    ragged = np.array([np.array([5, 6]), np.array([7])], object)
    for prompts in (np.array([[5, 6], [7, 8]]), ragged):
        tokens = stage({"prompt_token_ids": prompts})["token_ids"].to_pylist()
        assert tokens == [expected(prompt.tolist()) for prompt in prompts]
    batch = ray.data.block.BlockAccessor.for_block(pyarrow.table({"messages": [hello]})).to_numpy()
    assert stage(batch)["token_ids"].to_pylist() == [chat["token_ids"]]


@pytest.mark.parametrize("form", ["numpy", "pandas", "pyarrow"])
def test_a_rows_result_does_not_depend_on_its_neighbours_or_the_format(ray, seeded_stage, form):
    import pyarrow

    def results(**columns):
        block = ray.data.block.BlockAccessor.for_block(pyarrow.table(columns))
        table = seeded_stage(block.to_batch_format(form))
        assert table.column_names[: len(columns) + 1] == [*columns, "text"]
        return table.select(["token_ids", "error"]).to_pylist()

    [alone] = results(id=[7], prompt_token_ids=[[5]])
    gaps = {"prompt": [None, None], "stop": ["", None]}
    first, second = results(id=[7, None], prompt_token_ids=[[5], [5]], **gaps)
    assert first == alone and not alone["error"] and "has no id" in second["error"]


def test_a_column_that_could_be_data_is_not_guessed_at(ray, seeded_stage):
    batch = {"id": np.array([1]), "prompt_token_ids": np.array([[5]]), "N": np.array([3])}
    with pytest.raises(ValueError, match=r"data_columns=\['N'\] or setting_columns=\['N'\]"):
        GenerateStage(MODEL, SEEDED, **SMALL)(batch)
    seeded_stage(batch | {"N": np.array([np.nan])})
    assert "could be data" in seeded_stage(batch)["error"].to_pylist()[0]
    [row] = GenerateStage(MODEL, SEEDED, data_columns=["N"], **SMALL)(batch).to_pylist()
    assert (row["N"], row["samples"], row["completion_tokens"]) == (3, None, 6)


def test_a_row_cut_under_a_grammar_has_failed(ray, talker):
    stage = GenerateStage(talker, {"max_tokens": 3}, **SMALL)
    rows = stage({"prompt": np.array(["a", "a"]), "guided_regex": np.array(["a{9}", "ab"])})
    cut, whole = rows.to_pylist()
    assert "cut short" in cut["error"] and (whole["text"], whole["error"]) == ("ab", None)


def test_reasoning_and_calls_have_their_columns(ray, talker):
    call = '<tool_call>{"name": "f"}</tool_call>'
    said = {"type": "choice", "choice": [f"<think>So</think>Hi{call}"]}
    sampling = {"response_format": said, "tool_call_parser": "hermes"}
    stage = GenerateStage(talker, sampling, chat=True, **SMALL | {"max_model_len": 128})
    template = {"chat_template": "{{ messages[0].content }}{{ tools is none }}"}
    cells = {"prompt": "a", "tools": '[{"name": "f"}]', "chat_template_kwargs": template}
    [row] = stage({name: np.array([cell]) for name, cell in cells.items()}).to_pylist()
    assert (row["error"], row["text"], row["reasoning"]) == (None, "Hi", "So")
    assert [call["function"] for call in row["tool_calls"]] == [{"name": "f", "arguments": "{}"}]


def test_a_data_frames_index_is_no_column(ray, seeded_stage):
    import pandas

    frame = pandas.DataFrame({"id": [1, 2, 3], "prompt_token_ids": [[5]] * 3}, index=[5, 2, 9])
    assert seeded_stage(frame).column_names[:3] == ["id", "prompt_token_ids", "text"]


def test_the_stage_refuses_to_be_asked_for_arrays(ray, monkeypatch):
    monkeypatch.setattr("jaxmind.integrations.ray.ARRAY_FIELDS", ("ignore_eos",))
    with pytest.raises(ValueError, match="no column for ignore_eos"):
        GenerateStage(MODEL, SamplingParams(ignore_eos=True))


def test_the_stage_names_its_extra(monkeypatch):
    monkeypatch.setattr("jaxmind.extras.find_spec", lambda name: name != "ray")
    with pytest.raises(ValueError, match=r"pip install 'jaxmind\[ray\]'"):
        GenerateStage(MODEL)


def test_faults_that_are_no_rows_own_raise(ray, talker, monkeypatch):
    with pytest.raises(ValueError, match="token id 999"):
        GenerateStage(talker, SamplingParams(stop_token_ids=[999]), **SMALL)
    stage = GenerateStage(talker, SEEDED, prompt_column="q", id_column="key", chat=True, **SMALL)
    with pytest.raises(ValueError, match="set prompt_column"):
        stage({"prompt": np.array(["a"])})
    with pytest.raises(ValueError, match="no column 'key'"):
        stage({"q": np.array(["a"])})
    batch = {"q": np.array(["a"]), "key": np.array([1])}
    assert stage(batch)["prompt_tokens"].to_pylist() == [1 + len("[user]a\n[assistant]\n\n")]
    monkeypatch.setattr(Runner, "execute", lambda *_: 1 / 0)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        stage(batch)


def test_the_driver_needs_no_jax():
    check = "import pickle, sys; pickle.load(sys.stdin.buffer); print('jax' in sys.modules)"
    sent = pickle.dumps((GenerateStage, SEEDED))
    done = subprocess.run([sys.executable, "-c", check], input=sent, capture_output=True)
    assert done.stdout == b"False\n"
