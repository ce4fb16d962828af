import gc
import logging
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxmind import LLM, SamplingParams
from jaxmind.engine.request_state import RequestState
from tests.support.checkpoints import SMALL, VOCAB, random_prompts
from tests.support.stepping import held_before_step

GREEDY = SamplingParams(0, 10, ignore_eos=True)
PROMPTS = random_prompts(20, 3, 33, 12, 18, 7, seed=9)


@pytest.fixture(scope="module")
def expected(tiny):
    return [
        tiny().greedy(prompt, 10, suppress_tokens=list(range(260, VOCAB))) for prompt in PROMPTS
    ]


def ids(outputs):
    return [output.token_ids for output in outputs]


def test_import_is_light():
    probe = (
        "import sys, jaxmind; assert 'jax' not in sys.modules; jaxmind.LLM;"
        "import jax._src.xla_bridge as x;"
        "assert not x.backends_are_initialized() and 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", probe], check=False).returncode == 0


def test_prompts_of_every_form(llm):
    tokens = llm.tokenizer.encode("Hello")
    outputs = llm.generate(
        ["Hello", tokens, tuple(tokens), np.array(tokens), jnp.array(tokens)], GREEDY
    )
    outputs += (
        llm.generate("Hello", GREEDY)
        + llm.generate(tokens, GREEDY)
        + llm.generate(iter(["Hello"]), GREEDY)
    )
    assert outputs == [outputs[0]] * 8
    assert outputs[0]["prompt_token_ids"] == tokens
    assert outputs[0]["text"] == llm.tokenizer.decode(
        outputs[0]["token_ids"], skip_special_tokens=True
    )
    assert llm.generate([]) == []


def test_more_prompts_than_one_intake_keep_their_order(llm, expected):
    assert (
        ids(llm.generate(PROMPTS * 50, SamplingParams(0, 2, True)))
        == [e[:2] for e in expected] * 50
    )


def test_chat_has_one_bos_and_exactly_the_template(llm):
    asked = [{"role": "user", "content": "{{ hi }}"}]
    parts = [{"role": "user", "content": [{"type": "text", "text": "{{ hi }}"}]}]
    [one], several = llm.chat(asked, GREEDY), llm.chat([asked, parts], GREEDY)
    assert llm.tokenizer.decode(one.prompt_token_ids) == "<s>[user]{{ hi }}\n[assistant]\n\n"
    assert several == [one, one]
    [other] = llm.chat(asked, GREEDY, chat_template_kwargs={"speaker": "parrot"})
    assert llm.tokenizer.decode(other.prompt_token_ids).endswith("[parrot]\n\n")


@pytest.mark.parametrize(
    "messages",
    ["hi", [[]], ["hi"], [{"role": "user"}], [{"role": "user", "content": [{"type": "image"}]}]],
)
def test_bad_conversations(llm, messages):
    with pytest.raises(ValueError, match=r"conversation|message"):
        llm.chat(messages)


def test_deltas_add_up_to_the_output_even_under_preemption(cramped_llm):
    params = SamplingParams(1, 30, True, n=2, seed=0, logprobs=1, prompt_logprobs=0)
    deltas = list(cramped_llm.stream(PROMPTS, params))
    for index, output in enumerate(cramped_llm.generate(PROMPTS, params)):
        [scores] = [d.prompt_logprobs for d in deltas if d.index == index and d.prompt_logprobs]
        assert scores == pytest.approx(output.prompt_logprobs, abs=1e-4)
        for sample, whole in enumerate(output.samples):
            own = [d for d in deltas if (d.index, d.sample) == (index, sample)]
            assert [d.finish_reason for d in own] == [None] * 29 + ["length"]
            assert "".join(d.text for d in own) == whole.text
            assert [t for d in own for t in d.token_ids] == whole.token_ids
            assert [p for d in own for p in d.logprobs] == pytest.approx(whole.logprobs, abs=1e-4)


def test_abandoned_streams_return_everything(llm, expected):
    for _ in range(300):
        for _ in llm.stream(PROMPTS[1:], SamplingParams(max_tokens=90)):
            break
    gc.collect()
    assert llm.metrics().active_blocks == 0
    assert ids(llm.generate(PROMPTS, GREEDY)) == expected


def test_stepping_by_hand_beside_generate(llm, expected):
    [prompt] = random_prompts(5, seed=123)
    llm.add_request(prompt, SamplingParams(0, 4, True))
    assert [llm.step()[1], llm.step()[1], llm.is_finished()] == [5, -3, True]

    requests = [llm.add_request(prompt, GREEDY) for prompt in PROMPTS[:3]]
    assert ids(llm.generate(PROMPTS[3:], GREEDY)) == expected[3:]
    finished = {}
    while not llm.is_finished():
        finished.update(llm.step()[0])
    assert [finished[request] for request in requests] == expected[:3]
    assert llm.step() == ([], 0)


def test_threads_get_their_own_results(llm, expected):
    with ThreadPoolExecutor(6) as threads:
        results = list(
            threads.map(lambda i: ids(llm.generate(PROMPTS[i % 6 :], GREEDY)), range(18))
        )
    assert results == [expected[i % 6 :] for i in range(18)]


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ([], {}, "prompt 300 is empty"),
        ([-1], {}, "token id -1"),
        ([VOCAB], {}, "use 0 to 330"),
        ([2**70], {}, "integer token ids"),
        ([1.5], {}, "integer token ids"),
        ([[1], [2, 3]], {}, "flat list"),
        (None, {}, "not None"),
        (b"bytes", {}, "must be a string"),
        ([1] * 128, {}, "128 tokens.*max_model_len"),
        pytest.param("x" * 10**7, {}, "10000000 characters", id="huge"),
        pytest.param("\ud83d", {}, "not valid Unicode", id="surrogate"),
        ([1], {"stop_token_ids": [VOCAB]}, "stop_token_ids has token id 331"),
        ([1], {"logit_bias": {VOCAB: 1}}, "logit_bias has token id 331"),
        ([1], {"bad_words": ["abcdefghijklmnopqrstuvwxyz"]}, "limit is 256 of 16"),
    ],
)
def test_a_bad_request_leaves_nothing_behind(llm, expected, prompt, params, message):
    with pytest.raises(ValueError, match=message):
        llm.generate([[1, 2]] * 300 + [prompt], SamplingParams(**params))
    assert ids(llm.generate(PROMPTS[:1], GREEDY)) == expected[:1]


def test_mismatched_parameters(llm):
    with pytest.raises(ValueError, match="2 sampling_params for 1 prompts"):
        llm.generate(["a"], [GREEDY, GREEDY])
    with pytest.raises(ValueError, match=r"jaxmind\.SamplingParams"):
        llm.generate(["a"], {"temperature": 0})


def test_the_edge_of_the_context(llm):
    [last], [open_ended] = (
        llm.generate([[1] * 127], GREEDY),
        llm.generate([[1] * 100], SamplingParams(0, None, True)),
    )
    assert (len(last.token_ids), last.finish_reason, len(open_ended.token_ids)) == (1, "length", 28)


def test_a_small_pool_caps_the_context(talker, cramped_llm, caplog):
    [output] = cramped_llm.generate([[1] * 60], SamplingParams(0, 100, True))
    assert (len(output.token_ids), output.finish_reason) == (20, "length")
    with pytest.raises(ValueError, match=r"80 tokens \(what the KV pool holds"):
        cramped_llm.generate([[1] * 100])
    with caplog.at_level(logging.WARNING):
        assert LLM(talker, num_kvcache_blocks=9).max_model_len == 256
    assert "Capping max_model_len from 4096 to 256" in caplog.text


@pytest.fixture
def no_garbage_collection():
    """Python drops a Ctrl-C that lands in one of the collector's callbacks."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_garbage_collection")
def test_ctrl_c_during_a_step_loses_nothing(llm, expected, monkeypatch):
    request, append = llm.add_request(PROMPTS[0], GREEDY), RequestState.append

    def interrupted(*arguments):
        RequestState.append = append
        append(*arguments)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setattr(RequestState, "append", interrupted)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPTS[1:], GREEDY)
    finished = []
    while not llm.is_finished():
        finished += llm.step()[0]
    assert finished == [(request, expected[0])]


def test_a_tokenizer_that_raises_fails_one_request(llm, expected, monkeypatch):
    tokenizer = llm._inputs.tokenizer
    decode = tokenizer.decode
    monkeypatch.setattr(
        tokenizer, "decode", lambda ids: 1 / 0 if ids[-2:] == [3, 3] else decode(ids)
    )
    bad, good = llm.generate(PROMPTS[:2], [SamplingParams(0, 4, logit_bias={3: 100}), GREEDY])
    assert (bad.finish_reason, good.token_ids) == ("error", expected[1])


def test_numpy_scalars_do_not_overflow(llm):
    [output] = llm.generate([[1] * 30], SamplingParams(np.float32(0), np.int8(100), True))
    assert len(output.token_ids) == 98


@pytest.mark.optimised
def test_nan_fails_its_own_request_and_no_later_owner_of_its_pages(tiny, tmp_path, caplog):
    folder = tiny().copy(tmp_path)
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][0] = np.nan
    save_file(weights, folder / "model.safetensors")
    llm = LLM(folder, **SMALL)
    good = [[7] * 20, [8, 9]]
    for _ in range(2):
        bad, *others = llm.generate([[6] * 16 + [0] * 100, *good], GREEDY)
        assert (bad.finish_reason, bad.token_ids) == ("error", [])
        assert "not finite" in bad.error
        assert ids(others) == [tiny().greedy(prompt, 10) for prompt in good]
        good = [[6] * 17, [5]]
    llm.add_request([0, 1])
    assert llm.step()[0] == [(0, [])]
    assert "Request 0 failed" in caplog.text


def test_without_a_tokenizer_only_ids_are_served(tiny):
    with LLM(tiny().folder, **SMALL) as llm:
        assert llm.tokenizer is None
        for call in (
            lambda: llm.generate("hi"),
            lambda: llm.generate([[1]], SamplingParams(stop="a")),
        ):
            with pytest.raises(ValueError, match="needs a tokenizer"):
                call()
        caches = llm._client.cores[0].runner.caches
    assert all(cache.is_deleted() for cache in caches)
    llm.close()
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate([[1]])


def test_submitted_prompts_run_in_the_background_until_cancelled(tiny):
    heard, prompts = SimpleQueue(), random_prompts(9, 5)
    with LLM(tiny().folder, **SMALL) as llm:
        llm.submit(prompts[0], SamplingParams(0, 4), heard.put)
        whole = heard.get(timeout=120)
        assert (whole.token_ids, whole.finish_reason) == (tiny().greedy(prompts[0], 4), "length")

        with held_before_step(llm, 3) as reached:
            cancel = llm.submit(prompts[1], SamplingParams(0, 100), heard.put, stream=True)
            assert reached.wait(120)
            cancel()
        assert [heard.get(timeout=120).finish_reason for _ in range(4)] == [None] * 3 + ["abort"]
        assert llm.metrics().active_blocks == 0
