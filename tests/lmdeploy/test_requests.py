import asyncio
import gc
import queue
import re
import signal
import threading
import time
import weakref
from functools import partial

import jax
import numpy as np
import pytest

from jaxmind import Engine, GenerationConfig, SessionParam, State, Status
from jaxmind.runtime.programs import Programs
from tests.support.checkpoints import VOCAB, random_prompts
from tests.support.turbomind import (
    PATIENCE,
    held,
    later,
    run,
    runner,
    send,
    small,
    start,
    status,
)

[PROMPT, OTHER] = random_prompts(37, 5)


def test_only_the_tensors_are_required(engine, tiny):
    before = time.time() * 1e6
    output = engine.create_request().forward({"input_ids": np.array(PROMPT, np.int32)})
    assert output.wait(PATIENCE) == output.state == State(Status.FINISH, 128)
    assert output.tensors["output_ids"].tolist() == PROMPT + tiny().greedy(PROMPT, 128 - 37)
    assert output.tensors["sequence_length"].tolist() == [128]
    assert set(output.tensors) == {"output_ids", "sequence_length"}
    metrics = output.metrics
    assert before - 1 <= metrics.enqueue_time <= metrics.scheduled_time <= time.time() * 1e6
    assert engine.create_request().forward({}, enable_metrics=False).metrics is None


@pytest.mark.cpu_defaults
def test_plain_requests_run_no_program_for_outputs(tiny):
    with start(tiny().folder) as engine:
        run(engine, OTHER)
        assert {key.kind for key in runner(engine).programs.compiled} == {
            "forward",
            "sample",
            "decode_forward",
            "admit",
            "write_history",
            "write_page_table",
        }


@pytest.mark.parametrize(
    ("logits", "hidden"), [("all", "generation"), ("generation", "all"), (None, "all")]
)
def test_logits_and_hidden_states_equal_transformers(engine, tiny, logits, hidden):
    _, neighbour = send(engine, OTHER, 20)
    output = run(engine, PROMPT, 7, output_logits=logits, output_last_hidden_state=hidden)
    assert output.tokens == PROMPT + tiny().greedy(PROMPT, 7)
    first = {"all": 0, "generation": len(PROMPT) - 1}
    for name, extent, expected in (
        ("logits", logits, tiny().logits(output.tokens[:-1])),
        ("last_hidden_state", hidden, tiny().hidden(output.tokens[:-1])),
    ):
        assert (name in output.tensors) == bool(extent)
        if extent:
            np.testing.assert_allclose(output.tensors[name], expected[first[extent] :], atol=2e-4)
    neighbour.wait(PATIENCE)
    assert neighbour.tensors["output_ids"].tolist() == OTHER + tiny().greedy(OTHER, 20)


def test_outputs_survive_preemption_prefix_hits_and_long_chunks(tiny):
    prompts = random_prompts(150, 140, 150)
    config = {"session_len": 256, "max_prefill_token_num": 300, "cache_max_entry_count": 20}
    with start(tiny().folder, enable_prefix_caching=True, **config) as engine:
        run(engine, prompts[0], 1)
        outputs = [send(engine, prompt, 25, output_logits="all")[1] for prompt in prompts]
        for output in outputs:
            tokens = output.tensors["output_ids"][: output.wait(PATIENCE).seq_len].tolist()
            logits = output.tensors["logits"]
            np.testing.assert_allclose(logits, tiny().logits(tokens[:-1]), atol=3e-4)
        assert engine.get_schedule_metrics().preemptions


def test_arrays_that_a_step_hands_to_jax_never_change(engine, monkeypatch):
    """On a CPU, JAX may alias them."""
    handed, find = [], Programs.__getitem__

    def call(program, *arguments):
        leaves = jax.tree.leaves(arguments)
        handed.extend((x, x.copy()) for x in leaves if isinstance(x, np.ndarray))
        return program(*arguments)

    monkeypatch.setattr(Programs, "__getitem__", lambda *found: partial(call, find(*found)))
    run(engine, PROMPT, 20, bad_token_ids=[1])
    assert handed and all(np.array_equal(now, then) for now, then in handed)


def test_memory_follows_the_tokens_produced(engine, tiny):
    stop = tiny().greedy(PROMPT, 3)[-1]
    output = run(engine, PROMPT, None, output_logits="generation", stop_token_ids=[stop])
    assert output.tokens[-1] == stop
    assert output.tensors["logits"].shape == (3, VOCAB)
    assert output.tensors["logits"].base.size <= 2 * 3 * VOCAB


def test_logprobs_are_those_of_the_distribution_drawn_from(engine, tiny):
    sampling = {"do_sample": True, "temperature": 2.0, "top_k": 9, "random_seed": 1}
    output = run(engine, PROMPT, 12, stream=True, logprobs=2, **sampling)
    values, indexes, counts = (output.tensors[f"logprob_{n}"] for n in ("vals", "indexes", "nums"))
    assert values.shape == indexes.shape == (12, 1024)
    assert set(counts) == {2, 3}
    for row, logits in enumerate(tiny().logits(output.tokens[:-1])[36:] / 2):
        kept, token = np.argsort(-logits)[:9], output.tokens[37 + row]
        listed = list(dict.fromkeys([*kept[:2], token]))
        assert indexes[row, : counts[row]].tolist() == listed
        expected = logits[listed] - np.logaddexp.reduce(logits[kept])
        np.testing.assert_allclose(values[row, : counts[row]], expected, atol=1e-4)

    greedy = run(engine, PROMPT, 3, logprobs=5).tensors
    assert greedy["logprob_nums"].tolist() == [1] * 3
    assert greedy["logprob_vals"][:, 0].tolist() == [0] * 3


@pytest.mark.parametrize(
    ("tensors", "expected", "message"),
    [
        ({"input_ids": []}, Status.INVALID, "empty"),
        ({"input_ids": [[1, 2]]}, Status.INVALID, "flat list"),
        ({"input_ids": [1.5]}, Status.INVALID, "integer"),
        ({"input_ids": [1, [2]]}, Status.INVALID, "flat list"),
        ({"input_ids": "text"}, Status.INVALID, "flat list"),
        ({"input_ids": np.int32(1)}, Status.INVALID, "flat list"),
        ({"input_ids": [-1]}, Status.INVALID, "token id -1"),
        ({"input_ids": [VOCAB]}, Status.INVALID, "use 0 to 330"),
        ({"input_id": [1]}, Status.INVALID, "did you mean 'input_ids'"),
        ({}, Status.INVALID, "input_ids"),
        ([1, 2], Status.INVALID, "input_ids"),
        ({"input_ids": [1] * 129}, Status.TOO_LONG, "129 tokens.*128 tokens .session_len"),
        ({"input_ids": range(10**12)}, Status.TOO_LONG, "128 tokens"),
    ],
)
def test_bad_tensors_end_with_a_status_and_a_message(engine, tensors, expected, message):
    called = threading.Event()
    state = engine.create_request().forward(tensors, SessionParam(1), callback=called.set).wait(0)
    assert (state.status, state.seq_len) == (expected, 0)
    assert re.search(message, state.message)
    assert called.wait(PATIENCE)
    assert status(engine, [1], 1, later(1)) == Status.INVALID


def test_at_the_edge_of_the_context_one_token_is_still_generated(engine, tiny):
    for prompt in random_prompts(126, 127, 128):
        count = max(1, 128 - len(prompt))
        assert run(engine, prompt, 10).tokens == prompt + tiny().greedy(prompt, count)


def test_the_state_is_a_mailbox_of_one_slot(engine):
    calls = queue.Queue()
    with held(engine, after=6) as reached:
        _, output = send(
            engine, OTHER, 30, stream=True, callback=lambda: calls.put(threading.get_ident())
        )
        reached()
        assert calls.get(timeout=PATIENCE) != threading.get_ident()
        state = output.consume()
        assert (state.status, output.consume(), output.state) == (Status.OK, None, state)
        assert len(OTHER) + 1 < state.seq_len == output.tensors["sequence_length"][0]
        with pytest.raises(TimeoutError):
            output.wait(0)
    assert output.wait(PATIENCE).seq_len == 35
    engine.create_request().end(1, lambda _: calls.put("drained"))
    assert isinstance(calls.get(timeout=PATIENCE), int)  # Once for all the later states.
    assert calls.get(timeout=PATIENCE) == "drained"


def test_a_callback_that_blocks_or_raises_harms_nobody(engine, caplog):
    release, last = threading.Event(), threading.Event()
    run(engine, OTHER, callback=lambda: release.wait(PATIENCE))
    run(engine, OTHER, callback=lambda: 1 / 0)
    run(engine, OTHER, callback=last.set)
    release.set()
    assert last.wait(PATIENCE)
    assert "ZeroDivisionError" in caplog.text


def test_iterating_and_asyncio(engine, tiny):
    states = list(send(engine, OTHER, 20, stream=True)[1])
    assert [state.status for state in states] == [Status.OK] * (len(states) - 1) + [Status.FINISH]

    async def follow(prompt):
        _, output = send(engine, prompt, 9, stream=True)
        lengths = [state.seq_len async for state in output]
        assert lengths == sorted(set(lengths))
        return output.tensors["output_ids"][: (await output).seq_len].tolist()

    async def main():
        with held(engine):
            _, output = send(engine, OTHER)
            with pytest.raises(TimeoutError):  # The event loop runs on meanwhile.
                await asyncio.wait_for(output, 0.01)
        assert (await output).status == Status.FINISH
        return await asyncio.gather(*map(follow, prompts))

    prompts = random_prompts(3, 20, 7, 30, 9, 1)
    assert asyncio.run(main()) == [prompt + tiny().greedy(prompt, 9) for prompt in prompts]


def test_cancelling_queued_running_and_finished_requests(engine, tiny):
    with held(engine, after=4) as reached:
        running, output = send(engine, OTHER, 100, SessionParam(1))
        reached()
        queued, unstarted = send(engine, PROMPT, 5, SessionParam(2))
        queued.cancel()
        running.cancel()
    assert unstarted.wait(PATIENCE) == State(Status.CANCEL, 0)
    assert unstarted.metrics.scheduled_time == 0
    assert status(engine, [1], 1, later(2)) == Status.INVALID

    state = output.wait(PATIENCE)
    assert state.status == Status.CANCEL and len(OTHER) < state.seq_len < 100
    history = [*OTHER, *tiny().greedy(OTHER, state.seq_len - len(OTHER)), 7]
    request, output = send(engine, [7], 4, later(1))
    output.wait(PATIENCE)
    request.cancel()
    assert output.tensors["output_ids"].tolist() == history + tiny().greedy(history, 4)
    assert output.state.status == Status.FINISH


def test_requests_wait_for_start_and_close_cancels_them(tiny, caplog):
    engine = Engine(tiny().folder, small())
    requests, outputs = zip(*(send(engine, [i, 1], 100) for i in range(7)), strict=True)
    requests[0].cancel()
    assert outputs[0].wait(PATIENCE) == State(Status.CANCEL, 0)
    assert [output.state for output in outputs[1:]] == [None] * 6
    with pytest.raises(TimeoutError):
        outputs[1].wait(0)
    assert "call engine.start()" in caplog.text
    with held(engine) as reached:
        engine.start()
        reached()
        metrics = engine.get_schedule_metrics()  # A stalled step does not stall this.
        assert (metrics.total_seqs, metrics.active_seqs, metrics.queued_requests) == (4, 4, 2)
        assert (metrics.active_blocks, metrics.free_blocks) == (4, 28)
        closer = threading.Thread(target=engine.close)
        closer.start()
    closer.join()
    assert {output.wait(0).status for output in outputs[5:]} == {Status.CANCEL}
    for call in (engine.start, engine.create_request, lambda: requests[0].forward({})):
        with pytest.raises(RuntimeError, match="closed"):
            call()
    engine.close()


def test_if_the_loop_dies_every_waiter_gets_an_error(tiny, monkeypatch):
    with Engine(tiny().folder, small()) as engine:
        monkeypatch.setattr(runner(engine), "_forward", lambda *_: 1 / 0)
        monkeypatch.setattr(runner(engine), "reset", lambda: 1 / 0)
        with held(engine) as reached:
            outputs = [send(engine, OTHER, 5, SessionParam(i))[1] for i in range(9)]
            reached()
        states = [output.wait(PATIENCE) for output in outputs]
        states.append(send(engine, OTHER)[1].wait(PATIENCE))
        assert all(s.status == Status.FAIL and "ZeroDivisionError" in s.message for s in states)
        assert engine.get_schedule_metrics().free_blocks == 32


def test_a_dropped_engine_finishes_its_requests_and_then_goes(tiny):
    threads = set(threading.enumerate())
    engine = start(tiny().folder)
    gone, (_, output) = weakref.ref(runner(engine)), send(engine, OTHER)
    del engine, _
    assert output.wait(PATIENCE).status == Status.FINISH
    for thread in set(threading.enumerate()) - threads:
        if thread.name.startswith("jaxmind"):
            thread.join(PATIENCE)
    gc.collect()
    assert gone() is None


def test_wrong_arguments_raise(engine):
    request = engine.create_request()
    with pytest.raises(ValueError, match=r"use jaxmind\.GenerationConfig"):
        request.forward({"input_ids": [1]}, gen_config={"max_new_tokens": 1})
    with pytest.raises(ValueError, match=r"use jaxmind\.SessionParam"):
        request.forward({"input_ids": [1]}, 1, GenerationConfig())
    for callback in (True, asyncio.sleep):
        with pytest.raises(ValueError, match="use a plain function"):
            request.forward({"input_ids": [1]}, callback=callback)
    for session_id in ([1], SessionParam(1)):
        with pytest.raises(ValueError, match="use a SessionParam's id"):
            request.end(session_id)


def test_ctrl_c_inside_forward_frees_the_session(engine, monkeypatch):
    begin_turn, states, ended = engine.dispatcher.begin_turn, [], threading.Event()

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        states.append(begin_turn(*arguments))
        return states[0]

    with held(engine), monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine.dispatcher, "begin_turn", interrupted)
        send(engine, OTHER, 100, SessionParam(1), callback=ended.set)
    assert ended.wait(PATIENCE) and states[0].finish_reason == "abort"
    assert status(engine, OTHER, 1, SessionParam(1)) == Status.FINISH


def test_set_grammar_holds_for_one_forward(pipe, engine):
    def regex(pattern):
        return {"type": "regex_schema", "regex_schema": pattern}

    config = GenerationConfig(max_new_tokens=9, ignore_eos=True, response_format=regex("x"))
    request = pipe.engine.create_request()

    def reply():
        output = request.forward({"input_ids": [1]}, gen_config=config)
        state = output.wait(PATIENCE)
        text = pipe.tokenizer.decode(output.tensors["output_ids"][1 : state.seq_len])
        return state.status, text or state.message

    request.set_grammar(regex("yes"))
    assert [reply(), reply()] == [(Status.FINISH, "yes"), (Status.FINISH, "x")]
    for bad, cause in ((regex("["), "unclosed"), ({"type": "xml"}, "'xml'"), ("a", "a dict")):
        request.set_grammar(bad)
        status, message = reply()
        assert status == Status.INVALID and cause in message
    untokenized = send(engine, [1], response_format=regex("a"))[1].wait(0)
    assert "response_format needs a tokenizer" in untokenized.message
