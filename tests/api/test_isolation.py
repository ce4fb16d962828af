"""One request, or one caller's mistake, must not hurt the others."""

import gc
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import Future
from queue import SimpleQueue

import jax
import pytest

from jaxmind import LLM, SamplingParams
from jaxmind.runtime.programs import Key
from jaxmind.text.transcript import Transcript
from tests.support.checkpoints import SMALL, random_prompts

PATIENCE = 120
GREEDY = SamplingParams(0, 10, ignore_eos=True)
LONG = SamplingParams(0, 100, ignore_eos=True)
PROMPTS = random_prompts(20, 3, 12, seed=4)
POISON = [9, 9, 9, 9, 9]


@pytest.fixture(scope="module")
def expected(tiny):
    return [tiny().greedy(prompt, 10) for prompt in PROMPTS]


@pytest.fixture
def own(tiny):
    with LLM(tiny().folder, **SMALL) as llm:
        yield llm


def in_background(llm, prompts, params=GREEDY):
    """Futures of their only deltas. They start together."""
    futures = [Future() for _ in prompts]
    llm.sleep()
    for prompt, future in zip(prompts, futures, strict=True):
        llm.submit(prompt, params, future.set_result)
    llm.wake()
    return futures


def tokens_of(futures):
    return [future.result(PATIENCE).token_ids for future in futures]


def fail_steps(llm, monkeypatch, is_doomed):
    """Such steps lose the pool, as a call does that fails after its arrays were donated."""
    core = llm._client.cores[0]
    execute = core.runner.execute

    def failing(step):
        if is_doomed([core.scheduler.seqs[i].request.prompt for i in step.seq_ids]):
            jax.tree.leaves(core.runner.caches)[0].delete()
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return execute(step)

    monkeypatch.setattr(core.runner, "execute", failing)


def test_a_listener_may_close_the_engine(own):
    closed, heard = Future(), SimpleQueue()
    own.add_request(PROMPTS[1], LONG)
    own.sleep()
    own.submit(PROMPTS[0], SamplingParams(0, 1), lambda _: closed.set_result(own.close()))
    own.submit(PROMPTS[2], LONG, heard.put)
    own.wake()
    closed.result(PATIENCE)
    assert heard.get(timeout=PATIENCE).finish_reason in ("abort", "length")
    assert not own.healthy


def test_a_listener_may_sleep_wake_update_and_generate(own, tiny, expected):
    result = Future()

    def listener(_):
        own.sleep()
        own.update_weights(tiny().params())
        own.wake()
        result.set_result(own.generate(PROMPTS, GREEDY))

    own.submit([1], SamplingParams(0, 1), listener)
    assert [output.token_ids for output in result.result(PATIENCE)] == expected


def test_a_listener_that_blocks_holds_up_no_step(own, expected):
    released = threading.Event()
    own.submit([1], GREEDY, lambda _: released.wait(PATIENCE), stream=True)
    assert [output.token_ids for output in own.generate(PROMPTS, GREEDY)] == expected
    released.set()


@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit])
def test_a_listener_that_raises_ends_only_its_own_request(own, expected, caplog, error):
    calls = []

    def listener(delta):
        calls.append(delta)
        raise error

    own.submit([1], LONG, listener, stream=True)
    assert tokens_of(in_background(own, PROMPTS * 3)) == expected * 3
    assert len(calls) == 1 and "A listener raised" in caplog.text
    assert own.healthy and own.metrics().total_seqs == 0


def test_text_is_handled_outside_the_engines_thread(talker, monkeypatch):
    threads, push = set(), Transcript.push

    def record(*arguments, **keywords):
        threads.add(threading.current_thread().name)
        push(*arguments, **keywords)

    monkeypatch.setattr(Transcript, "push", record)
    with LLM(talker, **SMALL) as llm:
        list(llm.stream(PROMPTS, SamplingParams(0, 4, stop="never")))
    assert threads == {"jaxmind-outputs"}


def test_batches_do_not_depend_on_the_speed_of_the_host(talker, monkeypatch):
    """In 16 bits they decide the rounding, and so whether a seeded call repeats."""
    prompts, push = random_prompts(*[3] * 70, seed=5), Transcript.push
    params = SamplingParams(max_tokens=8, seed=0, stop=list("abcdefghijklmnopqrstuvwxyz"))

    def batches(delay):
        seen = []
        with LLM(talker, **SMALL) as llm, monkeypatch.context() as patch:
            runner = llm._client.cores[0].runner
            execute = runner.execute
            patch.setattr(runner, "execute", lambda s: seen.append(s.slots.tolist()) or execute(s))
            patch.setattr(Transcript, "push", lambda *a, **k: time.sleep(delay) or push(*a, **k))
            assert {o.finish_reason for o in llm.generate(prompts, params)} == {"stop", "length"}
        return seen

    assert batches(0) == batches(1e-3)


def test_a_failed_step_ends_only_the_request_that_causes_it(own, expected, monkeypatch):
    fail_steps(own, monkeypatch, lambda prompts: POISON in prompts)
    for _ in range(2):
        first, poisoned, *rest = in_background(own, [PROMPTS[0], POISON, *PROMPTS[1:]])
        assert tokens_of([first, *rest]) == expected
        failure = poisoned.result(PATIENCE)
        assert (failure.finish_reason, failure.error_code) == ("error", "engine_error")
        assert "lower max_num_batched_tokens" in failure.error and own.healthy

    bystander = own.stream(PROMPTS[:1], GREEDY)
    tokens = next(bystander).token_ids
    with pytest.raises(MemoryError, match="lower max_num_batched_tokens"):
        own.generate([PROMPTS[1], POISON], GREEDY)
    assert tokens + [token for delta in bystander for token in delta.token_ids] == expected[0]

    own.add_request(POISON)
    request, finished = own.add_request(PROMPTS[2], GREEDY), []
    with pytest.raises(MemoryError):
        while not own.is_finished():
            finished += own.step()[0]
    while not own.is_finished():
        finished += own.step()[0]
    assert finished == [(request, expected[2])]


def test_a_step_that_fails_once_costs_nobody_a_token(own, expected, monkeypatch):
    failures = [True]
    fail_steps(own, monkeypatch, lambda prompts: len(prompts) == 3 and failures and failures.pop())
    assert tokens_of(in_background(own, PROMPTS)) == expected and not failures


def test_a_batch_that_always_fails_is_not_tried_for_ever(own, expected, monkeypatch):
    fail_steps(own, monkeypatch, lambda prompts: len(prompts) > 1)
    ends = [future.result(PATIENCE) for future in in_background(own, PROMPTS[1:])]
    assert [delta.error_code for delta in ends] == ["engine_error"] * 2
    assert own.generate(PROMPTS[:1], GREEDY)[0].token_ids == expected[0]


def test_a_device_that_cannot_be_reset_fails_every_request(own, monkeypatch):
    runner = own._client.cores[0].runner
    monkeypatch.setattr(runner, "execute", lambda _: 1 / 0)
    monkeypatch.setattr(runner, "reset", lambda: 1 / 0)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="loop has died"):
            own.generate(PROMPTS, GREEDY)
    assert not own.healthy


@pytest.mark.parametrize("setback", ["update", "sleep"])
def test_frequent_restarts_starve_no_request(own, tiny, setback):
    prompts, params = random_prompts(100, 90, seed=6), tiny().params()
    wanted = {own.add_request(p, SamplingParams(0, 3)): tiny().greedy(p, 3) for p in prompts}
    finished = []
    for step in range(1, 100):
        finished += own.step()[0]
        if own.is_finished():
            break
        if step % 4 == 0 and setback == "update":
            own.update_weights(params)
        elif step % 4 == 0:
            own.sleep()
            own.wake()
    assert dict(finished) == wanted


def test_updates_in_a_row_draw_no_token_between_them(own, tiny):
    stream = own.stream(PROMPTS[:1], GREEDY)
    next(stream)
    versions = [own.update_weights({name: x}) for name, x in list(tiny().params().items())[:3]]
    assert {version for delta in stream for version in delta.token_versions} == {versions[-1]}


def test_penalties_cost_no_more_in_a_longer_context(tiny):
    def work(max_model_len):
        settings = SMALL | {"max_model_len": max_model_len, "allow_long_max_model_len": True}
        settings |= {"kvcache_block_size": 1024, "num_kvcache_blocks": 64, "enforce_eager": True}
        with LLM(tiny().folder, **settings) as llm:
            program = llm._client.cores[0].runner.programs[Key("sample", 4)]
            return program.cost_analysis()["flops"], program.memory_analysis().temp_size_in_bytes

    assert work(65536) == work(1024)


def test_a_dropped_engine_frees_its_threads_and_memory(tiny):
    llm = LLM(tiny().folder, **SMALL)
    llm.generate(PROMPTS, GREEDY)
    llm.add_request(PROMPTS[0])
    [replica] = llm._client.replicas
    runner, threads = weakref.ref(replica.core.runner), [replica._thread, replica.outputs.thread]
    del llm, replica
    for thread in threads:
        thread.join(PATIENCE)
    gc.collect()
    assert runner() is None


FORKING = """
import os, sys
from jaxmind import LLM

settings = dict(max_model_len=16, enforce_eager=True)
llm = LLM(sys.argv[1], **settings)
if os.fork():
    os.wait()
    print(llm.healthy, llm.metrics().total_seqs)
else:
    calls = [llm.step, llm.metrics, llm.sleep, llm.close, lambda: LLM(sys.argv[1], **settings)]
    for call in [*calls, lambda: llm.generate([[1]]), lambda: llm.submit([1], None, print)]:
        try:
            call()
        except RuntimeError as error:
            print("use spawn" in str(error), flush=True)
    os._exit(0)
"""


@pytest.mark.integration
def test_a_forked_child_is_told_to_use_spawn(tiny):
    command = [sys.executable, "-c", FORKING, tiny().folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=True)
    assert done.stdout.split() == ["True"] * 8 + ["0"]
