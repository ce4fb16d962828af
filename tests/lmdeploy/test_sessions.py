import queue

import numpy as np
import pytest

from jaxmind import SessionParam, Status
from tests.support.checkpoints import random_prompts
from tests.support.turbomind import PATIENCE, held, later, run, send, status, steps_of

FIRST, SECOND, THIRD = random_prompts(21, 9, 5, seed=3)


@pytest.mark.parametrize("step", [0, 7, 16, 27, 32, 35, 42])
def test_three_turns_with_a_rewind_equal_transformers(engine, tiny, step):
    history = []
    for turn, session in ((FIRST, SessionParam(1)), (SECOND, later(1)), (THIRD, later(1, step))):
        history = history if session.step < 0 else history[: session.step]
        with steps_of(engine) as steps:
            output = run(engine, turn, 6, session, output_logits="all")
        prompt = history + turn
        assert output.tokens == prompt + tiny().greedy(prompt, 6)
        expected = tiny().logits(output.tokens[:-1])[len(history) :]
        np.testing.assert_allclose(output.tensors["logits"], expected, atol=2e-4)
        # Only a turn's last sample has no KV yet.
        first_computed = len(history) - (len(history) == 42 or turn is SECOND)
        assert steps[0][0][0] == output.metrics.cached_tokens == first_computed
        history = output.tokens


@pytest.mark.parametrize("count", [10, 11, 12])
def test_turns_that_end_around_a_block_boundary(engine, tiny, count):
    history = run(engine, FIRST, count, SessionParam(1)).tokens
    assert run(engine, [], 5, later(1, 1000)).tokens == history + tiny().greedy(history, 5)


def test_the_history_is_penalised_and_kill_flag_is_not_read(engine, tiny):
    history = run(engine, FIRST, 6, SessionParam(1, kill_flag=True)).tokens
    output = run(engine, SECOND, 30, later(1), do_sample=True, top_k=1, repetition_penalty=9)
    expected = tiny().greedy(history + SECOND, 30, repetition_penalty=9.0)
    assert output.tokens == history + SECOND + expected


def test_a_stop_token_stays_in_the_history_and_the_surplus_does_not(engine, tiny):
    reply = tiny().greedy(FIRST, 3)
    assert (
        run(engine, FIRST, 50, SessionParam(1), stop_token_ids=reply[-1:]).tokens == FIRST + reply
    )
    prompt = FIRST + reply + SECOND
    assert run(engine, SECOND, 5, later(1)).tokens == prompt + tiny().greedy(prompt, 5)


@pytest.mark.parametrize(("crowd", "survivors"), [([8, 8, 8, 7], 16), ([8, 8, 8, 8], 0)])
def test_after_eviction_the_lost_tail_is_recomputed(engine, tiny, crowd, survivors):
    history = run(engine, FIRST, 20, SessionParam(1)).tokens
    for i, prompt in enumerate(random_prompts(*(16 * pages for pages in crowd))):
        run(engine, prompt, 1, SessionParam(f"crowd {i}"))
    output = run(engine, SECOND, 6, later(1))
    assert output.tokens == history + SECOND + tiny().greedy(history + SECOND, 6)
    assert output.metrics.cached_tokens == survivors
    assert {engine.create_request().end(f"crowd {i}") for i in range(4)} == {Status.OK}


def test_start_replaces_and_end_frees(engine, tiny):
    run(engine, FIRST, 20, SessionParam(1))
    metrics = engine.get_schedule_metrics()
    assert (metrics.total_seqs, metrics.active_seqs, metrics.waiting_seqs) == (1, 0, 1)
    assert (metrics.active_blocks, metrics.cached_blocks) == (0, 3)
    assert run(engine, SECOND, 2, SessionParam(1, 5)).tokens == SECOND + tiny().greedy(SECOND, 2)
    assert engine.get_schedule_metrics().cached_blocks == 1
    assert len(run(engine, THIRD, 2, later(1, end=True)).tokens) == 18
    assert engine.get_schedule_metrics().free_blocks == 32
    assert status(engine, THIRD, 2, later(1)) == Status.INVALID


def test_a_busy_session_refuses_requests_and_its_end(engine, tiny):
    request, results = engine.create_request(), queue.Queue()
    with held(engine):
        _, output = send(engine, FIRST, 4, SessionParam(1))
        for session in (SessionParam(1), later(1)):
            assert status(engine, SECOND, 4, session) == Status.CONFLICT
        request.end(1, results.put)
    output.wait(PATIENCE)
    assert output.tensors["output_ids"].tolist() == FIRST + tiny().greedy(FIRST, 4)
    request.end(1, results.put)
    request.end(session_id=1, callback=results.put)
    assert [results.get(timeout=PATIENCE) for _ in range(3)] == [2, 0, 1]


def test_a_cancelled_turn_ends_its_session_only_with_end_flag(engine):
    run(engine, FIRST, 2, SessionParam(1))
    for end, afterwards in ((False, Status.FINISH), (True, Status.INVALID)):
        with held(engine) as reached:
            request, output = send(engine, SECOND, 50, later(1, end=end))
            reached()
            request.cancel()
        assert output.wait(PATIENCE).status == Status.CANCEL
        assert status(engine, THIRD, 1, later(1)) == afterwards


def test_a_refused_or_failed_turn_loses_nothing(engine, tiny):
    history = run(engine, FIRST, 6, SessionParam(1)).tokens
    assert status(engine, [1] * 119, 1, later(1, 10, end=True)) == Status.TOO_LONG
    assert status(engine, [-1], 1, SessionParam(1)) == Status.INVALID
    assert status(engine, [1], 1, later(1, 3), bad_token_ids=list(range(331))) == Status.FAIL
    output = run(engine, SECOND, 200, later(1))
    assert output.tokens == history + SECOND + tiny().greedy(history + SECOND, 128 - 36)
    assert output.metrics.cached_tokens == 26


def test_the_first_turns_seed_carries_on_and_never_repeats(engine):
    def chat(seed):
        sampling = {"do_sample": True, "temperature": 2.0}
        run(engine, FIRST, 4, SessionParam(1), random_seed=seed, **sampling)
        return [run(engine, SECOND, 8, later(1, 25), **sampling).tokens for _ in range(2)]

    second, again = chat(5)
    assert second != again
    assert chat(5) == [second, again] != chat(None)


def test_sessions_that_began_on_different_streams_stay_apart(engine):
    def chat(stream):
        sampling = {"do_sample": True, "temperature": 2.0}
        first = run(
            engine, FIRST, 4, SessionParam(1), random_seed=5, seed_stream=stream, **sampling
        )
        # Back to the prompt, so that only the seeds can tell the sessions apart.
        return first.tokens, run(engine, SECOND, 8, later(1, len(FIRST)), **sampling).tokens

    for one, other in zip(chat(0), chat(1), strict=True):
        assert one != other


def test_a_rewind_never_writes_into_pages_that_others_share(caching_engine, tiny):
    [prompt] = random_prompts(40)
    expected = run(caching_engine, prompt, 5, SessionParam(1)).tokens
    assert run(caching_engine, prompt, 5, SessionParam(2)).metrics.cached_tokens == 32
    rewound = run(caching_engine, THIRD, 15, later(1, 20))
    assert rewound.tokens[25:] == tiny().greedy(prompt[:20] + THIRD, 15)
    assert rewound.metrics.cached_tokens == 20
    assert run(caching_engine, prompt, 5).tokens == expected == prompt + tiny().greedy(prompt, 5)
    assert run(caching_engine, THIRD, 5, later(2)).tokens[50:] == tiny().greedy(expected + THIRD, 5)
