import json
import logging
import signal
import threading
from functools import reduce

import numpy as np
import pytest

from jaxmind import ChatTemplateConfig, Engine, GenerationConfig, Response, pipeline
from jaxmind.lmdeploy.prompter import Prompter
from tests.support import tokenizers
from tests.support.checkpoints import VOCAB, random_prompts
from tests.support.turbomind import held, small

[PROMPT] = random_prompts(20, seed=5, vocab=256)
HELLO = [{"role": "user", "content": "hello"}]


def config(count=8, **fields):
    return GenerationConfig(max_new_tokens=count, **fields)


def spell(text, *cuts, **fields):
    """A config under which the model can write nothing but `text`, and a stop may leave `cuts`."""
    return config(40, response_format={"type": "choice", "choice": [text, *cuts]}, **fields)


@pytest.fixture
def greedy(tiny):
    def continuation(prompt, count=8, **options):
        return tiny().greedy(prompt, count, suppress_tokens=list(range(260, 331)), **options)

    return continuation


def test_every_kind_of_prompt_alone_and_in_a_batch(pipe, greedy):
    hf, plain = pipe.tokenizer, config(ignore_eos=True)
    chat = hf.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    for prompt, ids, preprocess in (
        ("hello", chat, True),
        (HELLO, chat, True),
        ("hello", hf.encode("hello"), False),
        ("<s>hello", hf.encode("hello"), False),
        (PROMPT, PROMPT, True),
        (np.array(PROMPT), PROMPT, True),
    ):
        tokens = greedy(ids)
        text = hf.decode(tokens, skip_special_tokens=True)
        expected = Response(text, 8, len(ids), "length", tokens)
        assert pipe(prompt, plain, do_preprocess=preprocess) == expected
        assert pipe.infer([prompt], gen_config=[plain], do_preprocess=preprocess) == [expected]
    assert pipe([]) == []


def test_a_long_batch_keeps_its_order_and_its_bad_prompts_apart(pipe, greedy):
    bad = {
        3: [1] * 129,
        40: [],
        41: [999],
        42: 7.5,
        43: [{"role": "user"}],
        44: "x" * 10**6,
        45: "\ud83d",
    }
    prompts = [bad.get(i, [i, 1]) for i in range(70)]
    responses = pipe(prompts, config(1, ignore_eos=True), use_tqdm=True)
    assert [response.index for response in responses] == list(range(70))
    assert {r.index for r in responses if r.finish_reason == "error"} == bad.keys()
    assert "129 tokens" in responses[3].error_message
    assert "session_len" in responses[44].error_message
    for index in bad:
        code = "context_length_exceeded" if index in (3, 44) else "invalid_request"
        assert (responses[index].text, responses[index].error_code) == ("", code)
    assert responses[0].error_code is responses[0].error_message is None
    assert all(responses[i].token_ids == greedy([i, 1], 1) for i in (0, 33, 46, 69))


def test_without_room_only_an_open_ended_request_is_empty(pipe):
    assert pipe([1] * 128, config(None)) == Response("", 0, 128, "length")
    assert pipe([1] * 128, config(ignore_eos=True)).generate_token_len == 1
    assert pipe([1] * 120, config(None, ignore_eos=True)).generate_token_len == 8


def test_the_template_takes_variables_and_continues_an_assistants_message(pipe):
    def length(*arguments, **keywords):
        return pipe(*arguments, config(1), **keywords).input_token_len

    assert length(HELLO, chat_template_kwargs={"speaker": "x"}) == length(HELLO) - 8
    assert length([*HELLO, {"role": "assistant", "content": "abc"}]) == length(HELLO) - 2 + 3


def test_the_stop_token_is_left_out_of_everything_unless_it_is_asked_for(pipe, greedy, tiny):
    tokens = greedy(PROMPT, 5)
    fields = {
        "stop_token_ids": tokens[-1:],
        "logprobs": 1,
        "output_logits": "all",
        "output_last_hidden_state": "generation",
    }
    for include, count in ((False, 4), (True, 5)):
        response = pipe(PROMPT, config(include_stop_str_in_output=include, **fields))
        assert (response.finish_reason, response.generate_token_len) == ("stop", count)
        assert response.token_ids == tokens[:count]
        assert response.text == pipe.tokenizer.decode(tokens[:count])
        assert response.logprobs == [{token: 0.0} for token in tokens[:count]]
        seen = PROMPT + tokens[: count - 1]
        np.testing.assert_allclose(response.logits, tiny().logits(seen), atol=2e-4)
        np.testing.assert_allclose(response.last_hidden_state, tiny().hidden(seen)[19:], atol=2e-4)
    assert pipe(PROMPT, config(ignore_eos=True, **fields)).generate_token_len == 8


def test_the_stop_token_counts_towards_min_new_tokens(pipe, greedy):
    tokens = greedy(PROMPT, 5)
    assert (
        pipe(PROMPT, config(stop_token_ids=tokens[-1:], min_new_tokens=5)).token_ids == tokens[:4]
    )
    assert len(pipe(PROMPT, config(stop_token_ids=tokens[-1:], min_new_tokens=6)).token_ids) > 4
    # In TurboMind, id 0 escapes the ban.
    two_left = config(stop_token_ids=[0], min_new_tokens=9, bad_token_ids=range(2, 260))
    assert pipe(PROMPT, two_left).token_ids == [1] * 8


@pytest.mark.parametrize(
    ("stops", "text", "kept"),
    [(["🦜!", "zz"], "a 🦜 b ", 9), (["N"], "a 🦜 b 🦜! E", 15), (["c."], "a 🦜 b 🦜! EN c", 18)],
)
def test_stop_words_span_tokens_and_never_leak_into_a_stream(pipe, stops, text, kept):
    whole = "a 🦜 b 🦜! EN c"
    ids = pipe.tokenizer.encode(whole, add_special_tokens=False)
    shown = (text + stops[0])[: len(whole)]
    lone_e = pipe.tokenizer.convert_tokens_to_ids("E")  # So that "EN" is one token.
    banned = [*pipe.engine.dispatcher.inputs.eos_ids, lone_e]
    asked = spell(whole, text, shown, stop_words=stops, bad_token_ids=banned, logprobs=1)
    response = pipe(PROMPT, asked)
    assert (response.text, response.token_ids) == (text, ids[:kept])
    assert len(response.logprobs) == response.generate_token_len == kept
    parts = list(pipe.stream_infer(PROMPT, gen_config=asked))
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["stop"]
    assert [p.generate_token_len for p in parts] == np.cumsum(
        [len(p.token_ids) for p in parts]
    ).tolist()
    assert reduce(Response.extend, parts) == response
    asked.include_stop_str_in_output = True
    assert pipe(PROMPT, asked).text == shown


def test_special_tokens_show_on_request_and_can_be_stop_words(pipe):
    only_bos = [token for token in range(260) if token != pipe.tokenizer.bos_token_id]
    assert pipe(PROMPT, config(2, bad_token_ids=only_bos)).text == ""
    assert (
        pipe(PROMPT, config(2, bad_token_ids=only_bos, skip_special_tokens=False)).text == "<s><s>"
    )
    stopped = config(2, bad_token_ids=only_bos, stop_words=["<s>"], include_stop_str_in_output=True)
    response = pipe(PROMPT, stopped)
    assert (response.text, response.finish_reason) == ("<s>", "stop")
    for skip in (True, False):
        twice = config(bad_token_ids=only_bos, stop_words=["<s><s>"], skip_special_tokens=skip)
        response = pipe(PROMPT, twice)
        assert (response.text, response.token_ids, response.finish_reason) == ("", [], "stop")


def test_a_special_stop_word_is_banned_short_of_min_new_tokens(pipe):
    others = [token for token in range(1, 260) if token != pipe.tokenizer.bos_token_id]
    asked = config(4, bad_token_ids=others, stop_words=["<s>"], min_new_tokens=9)
    for prompt in random_prompts(5, 6, 7, vocab=256):
        assert pipe(prompt, asked).token_ids == [0] * 4


def test_a_stop_that_cuts_a_grammar_short_is_an_error_unless_it_is_kept(pipe):
    closer = pipe.tokenizer.convert_tokens_to_ids("}")
    for stop in ({"stop_words": ["}"]}, {"stop_token_ids": [closer]}):
        assert pipe(PROMPT, spell("{}", **stop)).finish_reason == "error"
        kept = pipe(PROMPT, spell("{}", include_stop_str_in_output=True, **stop))
        assert (kept.text, kept.finish_reason) == ("{}", "stop")


def test_bad_words_and_ids(pipe, greedy):
    first = greedy(PROMPT, 1)
    expected = greedy(PROMPT, bad_words_ids=[first])
    assert pipe(PROMPT, config(bad_token_ids=first, ignore_eos=True)).token_ids == expected
    either = {"type": "regex_schema", "regex_schema": "a[bc]"}
    for word, left in (("ab", "ac"), ("ac", "ab")):
        assert pipe(PROMPT, config(bad_words=[word], response_format=either)).text == left


def test_sampling_fields_count_only_with_do_sample(pipe, greedy):
    def tokens(**fields):
        return pipe(PROMPT, config(30, ignore_eos=True, **fields)).token_ids

    assert tokens(temperature=2, repetition_penalty=9) == greedy(PROMPT, 30)
    penalised = greedy(PROMPT, 30, repetition_penalty=9.0)
    assert tokens(do_sample=True, top_k=1, repetition_penalty=9) == penalised != greedy(PROMPT, 30)
    for narrow in ({"top_p": 0}, {"temperature": 0}, {"min_p": 1}):
        assert tokens(do_sample=True, **narrow) == greedy(PROMPT, 30)
    seeded = tokens(do_sample=True, random_seed=1)
    assert tokens(do_sample=True, random_seed=1) == seeded != tokens(do_sample=True, random_seed=2)
    assert tokens(do_sample=True) != tokens(do_sample=True)


def test_streams_interleave_and_join_to_the_unstreamed_responses(pipe):
    prompts, asked = ["one", "two", PROMPT], config(12, ignore_eos=True)
    parts = list(pipe.stream_infer(prompts, gen_config=asked))
    joined = [reduce(Response.extend, [p for p in parts if p.index == i]) for i in range(3)]
    assert len(parts) > 3 and joined == pipe(prompts, asked)
    wholes = pipe.stream_infer(prompts, gen_config=asked, stream_response=False)
    assert sorted(wholes, key=lambda response: response.index) == joined


def test_abandoned_streams_give_everything_back(pipe):
    for i in range(300):
        stream = pipe.stream_infer([[i % 200, 1]] * 2, gen_config=config(100, ignore_eos=True))
        if i % 2:
            next(stream)
    del stream
    pipe([1], config(1))


@pytest.mark.parametrize("method", ["infer", "chat", "get_ppl"])
def test_ctrl_c_in_the_middle_of_a_call_leaves_nothing_behind(pipe, greedy, method):
    def interrupt():
        reached()
        # Python misses a signal that lands just as a thread begins to wait.
        for patience in (0.05, 10):
            if not ended.wait(patience):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    ended = threading.Event()
    with held(pipe.engine) as reached, pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        getattr(pipe, method)(PROMPT)
    ended.set()
    assert pipe(PROMPT, config(ignore_eos=True)).token_ids == greedy(PROMPT)


def test_a_schema_is_serialised_once_for_a_whole_batch(pipe, monkeypatch):
    asked = config(response_format={"type": "json_schema", "json_schema": {"schema": {"const": 7}}})
    calls = []
    monkeypatch.setattr(
        "jaxmind.response_format._as_json", lambda value: calls.append(value) or json.dumps(value)
    )
    assert [response.text for response in pipe([[1]] * 3, asked)] == ["7"] * 3
    assert len(calls) == 1


def test_threads_get_their_own_responses(pipe, greedy):
    results = {}

    def ask(i):
        results[i] = pipe([[i, 1], [i, 2]], config(4, ignore_eos=True))

    threads = [threading.Thread(target=ask, args=[i]) for i in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for i in range(6):
        assert [r.token_ids for r in results[i]] == [greedy([i, j], 4) for j in (1, 2)]


def test_a_session_aborts_its_stream(pipe):
    sessions = [pipe.session(), pipe.session()]
    with held(pipe.engine) as reached:
        stream = pipe.stream_infer(["a", "b"], sessions, config(20, ignore_eos=True))
        reached()
        sessions[1].abort()
    assert {r.index: r.finish_reason for r in stream} == {0: "length", 1: "abort"}


def test_get_ppl_is_transformers_loss(pipe, tiny):
    import torch

    batch = random_prompts(2, 128, 40)
    with torch.no_grad():
        losses = [tiny().model(x := torch.tensor([ids]), labels=x).loss.item() for ids in batch]
    assert pipe.get_ppl(batch) == pytest.approx(losses, abs=1e-4)
    assert pipe.get_ppl(batch[2]) == pytest.approx(losses[2:], abs=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pipe: pipe(["a", "b"], [config()]), "gen_config has 1 items for 2 prompts"),
        (lambda pipe: pipe.stream_infer(["a", "b"], pipe.session()), "sessions has 1 items"),
        (lambda pipe: pipe.stream_infer("a", config()), "pass gen_config by name"),
        (lambda pipe: pipe.chat("a", 1), "not this pipeline's session"),
        (lambda pipe: pipe(np.array(1)), "not a prompt"),
        (lambda pipe: pipe("a", None, "no"), "do_preprocess='no'"),
        (lambda pipe: pipe.chat("a", None, None, config()), "stream_response="),
        (lambda pipe: pipe("a", chat_template_kwargs="x"), "use a dict"),
        (lambda pipe: pipe("a", gen_cfg=config()), "did you mean 'gen_config'"),
        (lambda pipe: pipe.chat("a", stream=True), "did you mean 'stream_response'"),
        (lambda pipe: pipe("a", max_tokens=1), r"use GenerationConfig\(max_new_tokens="),
        (lambda _: pipeline("x", tp=2), r"use TurbomindEngineConfig\(tp="),
        (lambda _: pipeline("x", engine_config=None), "did you mean 'backend_config'"),
        (lambda _: Engine("x", backend_config=None), "did you mean 'config'"),
        (lambda _: GenerationConfig(stop="x"), "did you mean 'stop_words'"),
        (lambda pipe: pipe("a", {"n": 1}), "use jaxmind.GenerationConfig"),
        (lambda pipe: pipe(None), "not a prompt"),
        (lambda pipe: pipe("a", adapter_name="x"), "unknown adapter 'x'"),
        (lambda pipe: pipe("a", tool=[]), "did you mean 'tools'"),
        (lambda pipe: pipe.get_ppl([[1, 2], [3]]), r"input_ids\[1\] has 1 tokens"),
        (lambda pipe: pipe.get_ppl([1] * 129), "2 to 128"),
        (lambda pipe: pipe.get_reward_score([1]), "reward model"),
        (lambda _: pipeline("x", speculative_config={}), "speculative_config: give a method"),
        (lambda _: pipeline("x", log_level="LOUD"), "'WARNING'"),
        (lambda _: pipeline("x", model_name="y"), "unknown keyword 'model_name'"),
        (lambda _: GenerationConfig(max_tokens=1), "did you mean 'max_new_tokens'"),
        (lambda _: GenerationConfig(temperature=2.5), "from 0 to 2"),
        (lambda _: GenerationConfig(top_k=-1), "at least 0"),
        (lambda _: GenerationConfig(n=0), "n=0"),
        (lambda _: GenerationConfig(output_logits=True), "'generation'"),
        (lambda _: GenerationConfig(logits_processors=[print]), "logits_processors.*not supported"),
    ],
)
def test_mistakes_raise(pipe, call, message):
    with pytest.raises(ValueError, match=message):
        call(pipe)


def test_a_config_is_checked_again_when_it_is_used(pipe, caplog):
    changed = GenerationConfig(n=3)
    assert changed.n == 1 and "reverts to 1" in caplog.text
    changed.top_p = 2
    with pytest.raises(ValueError, match="top_p=2"):
        pipe("a", changed)
    with pytest.raises(AttributeError):
        changed.topp = 1


def test_the_defaults_are_lmdeploys():
    default = GenerationConfig()
    assert (default.max_new_tokens, default.do_sample, default.ignore_eos) == (512, False, False)
    assert (default.temperature, default.top_k, default.top_p, default.min_p) == (0.8, 50, 1, 0)
    params = GenerationConfig(do_sample=True, top_p=0.5, logprobs=5000).sampling_params(0)
    assert (params.temperature, params.logprobs) == (0.8 + 1e-6, 1024)
    assert 0.5 < np.float32(params.top_p) < 0.5 + 1e-7


def test_the_models_template_can_be_adjusted_or_turned_off(pipe):
    def prompter(**fields):
        template = ChatTemplateConfig("hf", **fields)
        return Prompter(pipe.engine.dispatcher.inputs, template, parse_special_tokens=False)

    for prompt in ("hello", HELLO):
        ids = prompter(capability="completion").encode(prompt, True, {})
        assert ids == pipe.tokenizer.encode("hello")
    ids = prompter(meta_instruction="kind").encode("hello", True, {})
    assert pipe.tokenizer.decode(ids) == "<s>[system]kind\n[user]hello\n[assistant]\n\n"
    assert prompter(stop_words="END").stop_words == ["END"]


def test_a_tokenizer_like_gemmas_that_is_larger_than_the_model(tiny, tmp_path):
    hf = tokenizers.gemma_like()
    hf.add_tokens([f"<unused{i}>" for i in range(VOCAB - len(hf))])
    hf.add_tokens(["<beyond>"], special_tokens=True)
    hf.save_pretrained(tiny().copy(tmp_path))
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "temperature": 9.0}')
    with pipeline(tmp_path, small(), decode_burst=3) as pipe:
        plain = pipe("a if", config(ignore_eos=True))
        assert plain.token_ids == tiny().greedy(hf.encode("a if"), 8)
        # Both "\n" and "\n\n" are added tokens.
        cut = spell("b  if\n\na", "b  if", stop_words=["\n", "<beyond>"])
        cut.bad_token_ids = [hf.eos_token_id]
        assert pipe("a", cut).text == "b  if"
        assert "has token id 331" in pipe("<beyond>").error_message


def test_a_custom_template_logging_and_close(talker, greedy, caplog):
    template = ChatTemplateConfig(
        "mine", system="S:", meta_instruction="kind", eosys=";", user="U:", eoh=";", assistant="A:",
        eoa=".", separator="\n", stop_words=["y"],
    )  # fmt: skip
    with pipeline(talker, small(), template, "INFO", max_log_len=4) as pipe:
        talk = [*HELLO, {"role": "assistant", "content": "hi"}, *HELLO]
        ids = pipe.tokenizer.encode("S:kind;U:hello;A:hi.\nU:hello;A:")
        assert pipe(talk, config(ignore_eos=True)).token_ids == greedy(ids)
        ends = list(pipe.engine.dispatcher.inputs.eos_ids)
        assert pipe("abcdefgh", spell("xyz", "x", bad_token_ids=ends)).text == "x"
        assert pipe("a", spell("xyz", "xy", stop_words=["z"], bad_token_ids=ends)).text == "xy"
        unfinished = pipe.stream_infer(
            [[1]] * 40, gen_config=config(stop_token_ids=np.array([3, 4]))
        )
    reasons = [part.finish_reason for part in unfinished if part.finish_reason]
    assert len(reasons) == 40 and reasons[-8:] == ["abort"] * 8
    logging.getLogger("jaxmind").setLevel(logging.NOTSET)
    assert "Prompt 0: abcd\n" in caplog.text
    with pytest.raises(RuntimeError, match="closed"):
        pipe("a")


def test_chat_template_configs_as_json(tmp_path):
    template = ChatTemplateConfig("mine", user="用户", stop_words=["x"])
    text = template.to_json(tmp_path / "t.json")
    assert (
        ChatTemplateConfig.from_json(text)
        == ChatTemplateConfig.from_json(tmp_path / "t.json")
        == template
    )
    for bad, message in (
        ('{"model_name": "vicuna"}', "built-in template 'vicuna'"),
        ('{"model_name": "hf", "user": "U"}', "user='U' is not supported"),
        ('{"usr": "U"}', "did you mean 'user'"),
        ('{"user": 1}', "use a string"),
        ("{", "not valid JSON"),
    ):
        with pytest.raises(ValueError, match=message):
            ChatTemplateConfig.from_json(bad)
