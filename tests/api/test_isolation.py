"""One request, or one caller's mistake, must not hurt the others."""

import gc
import signal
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
from jaxmind.engine.collector import Collector
from jaxmind.request import Request
from jaxmind.runtime.programs import Key
from jaxmind.text.transcript import Transcript
from tests.support.checkpoints import SMALL, random_prompts
from tests.support.stepping import held_before_step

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
    released, waited = threading.Event(), Future()
    own.submit([1], SamplingParams(0, 1), lambda _: waited.set_result(released.wait(PATIENCE)))
    assert [output.token_ids for output in own.generate(PROMPTS, GREEDY)] == expected
    released.set()
    assert waited.result(PATIENCE)


def test_closing_from_a_signal_handler_during_a_pause_raises(own):
    previous = signal.signal(signal.SIGUSR1, lambda *_: own.close())

    def interrupt_the_pause():
        while not own._client._pausers:
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    try:
        with held_before_step(own, 1) as reached:
            own.submit([1], GREEDY, lambda _: None)
            assert reached.wait(PATIENCE)
            threading.Thread(target=interrupt_the_pause).start()
            with pytest.raises(RuntimeError, match="signal handler"):
                own.sleep()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert own.generate([[1]], GREEDY)[0].finish_reason == "length"


def test_a_cancel_that_overtakes_its_submission_still_counts(own):
    collector, states = Collector(own._client), own._inputs.process(Request([1], LONG))

    def groups():
        yield states
        own._client.cancel(states)

    collector.unfinished.update(states)
    own._client.submit(groups(), collector, background=False)
    assert [update.finish_reason for update in collector.wait()] == ["abort"]
    assert own.metrics().total_seqs == 0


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
    with pytest.raises(MemoryError, match="lower max_num_batched_tokens") as caught:
        own.generate([PROMPTS[1], POISON], GREEDY)
    assert caught.value.__cause__.__traceback__ is None  # Its frames would hold device arrays.
    assert tokens + [token for delta in bystander for token in delta.token_ids] == expected[0]

    own.add_request(POISON)
    request, finished = own.add_request(PROMPTS[2], GREEDY), []
    with pytest.raises(MemoryError):
        while not own.is_finished():
            finished += own.step()[0]
    while not own.is_finished():
        finished += own.step()[0]
    assert finished == [(request, expected[2])]


@pytest.mark.parametrize("count", [1, 3])
def test_a_step_that_fails_once_costs_nobody_a_token(own, expected, monkeypatch, count):
    failures = [True]
    fail_steps(own, monkeypatch, lambda rows: len(rows) == count and failures and failures.pop())
    assert tokens_of(in_background(own, PROMPTS[:count])) == expected[:count] and not failures


@pytest.mark.parametrize("position", [12, 27, 28, 29])
def test_a_failure_late_in_an_answer_is_traced_to_its_request(own, monkeypatch, position):
    scheduler = own._client.cores[0].scheduler

    def reaches_position(prompts):
        poisoned = [seq for seq in scheduler.running if seq.request.prompt == POISON]
        return POISON in prompts and scheduler.running.num_reserved[poisoned[0].slot] >= position

    fail_steps(own, monkeypatch, reaches_position)
    own.sleep()
    poisoned, bystander = Future(), Future()
    own.submit(POISON, SamplingParams(0, 26), poisoned.set_result)
    own.submit(PROMPTS[1], LONG, bystander.set_result)
    own.wake()
    assert [f.result(PATIENCE).finish_reason for f in (poisoned, bystander)] == ["error", "length"]


def test_a_batch_that_always_fails_is_not_tried_for_ever(own, expected, monkeypatch):
    fail_steps(own, monkeypatch, lambda prompts: len(prompts) > 1)
    long = SamplingParams(0, 60, ignore_eos=True)  # Or each would finish while it is tried alone.
    ends = [future.result(PATIENCE) for future in in_background(own, PROMPTS[1:], long)]
    assert [delta.error_code for delta in ends] == ["engine_error"] * 2
    assert own.generate(PROMPTS[:1], GREEDY)[0].token_ids == expected[0]


def test_a_bug_in_the_loop_leaves_no_caller_waiting(own, monkeypatch):
    scheduler = own._client.cores[0].scheduler
    update = scheduler.update
    # The failure comes after the scheduler has let go of a sequence.
    monkeypatch.setattr(scheduler, "update", lambda *step: update(*step) and 1 / 0)
    [future] = in_background(own, PROMPTS[1:2], SamplingParams(0, 1))
    assert "ZeroDivisionError" in future.result(PATIENCE).error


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


FORKING_AND_EXITING = """
import atexit, os, queue, sys

def report(call, words):
    try:
        call()
    except RuntimeError as error:
        print(words in str(error), flush=True)

atexit.register(lambda: report(lambda: llm.generate([[1]]), "closed"))  # Runs after the engine's.
from jaxmind import LLM, SamplingParams

settings = dict(max_model_len=200, enforce_eager=True)
llm = LLM(sys.argv[1], **settings)
if not os.fork():
    calls = [llm.step, llm.metrics, llm.sleep, llm.close, lambda: LLM(sys.argv[1], **settings)]
    for call in [*calls, lambda: llm.generate([[1]]), lambda: llm.submit([1], None, print)]:
        report(call, "use spawn")
    os._exit(0)
os.wait()
deltas = queue.Queue(1)  # The listener soon blocks, for good.
llm.submit([1], SamplingParams(n=8, max_tokens=199), deltas.put, stream=True)
print(bool(deltas.get()) and llm.healthy, flush=True)
"""


@pytest.mark.integration
def test_neither_a_fork_nor_the_exit_hangs(tiny):
    command = [sys.executable, "-c", FORKING_AND_EXITING, tiny().folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=True)
    assert done.stdout.split() == ["True"] * 9
