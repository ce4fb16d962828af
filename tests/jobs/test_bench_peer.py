"""The vLLM adapter and its child process, against a stand-in that behaves as vLLM's `LLM` does."""

import json
import os
from pathlib import Path

import pytest

from jaxmind._package import CONFIGS
from jaxmind.jobs.bench_peer import run_peer

pytestmark = pytest.mark.integration

VLLM = """
import json, multiprocessing, os, time
from pathlib import Path
from types import SimpleNamespace as Record

SamplingParams = Record

def note(**entry):
    with open(Path(__file__).with_name("calls.jsonl"), "a") as log:
        print(json.dumps(entry), file=log)

class LLM:
    def __init__(self, model, **settings):
        print("vLLM logs to standard output")
        core = multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,))
        core.start()
        self.llm_engine = Record(engine_core=Record(shutdown=lambda: (core.kill(), core.join())))
        note(model=model, settings=settings, core=core.pid)

    def collective_rpc(self, method):
        note(method=method)

    def generate(self, prompts, params, use_tqdm):
        note(requests=len(prompts), sampling=vars(params[0]))
        if hasattr(params[0], "prompt_logprobs"):
            raise RuntimeError("out of memory")
        if len(prompts) == 8:
            self.llm_engine.engine_core.shutdown()
            os._exit(1)
        return [Record(outputs=[Record(token_ids=[0] * each.max_tokens)]) for each in params]
"""


@pytest.fixture
def calls(tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text(VLLM)
    (tmp_path / "torch.py").write_text("class cuda:\n    is_available = bool")
    monkeypatch.syspath_prepend(tmp_path)
    return lambda: list(map(json.loads, (tmp_path / "calls.jsonl").read_text().splitlines()))


def test_vllm_loads_no_tower_either(calls):
    [result] = run_peer("vllm", ["single-9b"], None, {})
    assert result.tokens == 512
    assert calls()[0]["settings"]["language_model_only"] is True


def test_vllm_gets_each_shape_and_workload_and_is_shut_down(calls, capfd):
    names = ["filtered-8b-fp8", "long-8b-fp8"]
    results = list(run_peer("vllm", names, None, {"gpu_memory_utilization": 0.9}))
    assert [(r.workload, r.tokens, r.max_model_len) for r in results] == [
        ("filtered-8b-fp8", 133966, 32768),
        ("long-8b-fp8", 512, 32768),
    ]
    start, spread, _, filtered, _, _ = calls()
    assert spread == {"method": "spread_routers"}
    assert Path(start["model"]) == CONFIGS / "models" / "8b"
    assert start["settings"] == {
        "skip_tokenizer_init": True,
        "worker_extension_cls": "jaxmind.jobs.peers.VllmWorker",
        "load_format": "dummy",
        "quantization": "fp8",
        "max_model_len": 32768,
        "gpu_memory_utilization": 0.9,
    }
    assert filtered["sampling"] == {
        "temperature": 0.6,
        "max_tokens": 845,
        "ignore_eos": True,
        "top_k": 50,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
    }
    with pytest.raises(ProcessLookupError):
        os.kill(start["core"], 0)
    assert not capfd.readouterr().out


@pytest.mark.usefixtures("calls")
def test_failures_lose_no_other_result():
    names, seen = ["score-8b", "single-8b", "few-8b", "single-8b-int4"], []
    with pytest.raises(ValueError, match=r"failed on score-8b, few-8b: .*out of memory"):
        seen.extend(result.workload for result in run_peer("vllm", names, None, {}))
    assert seen == ["single-8b", "single-8b-int4"]
