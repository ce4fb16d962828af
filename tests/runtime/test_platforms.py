"""What an engine does by default on each kind of device. The suite itself takes a GPU's paths."""

import pytest

from jaxmind import LLM, SamplingParams
from jaxmind.layers.sharding import Placement
from jaxmind.runtime.platforms import ACCELERATOR, platform_defaults
from jaxmind.runtime.programs import Key
from tests.support.checkpoints import SMALL


def programs(llm):
    return llm._client.cores[0].runner.programs


def bursts(llm, *rows):
    return [*map(llm._client.cores[0].runner.limits.burst, rows)]


def test_gpus_and_tpus_take_the_paths_that_the_suite_does():
    assert platform_defaults("gpu") == platform_defaults("tpu") == ACCELERATOR
    assert ACCELERATOR.warms_up and platform_defaults("cpu").bursts == ACCELERATOR.bursts


@pytest.mark.cpu_defaults
def test_a_cpu_compiles_on_first_use_and_decodes_token_by_token(tiny):
    with LLM(tiny().folder, **SMALL) as llm:
        assert llm.metrics().compilations == 0
        assert llm.generate([[1]], SamplingParams(0, 5))[0].token_ids == tiny().greedy([1], 5)
        assert "decode" not in {key.kind for key in programs(llm).compiled}


def test_other_engines_burst_and_store_their_programs(tiny, empty_store):
    with LLM(tiny().folder, **SMALL) as llm:
        assert bursts(llm, 1, 16, 17) == [8, 8, 4]
        programs(llm)[Key("copy_page")]
    assert len([*empty_store.glob("*/*")]) == 1


@pytest.mark.warm_up
@pytest.mark.parametrize("eager", [False, True])
def test_enforce_eager_skips_warm_up_and_cuda_graphs(tiny, monkeypatch, eager):
    with LLM(tiny().folder, enforce_eager=eager, **SMALL) as llm:
        assert set(programs(llm).compiled) == (set() if eager else set(programs(llm).ordinary()))
        assert llm.generate([[1]], SamplingParams(0, 1))[0].token_ids == tiny().greedy([1], 1)
        monkeypatch.setattr(Placement, "platform", "gpu")
        options = programs(llm)._options(Key("decode", 4))
    assert options.get("xla_gpu_enable_command_buffer") == ("" if eager else None)
