"""The server in a thread of this process, where a test can hold up or break the engine."""

import asyncio
import json
import socket
import threading
from contextlib import ExitStack, closing, contextmanager

import pytest

from jaxmind import LLM
from jaxmind.engine.core import EngineCore
from jaxmind.protocol import ResponseStream
from jaxmind.server.listening import listen
from jaxmind.server.settings import ServerSettings
from jaxmind.text.tokenizer import Tokenizer
from tests.server.harness import MARKS, NAME, PATIENCE, Served, require_extras, wait_for
from tests.support.checkpoints import SMALL

pytestmark = MARKS

POST = ("POST", "/v1/completions")
LONG = {"prompt": [1], "max_tokens": 100, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm(talker):
    """Without bursts, since tests hold it up after a number of steps."""
    with LLM(talker, decode_burst=1, **SMALL) as llm:
        yield llm


@contextmanager
def serving(llm, **settings):
    require_extras()
    from jaxmind.server.running import Server

    settings = ServerSettings(served_model_name=NAME, port=0, **settings)
    with listen(settings) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # Quick to fill.
        served = Served(listener.getsockname()[1])
        served.server = server = Server(llm, settings)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with served.client:
                yield served
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def held(owner, name, after=0):
    """Calls of a method, past the first few, wait for the block to end. Yields whether one does."""
    method, waiting, released = getattr(owner, name), threading.Event(), threading.Event()
    passes = threading.Semaphore(after)

    def wait_and_call(*arguments, **keywords):
        if not passes.acquire(blocking=False):
            waiting.set()
            released.wait(PATIENCE)
        return method(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, wait_and_call)
        try:
            yield waiting.is_set
        finally:
            released.set()


@contextmanager
def asleep(llm):
    llm.sleep()
    try:
        yield
    finally:
        llm.wake()


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_pages(llm, stream):
    with serving(llm) as served:
        with held(EngineCore, "_fill_pipeline", after=4) as waiting:
            with closing(served.send(*POST, LONG | {"n": 6, "stream": stream})):
                wait_for(lambda: waiting() and llm.metrics().active_blocks)
            wait_for(lambda: served.metric("requests_total", status="499"))
        served.wait_until_empty()
        assert 0 < served.metric("generated_tokens_total") < 100


def test_a_disconnect_while_submitting_leaves_nothing_behind(llm):
    with serving(llm) as served, asleep(llm):
        with held(LLM, "submit") as waiting:
            with closing(served.send(*POST, LONG | {"prompt": [[1], [2], [3]]})):
                wait_for(waiting)
            wait_for(lambda: served.metric("requests_total", status="499"))
        served.server.service.close()  # Waits for the thread that is submitting.
        assert llm.metrics().total_seqs == 0


def test_a_full_queue_answers_429_until_there_is_room(llm):
    import openai

    with serving(llm, max_queue=2) as served, ExitStack() as connections:
        with held(EngineCore, "step"):
            first = connections.enter_context(closing(served.send(*POST, {"prompt": "a", "n": 5})))
            wait_for(lambda: served.metric("admitted_seqs") == 5)
            with pytest.raises(openai.RateLimitError, match="queue is full") as caught:
                served.complete(n=2)
            last = connections.enter_context(closing(served.send(*POST, {"prompt": "a"})))
            wait_for(lambda: served.metric("admitted_seqs") == 6)
            assert served.ask(*POST, {"prompt": "a"})[0] == 429
        assert caught.value.response.headers["retry-after"] == "1"
        assert [first.getresponse().status, last.getresponse().status] == [200, 200]
        assert len(served.complete(n=6).choices) == 6


def test_tokenizing_holds_up_nobody_else(llm):
    with serving(llm) as served, ExitStack() as connections:
        with held(Tokenizer, "encode") as waiting:
            slow = connections.enter_context(closing(served.send(*POST, {"prompt": "a"})))
            wait_for(waiting)
            assert served.complete([1], {"ignore_eos": True}).usage.completion_tokens == 16
            assert served.metric("admitted_seqs") == 1
        assert slow.getresponse().status == 200


def test_a_client_that_does_not_read_holds_up_nobody_else_and_loses_nothing(llm):
    bulky = LONG | {"n": 4, "logprobs": 20, "stream": True}
    with serving(llm) as served, closing(served.send(*POST, bulky)) as stalled:
        wait_for(lambda: served.metric("generated_tokens_total") == 400)
        assert served.complete([1], {"ignore_eos": True}).usage.completion_tokens == 16
        assert (served.metric("admitted_seqs"), served.metric("active_blocks")) == (4, 0)
        body = stalled.getresponse().read()
        assert body.count(b'"finish_reason":"length"') == 4
        assert body.endswith(b"data: [DONE]\n\n")


def test_requests_that_outlast_the_shutdown_are_told_so(llm):
    import openai

    with serving(llm, shutdown_timeout=0) as served, held(EngineCore, "_fill_pipeline", after=4):
        stream = served.complete([1], {"ignore_eos": True}, max_tokens=100, stream=True)
        with closing(served.send(*POST, LONG)) as whole:
            wait_for(lambda: served.metric("admitted_seqs") == 2)
            served.server.should_exit = True
            assert whole.getresponse().status == 503
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)


def test_a_stalled_upload_does_not_prevent_the_shutdown(llm, monkeypatch):
    with serving(llm, shutdown_timeout=0) as served:
        monkeypatch.setattr("jaxmind.server.running._LAST_ERROR_SECONDS", 0)
        with closing(served.send(*POST, b"{", {"Content-Length": "99"})) as stalled:
            wait_for(lambda: served.server.server_state.tasks)
            served.server.should_exit = True
            with pytest.raises(ConnectionError):
                stalled.getresponse()


def test_a_bug_is_a_500_in_openais_shape(llm, monkeypatch):
    import openai

    monkeypatch.setattr(LLM, "submit", lambda *_, **__: 1 / 0)
    with serving(llm) as served, pytest.raises(openai.InternalServerError) as caught:
        served.complete()
    assert caught.value.type == "server_error"


def test_a_dead_loop_fails_its_requests_and_the_health_check(talker, monkeypatch):
    import openai

    with LLM(talker, **SMALL) as llm, serving(llm) as served:
        assert served.ask("GET", "/health")[0] == 200
        monkeypatch.setattr(EngineCore, "step", lambda _: 1 / 0)
        for stream in (False, True):
            with pytest.raises(openai.InternalServerError, match="loop has died"):
                served.complete(stream=stream)
        assert served.ask("GET", "/health")[0] == 503
        assert served.metric("requests_total", status="500") == 2


def small_limit(monkeypatch, size):
    monkeypatch.setattr("jaxmind.protocol.response_size.MAX_RESPONSE_BYTES", size)
    monkeypatch.setattr("jaxmind.protocol.response_size._ASSUMED_ANSWER_TOKENS", 2)


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_too_large_is_refused_before_the_engine_sees_it(llm, monkeypatch, stream):
    monkeypatch.setattr(LLM, "submit", lambda *_, **__: 1 / 0)
    body = {"prompt": [1] * 100, "echo": True, "logprobs": 500, "n": 160, "stream": stream}
    with serving(llm) as served:
        status, text = served.ask(*POST, body)
    assert (status, json.loads(text)["error"]["code"]) == (400, "response_too_large")


def test_an_open_ended_response_is_counted_as_it_grows(llm, monkeypatch):
    # With bans in place of ignore_eos, the length is not known in advance.
    body = {"prompt": [[64], [65, 66]], "n": 2, "echo": True, "logprobs": 3, "seed": 0}
    body |= {"max_tokens": 100, "logit_bias": dict.fromkeys((100, 101, 259), -100)}
    short = body | {"stop_token_ids": list(range(0, 260, 8))}
    with serving(llm) as served:
        expected = json.loads(served.ask(*POST, short)[1])
        small_limit(monkeypatch, 20_000)  # About 140 tokens, of the 400 allowed.
        counted = json.loads(served.ask(*POST, short)[1])
        assert expected["usage"]["completion_tokens"] > 8
        for ours, plain in zip(counted["choices"], expected["choices"], strict=True):
            for name in ("token_logprobs", "top_logprobs"):
                values = plain["logprobs"].pop(name)
                assert ours["logprobs"].pop(name) == [pytest.approx(v, abs=1e-4) for v in values]
            assert ours == plain

        status, text = served.ask(*POST, body)
        assert (status, json.loads(text)["error"]["code"]) == (400, "response_too_large")
        served.wait_until_empty()


def test_a_stream_that_falls_too_far_behind_is_cancelled(llm, monkeypatch):
    small_limit(monkeypatch, 50_000)
    with serving(llm) as served, ExitStack() as connections:
        with held(ResponseStream, "chunks"):  # In a worker thread, so the server still answers.
            body = LONG | {"n": 4, "logprobs": 20, "stream": True}
            stalled = connections.enter_context(closing(served.send(*POST, body)))
            wait_for(lambda: served.metric("generated_tokens_total"))
            wait_for(lambda: not llm.metrics().total_seqs)
        *chunks, error, done = stalled.getresponse().read().strip().split(b"\n\n")
    assert 0 < len(chunks) < 400
    assert (b"response_too_large" in error, done) == (True, b"data: [DONE]")


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_response_is_encoded_off_the_event_loop_and_in_parts(llm, monkeypatch, stream):
    require_extras()
    from jaxmind.server import wire

    dump, sizes = wire._dump, {True: [0], False: [0]}

    def measured(content):
        on_the_loop = asyncio._get_running_loop() is not None
        sizes[on_the_loop].append(len(encoded := dump(content)))
        return encoded

    monkeypatch.setattr(wire, "_dump", measured)
    body = {"prompt": [1] * 120, "echo": True, "logprobs": 200, "n": 3, "max_tokens": 2}
    with serving(llm) as served:
        status, text = served.ask(*POST, body | {"stream": stream})
    assert (status, sum(sizes[True])) == (200, 0)
    assert max(sizes[False]) < len(text) / 15
    first = json.loads(text.split("\n\n")[0].removeprefix("data: "))["choices"][0]
    assert len(first["logprobs"]["top_logprobs"]) > 120
