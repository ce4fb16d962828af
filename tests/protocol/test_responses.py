"""What the engine seldom does, with deltas made to order. tests/server checks the real numbers."""

import math
from dataclasses import replace

import pytest

from jaxmind import Delta
from jaxmind.protocol import (
    CHAT_URL,
    COMPLETIONS_URL,
    ApiError,
    ResponseStream,
    build_response,
    parse_request,
)

A, B, C = 64, 65, 66  # The tokens of "a", "b" and "c".
UNSCORED = Delta(
    *("c", [C], "length", [-2.0], [{A: -1.0, C: -2.0}], None),
    index=0,
    sample=1,
    prompt_logprobs=None,
    prompt_top_logprobs=None,
)
SCORED = replace(UNSCORED, sample=0, prompt_logprobs=[-3.0], prompt_top_logprobs=[{B: -3.0}])
ECHO = {"prompt": [A, B], "echo": True, "logprobs": 1, "n": 2}


def test_every_sample_echoes_the_scores_even_if_it_overtakes_the_one_that_brings_them(llm):
    request = parse_request(COMPLETIONS_URL, ECHO, llm)
    logprobs = {
        "tokens": ["a", "b", "c"],
        "token_logprobs": [None, -3.0, -2.0],
        "top_logprobs": [None, {"b": -3.0}, {"a": -1.0, "c": -2.0}],
        "text_offset": [0, 1, 2],
    }
    choice = {"text": "abc", "logprobs": logprobs, "finish_reason": "length"}
    first, second = ({"index": index, **choice} for index in (0, 1))
    response = build_response(request, [[UNSCORED, SCORED]], llm)
    assert response["choices"] == [first, second]
    assert response["usage"] == {"prompt_tokens": 2, "completion_tokens": 2, "total_tokens": 4}

    stream = ResponseStream(request, llm)
    assert stream.chunks(0, UNSCORED) == []
    assert [chunk["choices"] for chunk in stream.chunks(0, SCORED)] == [[second], [first]]


def test_a_chat_lists_only_the_alternatives_asked_for_and_no_infinity(llm):
    body = {"messages": [{"role": "user", "content": ""}], "logprobs": True, "top_logprobs": 1}
    delta = replace(UNSCORED, sample=0, logprobs=[-math.inf])
    [choice] = build_response(parse_request(CHAT_URL, body, llm), [[delta]], llm)["choices"]
    top = [{"token": "a", "logprob": -1.0, "bytes": (97,)}]
    assert choice["logprobs"]["content"] == [
        {"token": "c", "logprob": -9999.0, "bytes": (99,), "top_logprobs": top}
    ]


@pytest.mark.parametrize(
    ("reason", "code", "status"),
    [
        ("error", "grammar_error", 400),
        ("error", "all_tokens_banned", 400),
        ("error", "internal_error", 500),
        ("error", "engine_error", 500),
        ("abort", "engine_error", 503),
    ],
)
def test_one_failed_sample_fails_the_response(llm, reason, code, status):
    failed = replace(UNSCORED, finish_reason=reason, error="the cause", error_code=code)
    with pytest.raises(ApiError, match="the cause") as caught:
        build_response(parse_request(COMPLETIONS_URL, ECHO, llm), [[SCORED, failed]], llm)
    assert caught.value.status == status


def test_continuous_usage_counts_in_every_chunk(llm):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": [A, B], "stream": True, "stream_options": options}
    stream = ResponseStream(parse_request(COMPLETIONS_URL, body, llm), llm)
    part = replace(UNSCORED, sample=0, finish_reason=None)
    chunks = [*stream.chunks(0, part), *stream.chunks(0, part), *stream.closing_chunks()]
    assert [chunk["usage"]["total_tokens"] for chunk in chunks] == [3, 4, 4]


def test_a_choice_names_the_stop_that_ended_it(llm):
    request = parse_request(COMPLETIONS_URL, {"prompt": [A], "stop": "d"}, llm)
    stopped = replace(UNSCORED, sample=0, finish_reason="stop", stop_reason="d")
    assert build_response(request, [[stopped]], llm)["choices"][0]["stop_reason"] == "d"
