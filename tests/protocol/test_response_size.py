"""Which requests are too large. No engine runs, so the context can be as long as a real one."""

import json
from types import SimpleNamespace

import pytest

from jaxmind import Delta
from jaxmind.protocol import CHAT_URL, COMPLETIONS_URL, ApiError, build_response, parse_request
from jaxmind.protocol.columns import Columns
from jaxmind.protocol.plain import RowParser
from jaxmind.server.backlog import Backlog
from jaxmind.text.tokenizer import Tokenizer
from tests.support.tokenizers import byte_level

CHAT = {"messages": [{"role": "user", "content": "Hello"}]}
LIMIT = r"about \d+ MiB, and the limit is 128 MiB: ask for fewer"


@pytest.fixture(scope="module")
def llm():
    return SimpleNamespace(
        max_model_len=131072,
        sampling_defaults={},
        adapter_names=[],
        codec=Tokenizer(byte_level()),
        encode=lambda prompts, **_: prompts,
        encode_chats=lambda *_, **_keywords: [tokens(400)],
    )


def tokens(count):
    return [64] * count


def parse(llm, body):
    return parse_request(CHAT_URL if "messages" in body else COMPLETIONS_URL, body, llm)


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": tokens(400), "echo": True, "logprobs": 500, "n": 40},
        {"prompt": tokens(400), "echo": True, "logprobs": 500, "n": 40, "stream": True},
        {"prompt": [tokens(400)] * 40, "echo": True, "logprobs": 500, "max_tokens": 0},
        {"prompt": tokens(400), "prompt_logprobs": 500, "n": 40},
        {"prompt": tokens(1), "logprobs": 500, "n": 40, "max_tokens": 400},
        {"prompt": tokens(100_000), "return_token_ids": True, "n": 1000},
        {"prompt": tokens(100_000), "echo": True, "n": 1500},
        CHAT | {"logprobs": True, "top_logprobs": 500, "n": 40},
        CHAT | {"logprobs": True, "top_logprobs": 20, "ignore_eos": True},
        CHAT | {"logprobs": True, "top_logprobs": 20, "min_tokens": 120_000},
        CHAT | {"prompt_logprobs": 500, "n": 40, "stream": True},
    ],
)
def test_a_response_too_large_is_refused(llm, body):
    with pytest.raises(ApiError, match=LIMIT) as caught:
        parse(llm, body)
    assert (caught.value.status, caught.value.code) == (400, "response_too_large")


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [tokens(8192)] * 64, "echo": True, "logprobs": 1, "max_tokens": 1},  # lm-eval.
        CHAT | {"logprobs": True, "n": 512, "return_token_ids": True},
        CHAT | {"logprobs": True, "top_logprobs": 20, "n": 64, "max_tokens": 32768},
        CHAT | {"logprobs": True, "top_logprobs": 1024},
        CHAT | {"logprobs": True, "top_logprobs": 500, "n": 40, "stream": True},
        CHAT | {"prompt_logprobs": 500, "n": 40},
        CHAT | {"n": 16384},
    ],
)
def test_ordinary_requests_are_accepted(llm, body):
    parse(llm, body)


@pytest.mark.parametrize("layout", ["json", "csv", "arrow"])
def test_a_plain_row_has_the_same_limit(llm, layout):
    def parse_row(length, **fields):
        row = {"prompt_token_ids": tokens(length), **fields}
        cells = {name: json.dumps(cell) if layout == "csv" else cell for name, cell in row.items()}
        return RowParser(Columns()).parse(cells, layout, {"max_tokens": None}, llm)

    parse_row(400, prompt_logprobs=500, logprobs=20, n=40)
    for length, fields in (1, {"logprobs": 500, "n": 40}), (10_000, {"prompt_logprobs": 500}):
        with pytest.raises(ValueError, match=LIMIT):
            parse_row(length, **fields)


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": tokens(400), "echo": True, "logprobs": 20},
        {"prompt": tokens(400), "prompt_logprobs": 20, "return_token_ids": True},
        CHAT | {"logprobs": True, "top_logprobs": 20},
    ],
)
def test_the_estimate_is_near_the_real_size(llm, body):
    top, request = dict.fromkeys(range(50, 71), -1.2345678901234567), parse(llm, body)
    delta = Delta(
        *("a" * 100, tokens(100), "length", [-1.5] * 100, [top] * 100, None),
        *(0, 0, [-1.5] * 399, [top] * 399),
    )
    written = json.dumps(build_response(request, [[delta]], llm), separators=(",", ":"))
    assert 0.5 < request.size.with_tokens(100) / len(written) < 2


def test_a_stream_that_is_read_can_be_of_any_size(llm):
    request = parse(llm, CHAT | {"logprobs": True, "top_logprobs": 1024, "stream": True})
    backlog = Backlog(request, llm.max_model_len)
    delta = Delta("", tokens(1500), None, [], [], None, 0, 0, None, None)  # Counts as 94 MiB.
    for _ in range(3):
        backlog.add(0, delta)
        assert backlog.take() == [(0, delta)]
    backlog.add(0, delta)
    with pytest.raises(ApiError, match="limit is 128 MiB: read faster"):
        backlog.add(0, delta)
