"""Two processes with two devices each give the results of one process, and neither ever hangs."""

import json
import os
import signal
from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxmind import LLM, SamplingParams
from jaxmind.api.leading import FollowingLLM, LeadingLLM
from tests.support.checkpoints import QWEN3_5, QWEN3_MOE, SMALL, random_prompts
from tests.support.processes import calling, results_of
from tests.support.speculation import ALWAYS

pytestmark = pytest.mark.integration

PROMPTS = random_prompts(30, 14, 15, 9)
TIGHT = SMALL | {"num_kvcache_blocks": 4}
GRAMMAR = {"type": "regex_schema", "regex_schema": "[a-z]{4,9}"}
NORM = "model.layers.0.input_layernorm.weight"
LAYOUTS = {
    "dense": {"tensor_parallel_size": 4, "decode_burst": 3},
    # Each replica has a device in each process, and each process leads one.
    "experts": {
        "tensor_parallel_size": 2,
        "data_parallel_size": 2,
        "devices": [0, 2, 3, 1],
        "speculative_config": ALWAYS,
    },
    "hybrid": {"tensor_parallel_size": 2, "data_parallel_size": 2},
}
OPTIONS = {
    "dense": {"hidden_layers": [1]},
    "experts": {"enable_return_routed_experts": True, "enable_expert_parallel": True},
    "hybrid": {},
}


def work(llm, folder, kind):
    """Returns what must be equal, and what must be close."""
    unseeded = SamplingParams(1.0, 20, n=2, logprobs=0)
    outputs = llm.generate(PROMPTS, unseeded)
    llm.update_weights({NORM: load_file(f"{folder}/model.safetensors")[NORM][::-1]})
    llm.sleep()
    llm.wake()
    outputs += llm.generate(PROMPTS[:2], replace(unseeded, max_tokens=3))
    close = []
    if kind == "dense":
        special = [
            replace(unseeded, response_format=GRAMMAR, repetition_penalty=1.5),
            replace(
                unseeded, max_tokens=9, stop=list("abcdefgh"), prompt_logprobs=1, hidden_states=True
            ),
        ]
        outputs += llm.chat([[{"role": "user", "content": "Hi"}]] * 2, special)
        close += [*outputs[-1].prompt_logprobs, *outputs[-1].hidden_states[1].ravel().tolist()]
        close += [score.logprob for score in llm.score(PROMPTS[0], PROMPTS[1:3])]
    samples = [sample for output in outputs for sample in output.samples]
    equal = [[s.token_ids, s.text, s.token_versions, s.stop_reason] for s in samples]
    if kind == "experts":
        equal += [sample.routed_experts.tolist() for sample in samples]
    streamed = llm.stream(PROMPTS[:1], SamplingParams(0, 5))
    equal.append([token for delta in streamed for token in delta.token_ids])
    next(llm.stream(PROMPTS * 17, SamplingParams(0, 30)))  # The rest is cancelled.
    return equal, close + [value for sample in samples for value in sample.logprobs]


def error_of(call):
    with pytest.raises((ValueError, RuntimeError)) as caught:
        call()
    return str(caught.value)


def mistakes(llm, folder):
    odd = jax.process_index()
    errors = [
        error_of(lambda: llm.generate([[1, 2 + odd]])),
        error_of(lambda: llm.generate([[1]] * (1 + odd))),
        error_of(lambda: llm.generate([[1]], SamplingParams(top_k=1 + odd))),
        error_of(llm.sleep if odd else llm.reset_prefix_cache),
        error_of(lambda: llm.update_weights(iter([]))),
        error_of(lambda: llm.add_request([1])),
        error_of(lambda: LLM(folder, tensor_parallel_size=4, max_num_seqs=2 + odd)),
        error_of(lambda: LLM(folder + "/missing" * odd, tensor_parallel_size=4)),
        error_of(lambda: LLM(folder, tensor_parallel_size=3)),
        error_of(lambda: llm.generate([[1]], SamplingParams(n=1 + odd))),
    ]
    assert llm.healthy and llm.generate([[1]], SamplingParams(0, 2))[0].finish_reason
    errors.append(error_of(lambda: llm.generate([[1]])) if odd else llm.close())
    return errors


def close_asleep(llm):
    """With an open request, which runs in only one of the processes."""
    heard = []
    llm.sleep(0)
    llm.submit([1], None, heard.append)
    refusal = error_of(lambda: llm.sleep(0, "wait"))
    llm.close()
    return refusal, [delta.finish_reason for delta in heard]


def lead_or_follow(folder, adapter):
    settings = SMALL | {"tensor_parallel_size": jax.device_count(), "enable_lora": True}
    if jax.process_index():
        return FollowingLLM(folder, **settings).follow()
    with LeadingLLM(folder, lambda: True, **settings) as llm:
        refusal = error_of(llm.sleep)
        llm.update_adapter(None, adapter)
        return refusal, llm.adapter_version(), llm.healthy


def in_each_process(folders, plain, adapter):
    results = {}
    for kind, folder in folders.items():
        with LLM(folder, **TIGHT, **LAYOUTS[kind], **OPTIONS[kind]) as llm:
            results[kind] = work(llm, folder, kind), llm._inputs._config.seed
            assert llm.metrics().preemptions > 0
            assert (llm.metrics().draft_tokens > 0) == ("speculative_config" in LAYOUTS[kind])
            if kind == "dense":
                results["errors"] = mistakes(llm, folder)
            elif kind == "hybrid":
                results["asleep"] = close_asleep(llm)
    with LLM(plain, **SMALL) as local:  # Each process has its own, for other prompts.
        [output] = local.generate([PROMPTS[jax.process_index()]], SamplingParams(0, 4))
    return results | {"local": output.token_ids, "led": lead_or_follow(plain, adapter)}


@pytest.fixture(scope="module")
def folders(tiny, talker):
    moe, hybrid = (tiny(family, **config).folder for family, config in (QWEN3_MOE, QWEN3_5))
    return {"dense": str(talker), "experts": str(moe), "hybrid": str(hybrid)}


@pytest.fixture(scope="module")
def results(folders, tiny, adapters, tmp_path_factory):
    logs = tmp_path_factory.mktemp("processes")
    return results_of(in_each_process, logs, folders, tiny().folder, adapters[0].folder)


@pytest.mark.cpu_defaults
@pytest.mark.parametrize("kind", LAYOUTS)
def test_every_process_gets_the_results_of_one(results, folders, kind):
    assert results[0][kind] == results[1][kind]
    (equal, close), drawn_seed = results[0][kind]
    with LLM(folders[kind], **SMALL, **OPTIONS[kind], seed=drawn_seed) as llm:
        expected_equal, expected_close = json.loads(json.dumps(work(llm, folders[kind], kind)))
    assert equal == expected_equal
    np.testing.assert_allclose(close, expected_close, atol=1e-4)


def test_each_process_can_have_an_engine_of_its_own(results, tiny):
    assert [each["local"] for each in results] == [tiny().greedy(p, 4) for p in PROMPTS[:2]]


def test_processes_that_differ_are_told_so(results):
    first, second = (each["errors"] for each in results)
    expected = [
        "processes 0 and 1 differ in prompts, in a batch of requests: every process must make",
        "differ in prompts (1 and 2), in generate()",
        "differ in sampling_params",
        "process 0 is in reset_prefix_cache(), and process 1 in sleep()",
        "params is empty",
        "add_request and step run within one process",
        "differ in max_num_seqs",
        "missing",
        "use at most those of this process, or all 4",
        "differ in the number of samples (1 and 2)",
    ]
    for part, *messages in zip(expected, first, second, strict=False):
        assert all(part in message for message in messages), messages
    assert "process 1 has failed to start" in first[7]
    assert "process 0 is in close()" in second[-1]


def test_an_open_request_ends_alike_in_every_process(results):
    for refusal, finishes in (each["asleep"] for each in results):
        assert "no request can finish" in refusal and finishes == ["abort"]


def test_a_leading_process_shares_a_call_that_pauses_or_refuses_it(results):
    refusal, adapter_version, healthy = results[0]["led"]
    assert "would not make this call" in refusal and adapter_version and healthy


def until_killed(folder, layout):
    llm = LLM(folder, **SMALL, **layout)
    for _ in llm.stream([[1], [2], [3], [4]], SamplingParams(max_tokens=100)):
        if jax.process_index():
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    "layout", [{"tensor_parallel_size": 2}, {"data_parallel_size": 2}], ids=str
)
def test_when_one_is_killed_the_other_ends_with_an_error(tiny, tmp_path, layout):
    with calling(until_killed, tmp_path, tiny().folder, layout, devices=1) as (survivor, victim):
        assert victim.wait(500) == -signal.SIGKILL
        assert survivor.wait(120) != 0
    assert "heartbeat" in (tmp_path / "0.log").read_text()
