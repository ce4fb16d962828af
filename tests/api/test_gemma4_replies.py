"""Gemma 4's thoughts through the entry points that keep a history, and under a budget. The format
goes with the tokenizer, so the tiny Llama will do. A grammar or a bias makes it speak."""

import io
import json
from contextlib import nullcontext

import pytest
from tokenizers import AddedToken

from jaxmind import LLM, GenerationConfig, SamplingParams, TurbomindEngineConfig, pipeline
from jaxmind.cli import main
from tests.api.test_tools import HI, TOOLS, G, liking
from tests.support import tokenizers
from tests.support.checkpoints import SMALL
from tests.support.replies import joined

TAGS = "<|channel>", "<channel|>", "<|turn>", "<turn|>", "<|tool_call>", "<tool_call|>", '<|"|>'
TEMPLATE = """{# <|tool_call>call: #}{% if tools %}{{ tools | length }}{% endif %}
{%- for m in messages %}<|turn>{{ m.content }}<turn|>{% endfor %}<|turn>
{%- if thinks is false %}{{ '<|channel>thought\\n<channel|>' }}{% endif %}"""
ANSWERING = {"type": "lark", "lark": r'start: <[260]> "thought\nSo\n" <[261]> "Oz"'}


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    hf, folder = tokenizers.byte_level(), tiny().copy(tmp_path_factory.mktemp("gemma4"))
    hf.add_tokens([AddedToken(tag, special=True) for tag in TAGS])
    hf.chat_template = TEMPLATE
    hf.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def gemma(folder):
    with LLM(folder, decode_burst=3, **SMALL) as llm:
        yield llm


def test_the_chat_command_prints_and_remembers_only_the_answer(gemma, monkeypatch, capsys):
    asked, encode = [], gemma.encode_chats

    def noting(conversations, *arguments, **keywords):
        asked.append([message["content"] for message in conversations[0]])
        return encode(conversations, *arguments, **keywords)

    monkeypatch.setattr(gemma, "encode_chats", noting)
    monkeypatch.setattr("jaxmind.LLM", lambda *_, **__: nullcontext(gemma))
    monkeypatch.setattr("sys.stdin", io.StringIO("a\nb\n"))
    main(["chat", "model", f"--response-format={json.dumps(ANSWERING)}"])
    printed = capsys.readouterr()
    assert (printed.out, printed.err, asked[-1]) == ("Oz\nOz\n", "So\nSo\n", ["a", "Oz", "b"])


def test_a_forced_call_follows_a_thought_that_the_model_opens_and_a_budget_ends(gemma):
    # The penalty makes the tag, once written, give way to the letter.
    taste = {"logit_bias": liking(gemma, TAGS[0], "a"), "repetition_penalty": 2}
    params = SamplingParams(0, 80, thinking_token_budget=1, **taste)
    [output] = gemma.chat(HI, params, tools=TOOLS, tool_choice=G)
    content, reasoning, [(name, _)], unfinished = joined([output])
    assert (content, reasoning, name, unfinished) == ("", "a", "g", False)

    variables = {"chat_template_kwargs": {"thinks": False}}
    [output] = gemma.chat(HI, params, tools=TOOLS, tool_choice=G, **variables)
    assert gemma.tokenizer.decode(output.token_ids).startswith("<|tool_call>call:g{")


@pytest.mark.integration
@pytest.mark.cpu_defaults
def test_a_pipeline_keeps_only_answers_in_its_history(folder):
    with pipeline(folder, TurbomindEngineConfig(session_len=200, max_batch_size=2)) as pipe:
        for skips in (True, False):
            answering = GenerationConfig(response_format=ANSWERING, skip_special_tokens=skips)
            session = pipe.chat("Hi", gen_config=answering)
            list(pipe.chat("And?", session, answering, stream_response=True))
            assert session.history == [("Hi", "Oz"), ("And?", "Oz")]
            assert joined([session.response]) == ("Oz", "So", [], False)
