"""The real command, under the real clients. Expected values come from transformers."""

import asyncio
import json
import signal
from collections import defaultdict
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from tests.server.harness import HELLO, MARKS, NAME, server_process, wait_for
from tests.support.checkpoints import VOCAB, random_prompts
from tests.support.tokenizers import byte_level

pytestmark = MARKS

KEY = "sesame"
FLAGS = [
    f"--served-model-name={NAME}",
    "--max-body-bytes=10000",
    "--shutdown-timeout=600",
    "--ignore-eos",
    "--max-num-seqs=200",
    "--max-num-batched-tokens=200",
    "--max-model-len=1024",
    "--allow-long-max-model-len",
    "--kvcache-block-size=64",
    "--num-kvcache-blocks=1600",
]


@pytest.fixture(scope="module")
def running(talker, tmp_path_factory):
    with server_process(talker, tmp_path_factory.mktemp("serve") / "log", FLAGS, KEY) as served:
        yield served


@pytest.fixture
def served(running):
    yield running
    running.wait_until_empty()


@pytest.fixture(scope="module")
def hf():
    return byte_level()


@pytest.fixture(scope="module")
def greedy(tiny, hf):
    """The engine never draws an id that the tokenizer lacks."""
    return partial(tiny().greedy, suppress_tokens=list(range(len(hf), VOCAB)))


def text_of(hf, tokens):
    return hf.decode(tokens, skip_special_tokens=True)


def test_completions_of_every_form_of_prompt(served, greedy, hf):
    texts = ["Once upon", "é"]
    ids = hf(texts)["input_ids"]
    expected = [text_of(hf, greedy(prompt, 16)) for prompt in ids]
    for prompt, count in ((texts[0], 1), (ids[0], 1), (texts, 2), (ids, 2)):
        reply = served.complete(prompt, temperature=0, n=2)
        assert [(c.index, c.text, c.finish_reason) for c in reply.choices] == [
            (i, expected[i // 2], "length") for i in range(2 * count)
        ]
        usage = (reply.usage.prompt_tokens, reply.usage.completion_tokens)
        assert usage == (sum(map(len, ids[:count])), 32 * count)
        assert (reply.object, reply.model) == ("text_completion", NAME)


def test_a_chat_and_its_logprobs(served, tiny, greedy, hf):
    prompt = hf.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    tokens = greedy(prompt, 8)
    rows = tiny().logprobs(prompt + tokens)[len(prompt) - 1 : -1]
    extra = {"return_token_ids": True, "prompt_logprobs": 0}
    reply = served.chat(
        extra, temperature=0, max_completion_tokens=8, logprobs=True, top_logprobs=3
    )
    type(reply).model_validate(reply.to_dict())  # The client itself lets any shape through.
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", text_of(hf, tokens))
    assert (reply.prompt_token_ids, choice.token_ids) == (prompt, tokens)
    content = choice.logprobs.content
    tops = [[other.logprob for other in entry.top_logprobs] for entry in content]
    np.testing.assert_allclose(tops, -np.sort(-rows)[:, :3], atol=1e-4)
    np.testing.assert_allclose(
        [entry.logprob for entry in content], rows[range(8), tokens], atol=1e-4
    )
    spelled = bytes(byte for entry in content for byte in entry.bytes or ())
    assert spelled.decode(errors="replace") == hf.decode(tokens)
    last = reply.prompt_logprobs[-1][str(prompt[-1])]["logprob"]
    assert last == pytest.approx(tiny().logprobs(prompt)[-2, prompt[-1]], abs=1e-4)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt(served, tiny, greedy, hf, max_tokens):
    text = "a\u2028b\n\ndata: END"
    encoded = hf(text, return_offsets_mapping=True)
    ids = encoded["input_ids"]
    rows, drawn = tiny().logprobs(ids), greedy(ids, 1)[:max_tokens]
    reply = served.complete(text, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0)
    [choice] = reply.choices
    assert (choice.text, reply.usage.completion_tokens) == (text + text_of(hf, drawn), max_tokens)
    scores = choice.logprobs
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    expected = [rows[i, token] for i, token in enumerate(ids[1:] + drawn)]
    np.testing.assert_allclose(scores.token_logprobs[1:], expected, atol=1e-4)
    best = [max(top.values()) for top in scores.top_logprobs[1:]]
    np.testing.assert_allclose(best, rows.max(1)[: len(best)], atol=1e-4)
    starts = [start for start, _ in encoded["offset_mapping"]]
    assert scores.text_offset == starts + [len(text)] * max_tokens


def test_lm_evals_own_client_gets_the_loglikelihoods(served, tiny, talker):
    pytest.importorskip("aiohttp")
    pytest.importorskip("tenacity")
    api = pytest.importorskip("lm_eval.models.openai_completions")
    url = f"{served.url}/completions"
    lm = api.LocalCompletionsAPI(url, model=NAME, tokenizer=str(talker), batch_size=2)
    lm.header = served.headers
    [context] = random_prompts(9)
    endings = [tiny().greedy(context, 3), [5, 6, 7]]
    results = lm._loglikelihood_tokens([(None, context, ending) for ending in endings])
    totals = [tiny().logprobs(context + e)[[8, 9, 10], e].sum() for e in endings]
    np.testing.assert_allclose([total for total, _ in results], totals, atol=1e-4)
    assert [greedy for _, greedy in results] == [True, False]


def test_a_seeded_stream_joins_to_the_whole_response(served):
    fields = {"prompt": ["a\u2028\n\nb", "c"], "n": 2, "seed": 3, "echo": True, "logprobs": 2}
    whole = served.complete(**fields)
    *chunks, last = served.complete(**fields, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    parts = defaultdict(list)
    for chunk in chunks:
        parts[chunk.choices[0].index] += chunk.choices
    assert len({choice.text for choice in whole.choices}) == 4
    for choice in whole.choices:
        mine = parts[choice.index]
        assert "".join(part.text for part in mine) == choice.text
        reasons = [part.finish_reason for part in mine]
        assert reasons == [None] * (len(mine) - 1) + [choice.finish_reason]
        for name in ("tokens", "text_offset"):
            joined = [item for part in mine for item in getattr(part.logprobs, name)]
            assert joined == getattr(choice.logprobs, name)


def test_a_streamed_chat_ends_at_its_stop_string(served, greedy, hf):
    prompt = hf.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    text = text_of(hf, greedy(prompt, 24))
    stop = next(c for c in text[4:] if c.isascii() and c not in text[:4])
    fields = {"temperature": 0, "stop": stop, "logprobs": True}
    with served.client.chat.completions.stream(model=NAME, messages=HELLO, **fields) as stream:
        [choice] = stream.get_final_completion().choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert choice.message.content == text.partition(stop)[0]
    assert choice.logprobs.content[-1].token == stop


def test_a_request_overrides_a_flag(served, hf):
    fields = {"logit_bias": {hf.eos_token_id: 100}, "max_tokens": 3}
    replies = [served.chat(extra, **fields) for extra in (None, {"ignore_eos": False})]
    endings = [(r.choices[0].finish_reason, r.usage.completion_tokens) for r in replies]
    assert endings == [("length", 3), ("stop", 1)]


def test_the_client_parses_structured_output(served):
    from pydantic import BaseModel

    class Verdict(BaseModel):
        ok: bool

    reply = served.client.chat.completions.parse(
        model=NAME, messages=HELLO, response_format=Verdict
    )
    assert isinstance(reply.choices[0].message.parsed, Verdict)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"guided_regex": "("}, "response_format is invalid"),
        ({"logit_bias": {"999": 1}}, "token id 999"),
        ({"suffix": "a"}, "not supported"),
        ({"n": 5000}, "split it"),
    ],
)
def test_a_fault_found_at_any_stage_is_a_400(served, extra, message, stream):
    import openai

    with pytest.raises(openai.BadRequestError, match=message):
        served.complete(extra=extra, stream=stream)


def test_errors_have_openais_shape(served):
    post = ("POST", "/v1/completions")
    cases = [
        (400, *post, b"{"),
        (400, *post, b"\xff"),
        (400, *post, b"[" * 9000),
        (400, *post, b'{"prompt": "a", "temperature": NaN}'),
        (400, *post, b'{"prompt": "a", "\\ud800": 1}'),
        (401, *post, {"prompt": "a"}, {}),
        (401, "GET", "/metrics", None, {"Authorization": "Bearer sesam\xe9"}),
        (401, "GET", "/v1/models", None, {"Authorization": f"Basic {KEY}"}),
        (404, *post, {"prompt": "a", "model": "other"}),
        (404, "GET", "/v1/models/other"),
        (404, "POST", "/v1/embeddings", {}),
        (405, "GET", "/v1/completions"),
        (405, "DELETE", "/v1/models"),
        (413, *post, b" " * 10_001),
        (413, *post, iter([b" " * 5000] * 3)),  # Chunked, and so without a Content-Length.
    ]
    for expected, *request in cases:
        status, body = served.ask(*request)
        assert status == expected, body
        assert json.loads(body)["error"].keys() == {"message", "type", "param", "code"}
    assert served.ask(*post, b'{"prompt": "a"}'.ljust(10_000))[0] == 200


def test_models_health_metrics_and_log(served):
    [model] = served.client.models.list()
    assert (model.id, model.max_model_len) == (NAME, 1024)
    assert served.client.models.retrieve(NAME) == model
    assert served.ask("GET", "/health", None, {})[0] == 200

    names = ["prompt_tokens_total", "generated_tokens_total", "requests_total"]
    names += ["first_token_seconds_count", "request_seconds_count"]
    before = np.array([*map(served.metric, names)])
    chunks = list(served.complete([1, 2, 3], n=2, max_tokens=4, stream=True, user="a\nb"))
    assert list([*map(served.metric, names)] - before) == [3, 8, 1, 1, 1]
    assert f"{chunks[0].id} for 'a\\nb', 3 + 8 tokens\n" in served.log.read_text()


def test_200_streams_of_which_half_are_dropped(served, greedy, hf):
    import openai

    prompts = random_prompts(*[4] * 5)
    expected = [text_of(hf, greedy(prompt, 12)) for prompt in prompts]
    dropped = served.metric("requests_total", status="499")

    async def run(client, all_open, i):
        # Those to be dropped ask for enough that they are still running when the last one opens.
        fields = {"max_tokens": 1000 if i % 2 else 12, "temperature": 0}
        create = client.completions.create
        async with await create(model=NAME, prompt=prompts[i % 5], stream=True, **fields) as stream:
            await all_open.wait()
            return None if i % 2 else "".join([chunk.choices[0].text async for chunk in stream])

    async def run_all():
        all_open = asyncio.Barrier(200)
        async with openai.AsyncOpenAI(**served.options) as client:
            return await asyncio.gather(*(run(client, all_open, i) for i in range(200)))

    assert asyncio.run(run_all())[::2] == [expected[i % 5] for i in range(0, 200, 2)]
    served.wait_until_empty()
    assert served.metric("requests_total", status="499") - dropped == 100
    assert served.metric("free_blocks") + served.metric("cached_blocks") == 1600


def test_sigterm_lets_an_open_request_finish(running, greedy, hf):
    """The last test here, since it stops their server."""
    body = {"prompt": [1], "n": 2, "max_tokens": 60, "temperature": 0}
    expected, ended = text_of(hf, greedy([1], 60)), running.metric("requests_total")
    with closing(running.send("POST", "/v1/completions", body)) as connection:
        wait_for(lambda: running.metric("active_seqs") or running.metric("requests_total") > ended)
        running.process.send_signal(signal.SIGTERM)
        choices = json.load(connection.getresponse())["choices"]
    assert [choice["text"] for choice in choices] == [expected] * 2
    assert running.process.wait() == 0
