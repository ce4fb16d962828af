import json
import shutil
from functools import partial
from importlib import metadata
from types import SimpleNamespace

import numpy as np
import pytest

from jaxmind import LLM
from jaxmind.cli import main
from tests.api.test_live_weights import trained
from tests.support.checkpoints import SMALL, SMOLLM
from tests.support.eval_tasks import TASKS, write_tasks

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def local_datasets(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.fixture(scope="module")
def backends(talker):
    """Ours, on two replicas of two shards, and the harness's own."""
    from lm_eval.models.huggingface import HFLM

    from jaxmind.integrations.lm_eval import JaxmindLM

    with LLM(talker, tensor_parallel_size=2, data_parallel_size=2, **SMALL) as llm:
        yield lambda **both: (
            JaxmindLM(llm, max_length=40, **both),
            HFLM(str(talker), device="cpu", dtype="float32", max_length=40, **both),
        )


def requests(*arguments):
    return [SimpleNamespace(args=args) for args in arguments]


@pytest.mark.parametrize("chat", [False, True], ids=["plain", "chat"])
def test_smollm_gets_the_results_of_the_hf_backend(tmp_path, monkeypatch, chat):
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.tasks import TaskManager

    # Indexing the harness's own thousands of tasks takes seconds, at each of the two runs.
    monkeypatch.setattr("lm_eval.tasks.TaskManager", partial(TaskManager, include_defaults=False))
    write_tasks(tmp_path, documents=2 if chat else 4)
    tasks = ["choices", "writing"] if chat else list(TASKS)
    common = ["--tasks", ",".join(tasks), "--include_path", str(tmp_path), "--num_fewshot", "2"]
    common += ["--log_samples", "--device", "cpu", *["--apply_chat_template"] * chat]
    limit = f"max_length={256 if chat else 100}"  # Short enough to truncate, and to roll.
    sizes = ["--max-num-batched-tokens", "64", "--max-num-seqs", "8", "--kvcache-block-size", "64"]
    main(["eval", SMOLLM, *sizes, *common, "-a", limit, "--output_path", str(tmp_path / "ours")])
    hf = ["--model", "hf", "-a", f"pretrained={SMOLLM},dtype=float32,{limit}"]
    if "rolling" in tasks:  # PyTorch's float32 softmax is itself off by 1e-3 in 120 tokens.
        hf.append("softmax_dtype=float64")
    monkeypatch.setattr("sys.argv", ["lm-eval", *hf, *common, "-o", str(tmp_path / "theirs")])
    cli_evaluate()

    def read(side, pattern):
        [path] = (tmp_path / side).rglob(pattern)
        return path.read_text()

    for task in tasks:
        ours, theirs = (
            [json.loads(line) for line in read(side, f"samples_{task}_*").splitlines()]
            for side in ("ours", "theirs")
        )
        assert len(ours) == (2 if chat else 4)
        for our, their in zip(ours, theirs, strict=True):
            mine, expected = (np.array(x["filtered_resps"], object) for x in (our, their))
            if task == "choices":
                assert mine[:, 1].tolist() == expected[:, 1].tolist()
                assert (our["acc"], our["acc_norm"]) == (their["acc"], their["acc_norm"])
                mine, expected = mine[:, 0], expected[:, 0]
            if task == "writing":
                assert mine == expected
            else:
                np.testing.assert_allclose(mine.astype(float), expected.astype(float), 0, 1e-3)


def test_several_checkpoints_share_an_engine_and_score_as_they_do_alone(
    tiny, talker, tmp_path, monkeypatch, capsys
):
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr("lm_eval.tasks.TaskManager", partial(TaskManager, include_defaults=False))
    monkeypatch.chdir(tmp_path)
    write_tasks(tmp_path, documents=2)
    for name in ("first", "second", "stopping"):
        shutil.copytree(talker, name)
    trained(tiny()).model.save_pretrained("trained")
    shutil.copy("trained/model.safetensors", "second")
    (tmp_path / "stopping/generation_config.json").write_text('{"eos_token_id": 7}')
    started, start = [], LLM.__init__
    monkeypatch.setattr(LLM, "__init__", lambda *a, **k: started.append(a[1]) or start(*a, **k))

    def run(*models, out):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
        flags += ["--tasks", "rolling", "writing", "--include_path", ".", "--output_path", out]
        main(["eval", *models, *flags, "--use_cache", f"{out}-cache"])
        return {
            path.parent.name: json.loads(path.read_text())["results"]
            for path in (tmp_path / out).rglob("results_*")
        }

    together = run("first", "second", "stopping", out="together")
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in capsys.readouterr().out.splitlines()
    )
    assert started == ["first", "stopping"]
    assert together["second"] == run("second", out="alone")["second"] != together["first"]
    assert header == ["Task", "Filter", "Metric", "first", "second", "stopping"] and len(rows) == 2
    scores = [f"{together[name]['rolling']['word_perplexity,none']:.4f}" for name in header[3:]]
    assert ["rolling", "none", "word_perplexity", *scores] in rows
    with pytest.raises(SystemExit, match="1"):
        run("first", "./typo", out="never")
    assert not (tmp_path / "never").exists()


@pytest.mark.parametrize("options", [{}, {"prefix_token_id": 65}])
def test_awkward_pairs_and_windows(backends, options):
    pairs = requests(("", "abc"), ("ab  ", "c"), ("x" * 90, " tail"), ("q", "y" * 40), ("é", "🦜"))
    texts = requests(("z" * 40,), ("the quick brown fox " * 5,), ("a",))
    ours, theirs = (
        (lm.loglikelihood(pairs), lm.loglikelihood_rolling(texts)) for lm in backends(**options)
    )
    for mine, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine, expected, 0, 1e-3)


def test_the_thinking_is_cut_off_and_only_then_the_stops_apply(backends):
    lm, _ = backends()
    [whole] = lm.generate_until(requests(("Hello", {"max_gen_toks": 30})))
    letters = [c for c in whole if c.isascii() and c.isalnum() and whole.count(c) == 1]
    early, end, late = letters[:3]
    expected = whole.partition(end)[2].partition(late)[0].lstrip()
    end_id = lm.tokenizer.convert_tokens_to_ids(end)
    for token in (end_id, str(end_id), *[end] * (not end.isdecimal())):
        thinker, _ = backends(think_end_token=token)
        asked = requests(("Hello", {"max_gen_toks": 30, "until": [early, late]}))
        assert thinker.generate_until(asked) == [expected]


def test_results_reach_the_cache_on_the_way(backends, tmp_path, monkeypatch):
    from lm_eval.api.model import CachingLM

    monkeypatch.setattr("jaxmind.integrations.lm_eval._SAVE_EVERY", 2)
    lm, _ = backends()
    good = requests(("a", "b"), ("a", "c"), ("b", "c"))
    expected, cached = lm.loglikelihood(good), CachingLM(lm, str(tmp_path / "cache"))
    with pytest.raises(ValueError, match="raise max_length"):
        cached.loglikelihood(good + requests(("a", "y" * 41)))
    assert len(cached.dbdict) == 2
    np.testing.assert_allclose(cached.loglikelihood(good), expected, 0, 1e-5)


def test_repeats_differ_and_reruns_agree(backends):
    asked = requests(*[("Hello", {"do_sample": True, "top_k": 50, "max_gen_toks": 8})] * 3)
    runs = []
    for seed in (1, 1, 2):
        np.random.seed(seed)  # As the harness's --seed does.
        runs.append(backends()[0].generate_until(asked))
    assert runs[0] == runs[1] and len({*runs[0], *runs[2]}) == 6


def test_a_template_that_refuses_a_system_message_gets_it_in_the_users_turn(backends, monkeypatch):
    template = (
        "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' else m.content }}"
    )
    chat = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    ours, _ = backends()
    monkeypatch.setattr(ours.tokenizer, "chat_template", template + "{% endfor %}")
    assert ours.apply_chat_template(chat) == "a\n\nb"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"num_beams": 2}, "num_beams"), ({"top_q": 1}, "top_"), ({"max_gen_toks": 40}, "no room")],
)
def test_bad_generation_arguments(backends, arguments, message):
    with pytest.raises(ValueError, match=message):
        backends()[0].generate_until(requests(("a", {"max_gen_toks": 4} | arguments)))


def test_the_entry_point_names_the_backend():
    from lm_eval.api.registry import get_model

    [point] = metadata.entry_points(group="lm_eval.models", name="jaxmind")
    assert point.load() is get_model("jaxmind")
    assert get_model("dummy")


@pytest.mark.parametrize("copied", ["--model vllm", "-a pretrained=other", "-a pretrained=first"])
def test_flags_copied_from_an_lm_eval_command_cannot_replace_the_model(
    talker, tmp_path, monkeypatch, capsys, copied
):
    from lm_eval.tasks import TaskManager

    evaluated = []
    monkeypatch.setattr("lm_eval.tasks.TaskManager", partial(TaskManager, include_defaults=False))
    monkeypatch.setattr("lm_eval.simple_evaluate", lambda **given: evaluated.append(given))
    monkeypatch.chdir(tmp_path)
    write_tasks(tmp_path, documents=1)
    for name in ("first", "second"):
        shutil.copytree(talker, name)
    with pytest.raises(SystemExit, match="1"):
        main(["eval", "first", "second", "--tasks=choices", "--include_path=.", *copied.split()])
    assert "another flag replaces the model" in capsys.readouterr().err
    assert len(evaluated) == copied.endswith("first")
