import os

import pytest

from jaxmind import LLM, SamplingParams
from jaxmind.runtime.lowering_pool import count_workers
from tests.support.checkpoints import GPU_SHAPE, random_prompts
from tests.support.compiles import assert_pool_stays_in_place, compilations
from tests.support.lowering import program_text, watch_lowering

pytestmark = [pytest.mark.gpu, pytest.mark.warm_up]

SETTINGS = {
    "max_num_batched_tokens": 64,
    "max_num_seqs": 4,
    "max_model_len": 1024,
    "num_kvcache_blocks": 2048,
}


def test_workers_lower_the_programs_that_the_engine_would(tiny, empty_store, monkeypatch, caplog):
    monkeypatch.setattr("jaxmind.engine.startup.count_workers", lambda _: 1)
    seen = watch_lowering(monkeypatch, patient=True)
    folder, prompts = tiny("qwen3", **GPU_SHAPE).folder, random_prompts(5, 90)
    params = SamplingParams(0, 12, ignore_eos=True)
    with LLM(folder, **SETTINGS) as llm:
        programs = llm._client.cores[0].runner.programs
        assert "lowering worker" not in caplog.text
        assert set(seen.by_workers) == set(programs.ordinary())
        assert [process.poll() is None for process in seen.processes] == [False]
        with compilations() as compiled:
            cold = [output.token_ids for output in llm.generate(prompts, params)]
        assert not compiled
        assert_pool_stays_in_place(llm)
        for key, lowered in seen.by_workers.items():
            is_same = program_text(lowered) == program_text(programs.lower(key))
            assert is_same, key
        if len(os.sched_getaffinity(0)) >= 8:
            assert count_workers(programs._placement) > 1
    with LLM(folder, **SETTINGS) as llm:
        assert [output.token_ids for output in llm.generate(prompts, params)] == cold
    assert len(seen.processes) == 1  # The second start found all its programs.
