"""Each way into the engine chooses an adapter by name. PEFT's merged models are the references."""

import json
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import jaxmind
from jaxmind import LLM, GenerationConfig, PytorchEngineConfig, pipeline
from jaxmind.cli import main
from jaxmind.jobs import workloads
from tests.server.harness import NAME
from tests.server.test_load import serving
from tests.support import tokenizers, turbomind
from tests.support.adapters import WITH_LORA
from tests.support.checkpoints import SMALL

SLOW = pytest.mark.integration
PROMPT = [5, 9, 77, 130, 6]
SCORED = {"max_tokens": 1, "prompt_logprobs": 0}


@pytest.fixture(scope="module")
def modules(adapters):
    return {"7": str(adapters[0].folder), "sql": str(adapters[2].folder)}


@pytest.fixture(scope="module")
def references(tiny, adapters):
    """PROMPT's logprobs, by the adapter's name."""
    models = {None: tiny(), "7": adapters[0], "sql": adapters[2]}
    exact = {name: x.logprobs(PROMPT)[np.arange(4), PROMPT[1:]] for name, x in models.items()}
    return {name: pytest.approx(logprobs.tolist(), abs=2e-4) for name, logprobs in exact.items()}


@pytest.fixture(scope="module")
def llm(talker, modules):
    with LLM(talker, lora_modules=modules, decode_burst=3, **WITH_LORA) as llm:
        yield llm


@pytest.fixture
def batch(talker, llm, modules, tmp_path, monkeypatch):
    """Runs the command on the shared engine, and returns its records in order."""
    monkeypatch.setattr(jaxmind, "LLM", lambda *_, **__: nullcontext(llm))

    def run(text, name="in.jsonl", model=talker, **changes):
        (tmp_path / name).write_text(text)
        flags = [f"--lora-modules={k}={path}" for k, path in (modules | changes).items()]
        out = tmp_path / "out.jsonl"
        try:
            main(["batch", str(model), "-i", str(tmp_path / name), "-o", str(out), *flags])
        except SystemExit as stop:
            if stop.code != 3:  # Some rows failed.
                raise
        records = map(json.loads, out.read_text().splitlines())
        return sorted(records, key=lambda record: record.get("row") or record["id"])

    return run


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_a_tables_rows_choose_by_name_and_never_by_path(batch, references, adapters):
    names = ["sql", "", "7", adapters[1].folder]
    rows = "".join(f'"{PROMPT}",1,0,{name}\n' for name in names)
    *good, bad = batch("prompt_token_ids,max_tokens,prompt_logprobs,LoRA Request\n" + rows, "a.csv")
    assert [r["prompt_logprobs"] for r in good] == [references[x] for x in ("sql", None, "7")]
    assert "unknown adapter" in bad["error"]


def test_openai_rows_choose_with_model(batch, references, talker):
    body = {"prompt": PROMPT, "max_tokens": 0, "echo": True, "logprobs": 0}
    names = ["sql", str(talker), "sq1"]
    rows = [{"custom_id": x, "url": "/v1/completions", "body": body | {"model": x}} for x in names]
    *good, bad = (record["response"]["body"] for record in batch(lines(rows)))
    assert [body["model"] for body in good] == names[:2]
    scores = [body["choices"][0]["logprobs"]["token_logprobs"][1:] for body in good]
    assert scores == [references["sql"], references[None]]
    assert "model='sq1' is invalid" in bad["error"]["message"]


def test_a_job_resumes_only_with_the_same_adapters(batch, adapters, tmp_path, capsys):
    rows = lines([{"prompt_token_ids": PROMPT, "adapter_name": "sql", **SCORED}])
    own = adapters[0].edited(tmp_path / "own")
    first = batch(rows, model=own)
    moved = shutil.copytree(adapters[2].folder, tmp_path / "moved")
    assert batch(rows, model=own, sql=moved) == first
    with pytest.raises(SystemExit):
        batch(rows, model=own, sql=adapters[2].edited(moved, lora_alpha=3))
    assert "adapter 'sql' changed" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        batch(rows, model=adapters[1].edited(own))
    assert "the model's adapter changed" in capsys.readouterr().err


@pytest.mark.cpu_defaults
def test_a_pipeline_takes_adapter_name_and_a_session_may_change_it(talker, modules, adapters, tiny):
    sizes = {
        k: turbomind.SMALL[k] for k in ("session_len", "max_batch_size", "max_prefill_token_num")
    }
    config = PytorchEngineConfig(adapters=modules, block_size=16, num_gpu_blocks=32, **sizes)
    one_token = GenerationConfig(max_new_tokens=1, logprobs=1)

    def assert_drawn_from(reference, prompt, response):
        [token], [top] = response.token_ids, response.logprobs
        assert top[token] == pytest.approx(reference.logprobs(prompt)[-1, token], abs=2e-4)

    with pipeline(talker, config, max_lora_rank=8) as pipe:
        assert_drawn_from(adapters[2], PROMPT, pipe(PROMPT, one_token, adapter_name="sql"))
        session = pipe.session()
        for name, reference in (("7", adapters[0]), ("sql", adapters[2]), (None, tiny())):
            stream = pipe.chat("Hi", session, one_token, True, name)
            prompt = session.running.state.request.prompt
            assert_drawn_from(reference, prompt, next(iter([*stream])))


@SLOW
def test_the_server_lists_its_adapters_and_reads_no_path(llm, references, adapters):
    def complete(**fields):
        body = {"prompt": PROMPT, "max_tokens": 0, "echo": True, "logprobs": 0, **fields}
        status, text = served.ask("POST", "/v1/completions", body)
        return status, json.loads(text)

    with serving(llm) as served:
        listed = json.loads(served.ask("GET", "/v1/models")[1])["data"]
        assert [(x["id"], x.get("parent")) for x in listed] == [
            (NAME, None),
            ("7", NAME),
            ("sql", NAME),
        ]
        assert json.loads(served.ask("GET", "/v1/models/sql")[1]) == listed[2]
        for model, name in ((NAME, None), ("sql", "sql")):
            _, body = complete(model=model)
            assert body["model"] == model
            assert body["choices"][0]["logprobs"]["token_logprobs"][1:] == references[name]
        path = str(adapters[1].folder)
        assert complete(model=path)[0] == 404
        assert complete(lora_path=path)[0] == complete(lora_request={"lora_path": path})[0] == 400
        assert complete(model="7", adapter_name="sql")[0] == 400


@SLOW
def test_the_ray_stage_reads_a_column(talker, llm, references, monkeypatch):
    import pyarrow

    from jaxmind.integrations.ray import GenerateStage

    monkeypatch.setattr(jaxmind, "LLM", lambda *_, **__: llm)
    table = pyarrow.table({"prompt_token_ids": [PROMPT] * 3, "adapter_name": list(references)})
    rows = GenerateStage(talker, SCORED)(table).to_pylist()
    assert [row["prompt_logprobs"] for row in rows] == list(references.values())


@SLOW
def test_lm_eval_takes_one_and_its_cache_follows_updates(talker, llm, adapters, tmp_path):
    from lm_eval.api.model import CachingLM

    from jaxmind.integrations.checkpoint_series import EngineSeries
    from jaxmind.integrations.lm_eval import JaxmindLM

    def assert_scores_as(backend, reference):
        ids = llm.encode(["abcd"])[0]
        [(logprob, _)] = backend.loglikelihood([SimpleNamespace(args=("abc", "d"))])
        assert logprob == pytest.approx(reference.logprobs(ids)[-2, ids[-1]], abs=2e-4)

    llm.update_adapter("live", adapters[0].folder)
    cached = CachingLM(JaxmindLM(llm, lora_request="live"), str(tmp_path / "cache.db"))
    for adapter in adapters[:2]:
        llm.update_adapter("live", adapter.folder)
        assert_scores_as(cached, adapter)
    llm.remove_adapter("live")

    assert_scores_as(JaxmindLM(str(talker), peft=adapters[1].folder, **WITH_LORA), adapters[1])
    series, engines = EngineSeries(), []
    for i, adapter in enumerate(adapters):
        folder = adapter.edited(tmp_path / str(i), base_model_name_or_path=str(talker))
        if i == 2:
            tokenizers.byte_level().save_pretrained(folder)
        backend = JaxmindLM(str(folder), start_engine=series.start, **WITH_LORA)
        assert_scores_as(CachingLM(backend, str(tmp_path / "cache.db")), adapter)
        engines.append(backend.llm)
    assert engines[0] is engines[1] is not engines[2]


@SLOW
def test_bench_spreads_its_requests_over_random_adapters(tiny, monkeypatch, capsys):
    chosen, generate = [], LLM.generate

    def watched(*arguments, lora_request, **keywords):
        chosen.append(lora_request)
        return generate(*arguments, lora_request=lora_request, **keywords)

    monkeypatch.setattr(LLM, "generate", watched)
    monkeypatch.setitem(workloads._UNIFORM, "few", (3, 8, 4))
    for module in ("workloads", "bench"):
        monkeypatch.setattr(f"jaxmind.jobs.{module}.HIGHEST_ID", 300)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    flags += ["--max-lora-rank=8", "--decode-burst=3"]  # As `llm`, whose programs are then reused.
    main(["bench", "few", f"--model={tiny().folder}", "--adapters=2", "--json", *flags])
    result = json.loads(capsys.readouterr().out)
    assert result["tokens"] == 12 and result["adapter_update_seconds"] is not None
    assert chosen[-1] == ["random-0", "random-1", "random-0"]
