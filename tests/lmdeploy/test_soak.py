"""2,000 requests from 16 threads, on a pool small enough to preempt."""

import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxmind import Engine, RequestOutput, SessionParam, Status
from tests.support import tokenizers
from tests.support.turbomind import PATIENCE, assert_empty, send, small

THREADS, REQUESTS, SESSIONS = 16, 2000, 24
GRAMMAR = {"type": "regex_schema", "regex_schema": "[a-z]{1,5}"}
HF = tokenizers.byte_level()
THOUGHT = HF.encode("<think>\nSo.</think", add_special_tokens=False)
THINKABLE = HF.encode(">\nab", add_special_tokens=False)
ALL_BUT_TWO = [token for token in range(260) if token not in HF.encode("!")]  # And <s>.


def random_request(rng):
    ids = rng.choices(range(3), k=rng.choice([1, 2, 5, 14, 30]))
    session = SessionParam(
        rng.randrange(SESSIONS),
        rng.choice([-1, -1, 0, 3, 17]),
        rng.random() < 0.4,
        rng.random() < 0.2,
    )
    rows = {"input_embeddings": np.ones((1, 48)), "input_embedding_ranges": [[0, 1]]}
    extra = rng.choices(
        [{}, {"tensors": rows}, {"output_logits": "all"}, {"response_format": GRAMMAR}],
        [7, 1, 1, 1],
    )[0]
    if "response_format" in extra and rng.random() < 0.5:
        ids = ids[:5] + THOUGHT
        extra["bad_token_ids"] = [token for token in range(260) if token not in THINKABLE]
    if not extra and rng.random() < 0.2:
        ids = [token + 1 for token in ids]  # Without "!", with which the stop begins.
        extra = {"ignore_eos": False, "stop_words": ["!<s>"], "bad_token_ids": ALL_BUT_TWO}
    if rng.random() < 0.1:
        ids = rng.choice([[], [-1], [0] * 200, [[1]]])
    keywords = {"stream": rng.random() < 0.5, "ignore_eos": True, **extra}
    return ids, rng.choice([1, 3, 8, 20]), session if rng.random() < 0.6 else None, keywords


@pytest.mark.integration
def test_every_request_ends_once_and_every_block_returns(talker, tiny, monkeypatch):
    finals, post = Counter(), RequestOutput._post

    def counted(output, state):
        assert not finals[output], "a state came after the final one"
        finals[output] += bool(state.status)
        post(output, state)

    monkeypatch.setattr(RequestOutput, "_post", counted)

    def client(seed):
        rng, results = random.Random(seed), []
        for _ in range(REQUESTS // THREADS):
            ids, count, session, keywords = random_request(rng)
            request, output = send(engine, ids, count, session, **keywords)
            if rng.random() < 0.2:
                if rng.random() < 0.5:
                    next(iter(output))
                request.cancel()
            if rng.random() < 0.1:
                request.end(rng.randrange(SESSIONS))
            results.append((output.wait(PATIENCE), output, session, keywords))
        return results

    config = small(cache_max_entry_count=5, enable_prefix_caching=True)
    with Engine(talker, config, decode_burst=3) as engine, ThreadPoolExecutor(THREADS) as threads:
        results = [result for share in threads.map(client, range(THREADS)) for result in share]
        for session_id in range(SESSIONS):
            assert engine.create_request().end(session_id) != Status.CONFLICT
        assert_empty(engine)
        assert engine.get_schedule_metrics().preemptions

    assert len(finals) == REQUESTS and set(finals.values()) == {1}
    assert {state.status for state, *_ in results} == set(Status) - {Status.OK, Status.FAIL}
    checked = 0
    for state, output, session, keywords in results:
        # A session's history may hold embeddings that some other thread gave it.
        if state.status == Status.FINISH and not session and "output_logits" in keywords:
            expected = tiny().logits(output.tensors["output_ids"][: state.seq_len - 1].tolist())
            np.testing.assert_allclose(output.tensors["logits"], expected, atol=3e-4)
            checked += 1
    assert checked > 20

    thoughts, stopped = [], []
    for state, output, session, keywords in results:
        if state.status == Status.FINISH and not session and "bad_token_ids" in keywords:
            text = HF.decode(output.tensors["output_ids"][: state.seq_len].tolist())
            (stopped if "stop_words" in keywords else thoughts).append(text)
    assert all("!<s>" not in text[:-1] for text in stopped)
    answers = [text.partition("</think>")[2] for text in thoughts]
    assert all(re.fullmatch(r"\n{0,4}[ab]{0,5}", answer) for answer in answers)
    assert any(answers) and any(text.endswith("!<s>") for text in stopped)
