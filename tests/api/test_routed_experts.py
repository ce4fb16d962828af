"""The experts that the engine reports, against the choices of transformers' routers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmind import LLM, SamplingParams, token_logprobs
from jaxmind.engine.collector import Collector
from jaxmind.request import Request
from jaxmind.runtime.programs import Key
from tests.runtime.test_programs import as_if_on_a_gpu
from tests.support.adapters import WITH_LORA, assert_each_follows, save_adapter
from tests.support.checkpoints import (
    GLM4_MOE,
    MIXTRAL,
    QWEN2_MOE,
    QWEN3_5_MOE,
    QWEN3_MOE,
    SMALL,
    random_prompts,
)
from tests.support.routers import chosen_experts

REPORTING = SMALL | {"enable_return_routed_experts": True, "decode_burst": 3}


@pytest.fixture(scope="module")
def checkpoint(tiny):
    """It has a dense layer, and both sliding and full attention."""
    return tiny(QWEN2_MOE[0], **QWEN2_MOE[1])


@pytest.fixture(scope="module")
def llm(checkpoint):
    with LLM(checkpoint.folder, **REPORTING | {"num_kvcache_blocks": 8}) as engine:
        yield engine


def assert_right(checkpoint, output, start=0):
    for sample in output.samples:
        expected = chosen_experts(checkpoint, (output.prompt_token_ids + sample.token_ids)[:-1])
        assert sample.routed_experts.dtype == np.int16
        np.testing.assert_array_equal(np.sort(sample.routed_experts), expected[start:])


def check_a_crowded_batch(llm, checkpoint):
    """Chunks, bursts, forks, stops, preemption, and hits on pages of this step and of old ones."""
    opening, *endings = random_prompts(37, 1, 9, 20)
    prompts = [opening + ending for ending in endings] + [opening[:3]]
    params = SamplingParams(max_tokens=30, n=2, seed=0, stop_token_ids=range(8))
    before = llm.metrics()
    outputs = llm.generate(prompts, params)
    next_turn = outputs[1].prompt_token_ids + outputs[1].token_ids + [1, 2]
    for output in [*outputs, *llm.generate([next_turn], params)]:
        assert_right(checkpoint, output)
    assert {x.finish_reason for output in outputs for x in output.samples} == {"stop", "length"}
    assert llm.metrics().preemptions > before.preemptions
    return llm.metrics().prefix_hit_tokens - before.prefix_hit_tokens


def test_every_token_is_reported_however_it_was_computed(llm, checkpoint):
    assert check_a_crowded_batch(llm, checkpoint) > 100


@pytest.mark.integration
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (GLM4_MOE, {"tensor_parallel_size": 2}),
        (QWEN3_5_MOE, {}),
        (MIXTRAL, {"num_kvcache_blocks": 5}),
    ],
    ids=["sigmoid routing, tp 2", "recurrent layers", "only sliding layers"],
)
def test_other_models(tiny, model, settings):
    checkpoint = tiny(model[0], **model[1])
    with LLM(checkpoint.folder, **REPORTING | {"num_kvcache_blocks": 7} | settings) as llm:
        hits = check_a_crowded_batch(llm, checkpoint)
    assert (hits > 0) == (model is not MIXTRAL)


@pytest.mark.integration
@pytest.mark.cpu_defaults
def test_replicas_report_each_adapters_experts_through_an_update(checkpoint, tmp_path):
    """The adapter is on the shared experts too."""
    # From a pattern, PEFT would take the routed experts as well.
    targets = [name for name, _ in checkpoint.model.named_modules() if name.endswith("_proj")]
    adapter = save_adapter(checkpoint, tmp_path, target_modules=targets)
    assert any("shared_expert.down_proj" in name for name in adapter.factors())
    sizes = {"tensor_parallel_size": 2, "data_parallel_size": 2}
    references, choices = [adapter, checkpoint] * 2, ["live", None] * 2
    prompts = [prompt for prompt in random_prompts(37, 40) for _ in range(2)]
    with LLM(checkpoint.folder, enable_return_routed_experts=True, **WITH_LORA | sizes) as llm:
        llm.update_adapter("live", jax.tree.map(jnp.array, adapter.factors()), adapter.lora_config)
        params = SamplingParams(0, 9, ignore_eos=True)
        stream = llm.stream(prompts, params, lora_request=choices)
        deltas = [next(stream)]
        llm.update_weights(checkpoint.params(), kv="keep")
        deltas += stream
        assert {delta.weight_version for delta in deltas} == {0, 1}
        for index, (prompt, reference) in enumerate(zip(prompts, references, strict=True)):
            own = [delta for delta in deltas if delta.index == index]
            table = np.concatenate([delta.routed_experts for delta in own])
            tokens = prompt + reference.greedy(prompt, 8)
            np.testing.assert_array_equal(np.sort(table), chosen_experts(reference, tokens))
        for _ in range(2):  # The update has dropped the prefixes.
            outputs = llm.generate(prompts, params, lora_request=choices)
        for output, reference in zip(outputs, references, strict=True):
            assert output.num_cached_tokens == 32
            assert_right(reference, output)
        assert_each_follows(llm, choices, references)


def test_a_hit_on_the_pages_of_a_step_that_was_never_read(llm, checkpoint):
    [prompt] = random_prompts(60, seed=1)
    states = llm._inputs.process(Request(prompt, SamplingParams(max_tokens=2)))
    (collector := Collector(llm._client)).submit([states], background=False)
    llm._client.step()  # Reads the first chunk, while the second is in flight.
    llm._client.cancel(states)
    llm._client.step()
    assert [update.finish_reason for update in collector.ready()] == ["abort"]
    [output] = llm.generate([prompt], SamplingParams(max_tokens=2, seed=0))
    assert output.num_cached_tokens == 32
    assert_right(checkpoint, output)


def test_prompt_start_deltas_and_opting_out(llm, checkpoint):
    [prompt] = random_prompts(20, seed=2)
    for start in (0, 7, 19, 20):
        params = SamplingParams(max_tokens=8, seed=0, routed_experts_prompt_start=start)
        [output] = llm.generate([prompt], params)
        assert_right(checkpoint, output, start)
        assert output.outputs[0].routed_experts is output.routed_experts
        parts = [delta.routed_experts for delta in llm.stream([prompt], params)]
        assert len(parts) > 1
        np.testing.assert_array_equal(np.concatenate(parts), output.routed_experts)
    [output] = llm.generate([prompt], SamplingParams(max_tokens=2, return_routed_experts=False))
    assert output.routed_experts is None
    with pytest.raises(ValueError, match="routed_experts_prompt_start=21 is invalid"):
        llm.generate([prompt], SamplingParams(routed_experts_prompt_start=21))


def test_the_scorer_takes_the_table_as_it_comes(llm, checkpoint):
    [output] = llm.generate(random_prompts(9), SamplingParams(max_tokens=8, seed=0, logprobs=0))
    tokens, params = output.prompt_token_ids + output.token_ids, checkpoint.params()
    scores = token_logprobs(checkpoint.config, params, tokens, routed_experts=output.routed_experts)
    np.testing.assert_allclose(scores[8:], output.logprobs, atol=1e-4)


@pytest.mark.cpu_defaults
def test_refusals(tiny, checkpoint):
    with pytest.raises(ValueError, match="enable_return_routed_experts needs a mixture of experts"):
        LLM(tiny().folder, **REPORTING)
    with LLM(tiny().folder, **SMALL) as dense, pytest.raises(ValueError, match="model is dense"):
        dense.generate([[1]], SamplingParams(return_routed_experts=True))
    with LLM(checkpoint.folder, **SMALL) as silent:
        for field in ({"return_routed_experts": True}, {"routed_experts_prompt_start": 1}):
            with pytest.raises(ValueError, match="created with enable_return_routed_experts"):
                silent.generate([[1, 2]], SamplingParams(**field))


@pytest.mark.mosaic
@pytest.mark.parametrize("tp", [1, 2])
def test_reporting_lowers_for_cuda(tmp_path, monkeypatch, tp):
    shape = QWEN3_MOE[1] | {"model_type": "qwen3_moe", "hidden_size": 128, "num_experts": 32}
    settings = {"tensor_parallel_size": tp, "enable_return_routed_experts": True}
    programs = as_if_on_a_gpu(tmp_path, monkeypatch, shape, **settings).programs
    for key in (Key("decode", 8), Key("forward", 512)):
        lowered = programs.lower(key, "cuda")
        assert "choose_experts" in lowered.as_text()
        table = jax.tree.leaves(lowered.out_info)[-1]
        assert (len(table), *table.shape[-2:], table.dtype) == (key.size, 2, 2, np.int16)
