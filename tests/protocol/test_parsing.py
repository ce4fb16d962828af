import subprocess
import sys
from dataclasses import replace

import pytest

from jaxmind import SamplingParams
from jaxmind.protocol import CHAT_URL, COMPLETIONS_URL, ApiError, parse_request
from jaxmind.protocol.cells import read_setting
from jaxmind.protocol.tokenizing import MAX_CHARACTERS, tokenize
from jaxmind.setting_kinds import BOOLEAN
from jaxmind.settings import names_where
from tests.support.tokenizers import byte_level

HELLO = [{"role": "user", "content": "Hello"}]


def completion(llm, defaults=None, **fields):
    return parse_request(COMPLETIONS_URL, {"prompt": "Hi", **fields}, llm, defaults or {})


def chat(llm, defaults=None, **fields):
    return parse_request(CHAT_URL, {"messages": HELLO, **fields}, llm, defaults or {})


def test_the_tokenizer_takes_more_than_the_context_but_has_a_limit(llm):
    assert tokenize({"prompt": "a" * 500}, llm, print)["count"] == 501 > llm.max_model_len
    with pytest.raises(ApiError, match=f"the limit is {MAX_CHARACTERS}: split it"):
        tokenize({"prompt": "a" * (MAX_CHARACTERS + 1)}, llm, print)


def test_every_form_of_prompt_becomes_ids(llm):
    ids = byte_level()(["Hi", "é"])["input_ids"]
    assert completion(llm, prompt="Hi").prompts == completion(llm, prompt=ids[0]).prompts == ids[:1]
    assert completion(llm, prompt=["Hi", "é"]).prompts == completion(llm, prompt=ids).prompts == ids
    assert completion(llm, add_special_tokens=False).prompts == [ids[0][1:]]


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "<s>[user]Hello\n[assistant]\n\n"),
        ({"add_generation_prompt": False}, "<s>[user]Hello\n"),
        ({"continue_final_message": True}, "<s>[user]Hello"),
        ({"chat_template_kwargs": {"continue_final_message": True}}, "<s>[user]Hello"),
        ({"chat_template_kwargs": {"add_generation_prompt": False}}, "<s>[user]Hello\n"),
        ({"system": "Obey"}, "<s>[system]Obey\n[user]Hello\n[assistant]\n\n"),
        ({"chat_template_kwargs": {"speaker": "cat"}}, "<s>[user]Hello\n[cat]\n\n"),
        (
            {"messages": [{"role": "developer", "content": [{"type": "text", "text": "{{ 1 }}"}]}]},
            "<s>[system]{{ 1 }}\n[assistant]\n\n",
        ),
    ],
)
def test_a_chat_goes_through_the_template(llm, fields, text):
    assert byte_level().decode(chat(llm, **fields).prompts[0]) == text


def test_the_body_overrides_our_defaults_which_override_openais(llm):
    assert completion(llm).params == SamplingParams(temperature=1, max_tokens=16)
    assert chat(llm).params == SamplingParams(temperature=1, max_tokens=None)
    defaults = {"max_tokens": 5, "seed": 1, "top_k": 3, "logprobs": 2}
    for parse in (completion, chat):
        params = parse(llm, defaults, seed=2, top_k=None).params
        assert params == SamplingParams(max_tokens=5, seed=2, top_k=3, logprobs=2)
    params = chat(llm, defaults, max_completion_tokens=7, logprobs=False).params
    assert (params.max_tokens, params.logprobs) == (7, None)


def test_vllms_fields_reach_the_engine(llm):
    fields = {"top_k": -1, "min_p": 0.1, "min_tokens": 2, "max_tokens": 3, "ignore_eos": True}
    fields |= {"stop_token_ids": [4], "bad_words": ["no"], "repetition_penalty": 1.1}
    params = chat(llm, logit_bias={"9": 1}, **fields).params
    assert params == SamplingParams(logit_bias={9: 1.0}, **fields)
    fields = {"allowed_token_ids": [4], "skip_special_tokens": False, "max_tokens": 3}
    fields |= {"include_stop_str_in_output": True}
    assert chat(llm, **fields).params == SamplingParams(**fields)


def test_an_overlong_prompt_may_be_truncated(llm):
    request = completion(llm, prompt="x" * 500 + "end", truncate_prompt_tokens=4, echo=True)
    assert (request.prompts, request.echoes) == ([byte_level().encode("end")], ["end"])
    messages = [{"role": "user", "content": "x" * 500}]
    [ids] = chat(llm, messages=messages, truncate_prompt_tokens=15).prompts
    assert byte_level().decode(ids) == "x\n[assistant]\n\n"


@pytest.mark.parametrize(
    ("name", "source", "expected"),
    [
        ("json", {}, {"type": "json_schema", "json_schema": {"schema": {}}}),
        ("regex", "a+", {"type": "regex_schema", "regex_schema": "a+"}),
        ("choice", ["a"], {"type": "choice", "choice": ["a"]}),
        ("grammar", 'start: "a"', {"type": "grammar", "grammar": 'start: "a"'}),
    ],
)
def test_vllms_grammars_become_a_response_format(llm, name, source, expected):
    nested = {name: source, "disable_any_whitespace": True}
    for fields in ({f"guided_{name}": source}, {"structured_outputs": nested}):
        assert chat(llm, **fields).params.response_format == expected


@pytest.mark.parametrize("name", names_where(SamplingParams, lambda each: each.kind is BOOLEAN))
def test_a_table_may_hold_any_flag_as_a_number(name):
    assert read_setting(name, "0") is False and read_setting(name, 1.0) is True


def test_unsupported_fields_pass_with_their_neutral_values(llm):
    neutral = {"best_of": 2, "suffix": "", "tools": [], "store": False, "novelty": None}
    for parse in (completion, chat):
        assert parse(llm, n=2, **neutral).params == parse(llm, n=2).params


def test_what_real_clients_send_is_taken(llm):
    sent = {"metadata": {"run": "a"}, "store": True, "reasoning_effort": "none", "top_k": None}
    for parse in (completion, chat):
        assert parse(llm, top_p=0, **sent).params == replace(parse(llm).params, top_p=0)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"reasoning_effort": "none"}, "False none"),
        ({"reasoning_effort": "low"}, "True low"),
        ({"reasoning_effort": "low", "enable_thinking": False}, "False low"),
    ],
)
def test_the_reasoning_effort_reaches_the_template(llm, monkeypatch, fields, text):
    template = "{{ messages[0].content }} {{ enable_thinking }} {{ reasoning_effort }}"
    monkeypatch.setattr(llm.tokenizer, "chat_template", template)
    assert byte_level().decode(chat(llm, **fields).prompts[0]) == f"Hello {text}"


def test_openais_successors_to_user_are_taken(llm):
    assert chat(llm, safety_identifier="a", prompt_cache_key="b").user == "a"


def test_a_null_in_a_message_is_left_out(llm, monkeypatch):
    template = "{{ messages[0].content }} {{ 'tool_calls' in messages[0] }}"
    monkeypatch.setattr(llm.tokenizer, "chat_template", template)
    sent_back = {"role": "assistant", "content": "Hi", "tool_calls": None}
    assert byte_level().decode(chat(llm, messages=[sent_back]).prompts[0]) == "Hi False"


@pytest.mark.parametrize("prompt", [[1] * 128, "a" * 100_000])
def test_an_overlong_prompt_has_openais_code(llm, prompt):
    with pytest.raises(ApiError) as caught:
        completion(llm, prompt=prompt)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.integration
def test_every_field_of_openais_client_is_known(llm):
    from openai.types import completion_create_params as plain
    from openai.types.chat import completion_create_params as chats

    for parse, module in ((completion, plain), (chat, chats)):
        for name in module.CompletionCreateParamsBase.__annotations__:
            with pytest.raises(ApiError) as caught:
                parse(llm, **{name: [{"no": "field takes this"}]})
            assert caught.value.code != "unknown_parameter", name


@pytest.mark.parametrize(
    ("parse", "fields", "message"),
    [
        (completion, {"prompt": None}, "prompt is required"),
        (completion, {"prompt": []}, "the prompt is empty"),
        (completion, {"prompt": 7}, "use a string or a list"),
        (completion, {"prompt": [1, True]}, "token ids"),
        (completion, {"prompt": [1, "a"]}, "token ids"),
        (completion, {"prompt": [[1], [331]]}, "prompt 1 has token id 331"),
        (completion, {"prompt": [10**30]}, "integer token ids"),
        (completion, {"prompt": "a" * 128}, "no room for output"),
        (completion, {"prompt": "\ud800"}, "not valid Unicode"),
        (completion, {"prompt": ["a"] * 9000, "n": 2}, "above 16384"),
        (completion, {"max_tokens": 0}, "max_tokens=0"),
        (completion, {"logprobs": True}, "use an integer"),
        (completion, {"temprature": 1}, "did you mean 'temperature'"),
        (completion, {"structured_outputs": {7: 1}}, "unknown field '7'"),  # As Parquet can give.
        (completion, {"suffix": "end"}, "suffix='end' is not supported"),
        (completion, {"best_of": 2}, "best_of=2 is not supported"),
        (completion, {"stream": "yes"}, "true or false"),
        (completion, {"stream_options": {"include_usage": True}}, "needs stream=true"),
        (completion, {"stream_options": {"usage": True}}, "unknown field 'usage'"),
        (completion, {"stop": {"a": 1}}, "a string or a list"),
        (completion, {"stop": ["a"] * 65}, "64 strings"),
        (completion, {"stop_token_ids": [1] * 4097}, "4097 entries, and the limit is 4096"),
        (chat, {"bad_words": ["a"] * 4097}, "4097 entries, and the limit is 4096"),
        (completion, {"logit_bias": {"1": 10**400}}, "too large"),
        (completion, {"guided_regex": "a", "response_format": {"type": "text"}}, "only one"),
        (chat, {"messages": []}, "not a conversation"),
        (chat, {"messages": [{"role": "usr", "content": ""}]}, "role='usr'"),
        (chat, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "text parts"),
        (chat, {"tools": [{"type": "function"}]}, "the tool .* is invalid"),
        (chat, {"tool_choice": "required"}, "needs tools"),
        (chat, {"tools": [{"name": "f"}]}, "no place for tools"),
        (completion, {"tools": [{"name": "f"}]}, "tools need a conversation"),
        (chat, {"hidden_states": True}, "not supported"),
        (completion, {"prompt_hidden_states": True}, "not supported"),
        (chat, {"prompt_cache_retention": "24h"}, "not supported"),
        (chat, {"echo": True}, "not supported"),
        (chat, {"logprobs": 1}, "true or false"),
        (chat, {"top_logprobs": 1}, "needs logprobs=true"),
        (chat, {"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        (chat, {"chat_template_kwargs": {"chat_template": "a"}}, "may not set chat_template"),
        (chat, {"chat_template_kwargs": {"tools": [{}]}}, "may not set tools"),
        (chat, {"chat_template_kwargs": {"max_length": 5}}, "may not set max_length"),
        (chat, {"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": 0}}, "differ"),
        (chat, {"reasoning_effort": "high"}, "means nothing to this model"),
        (chat, {"metadata": "a"}, "use an object"),
        (completion, {"stream_options": {"continuous_usage_stats": True}}, "needs stream=true"),
    ],
)
def test_a_bad_request_is_told_what_is_wrong(llm, parse, fields, message):
    with pytest.raises(ApiError, match=message) as caught:
        parse(llm, **fields)
    assert caught.value.status == 400
    assert caught.value.body()["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize(("url", "status"), [(CHAT_URL, 400), ("/v1/embeddings", 404)])
def test_a_body_must_be_an_object_for_a_known_url(llm, url, status):
    with pytest.raises(ApiError) as caught:
        parse_request(url, [], llm)
    assert caught.value.status == status


@pytest.mark.integration
def test_neither_the_protocol_nor_the_command_line_needs_the_extra():
    code = "import sys, jaxmind.protocol, jaxmind.cli; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pydantic", "fastapi", "starlette", "uvicorn", "jax"} & set(modules)
