"""gpt-oss's replies through each entry point. A grammar or a bias makes the random model speak."""

import io
import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from jaxmind import LLM, GenerationConfig, SamplingParams, TurbomindEngineConfig, pipeline
from jaxmind.cli import main
from jaxmind.protocol import ApiError
from jaxmind.protocol.columns import Columns
from jaxmind.protocol.plain import RowParser, reply_fields
from tests.api.test_tools import HI, TOOLS, G, liking, respond, run
from tests.support.checkpoints import SMALL
from tests.support.harmony import FINAL, NEXT, THINK, TURN, harmony_tokenizer, saying
from tests.support.replies import joined

CALL = '<|channel|>commentary to=functions.g <|constrain|>json<|message|>{"n":1}'
ANSWERING, CALLING = (saying(f"{THINK}So{NEXT}{end}") for end in (f"{FINAL}Oz", CALL))
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"enum": [[1], [2]]}}}


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    """The format goes with the tokenizer, so the tiny Llama will do, and its programs are built."""
    folder = tiny().copy(tmp_path_factory.mktemp("harmony"))
    harmony_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def oss(folder):
    with LLM(folder, decode_burst=3, **SMALL) as llm:
        yield llm


@pytest.mark.parametrize("fields", [{}, {"stop": "zz"}, {"skip_special_tokens": False}], ids=str)
def test_channels_become_parts(oss, fields):
    output = run(oss, TURN, response_format=ANSWERING, **fields)
    assert joined([output]) == ("Oz", "So", [], False)
    output = run(oss, TURN, response_format=CALLING, tools=TOOLS, **fields)
    assert joined([output]) == ("", "So", [("g", {"n": 1})], False)


@pytest.mark.parametrize(("tag", "length"), [("<|call|>", 1), ("<|return|>", 1), ("<|end|>", 3)])
def test_a_call_or_a_return_ends_the_turn_though_no_config_says_so(oss, tag, length):
    assert len(run(oss, TURN, logit_bias=liking(oss, tag), max_tokens=3).token_ids) == length


def test_stops_can_spare_the_thought_and_the_headers(oss):
    said = saying(f"{THINK}So{NEXT}{FINAL}Oz is")
    with_stop = SamplingParams(0, response_format=said, stop=["S", "i"], spare_thinking=True)
    [output] = oss.chat(HI, with_stop)
    assert (output.reasoning, output.content) == ("So", "Oz ")


@pytest.mark.parametrize("budget", [0, 3])
def test_a_budget_leads_on_to_the_final_channel(oss, budget):
    fields = {"logit_bias": liking(oss, "a"), "thinking_token_budget": budget}
    expected = f"{THINK}{'a' * budget}{NEXT}{FINAL}aa"
    count = len(oss.tokenizer.encode(expected, add_special_tokens=False))
    output = run(oss, TURN, max_tokens=count, **fields)
    assert oss.tokenizer.decode(output.token_ids) == expected
    assert joined([output]) == ("aa", "a" * budget, [], False)


def test_with_tools_a_spent_budget_still_allows_a_call(oss):
    fields = {"logit_bias": liking(oss, "a", "c"), "thinking_token_budget": 0, "max_tokens": 34}
    assert "<|channel|>commentary" in oss.tokenizer.decode(
        run(oss, TURN, tools=TOOLS, **fields).token_ids
    )


def test_grammars_hold_after_the_thought(oss):
    fields = {"logit_bias": liking(oss, "a"), "thinking_token_budget": 2, "max_tokens": 80}
    output = run(oss, TURN, response_format=SCHEMA, **fields)
    assert (output.reasoning, output.finish_reason) == ("aa", "stop")
    assert json.loads(output.content) in ([1], [2])
    content, reasoning, [(name, arguments)], _ = joined(
        oss.chat(HI, SamplingParams(0, **fields), tools=TOOLS, tool_choice=G)
    )
    assert (content, reasoning, name) == ("", "aa", "g") and arguments["n"] in (1, 2)
    fields |= {"thinking_token_budget": None, "max_tokens": 14}
    endless = run(oss, TURN, response_format=SCHEMA, **fields)
    assert joined([endless]) == ("", "aaaa", [], True)


def test_a_tool_loop_in_the_servers_and_the_batchs_protocol(oss):
    whole, parts = respond(oss, tools=TOOLS, response_format=CALLING, reasoning_effort="low")
    message, [call] = whole["message"], whole["message"]["tool_calls"]
    assert (message["content"], message["reasoning"]) == (None, "So")
    assert whole["finish_reason"] == parts[-1]["finish_reason"] == "tool_calls"

    messages = [*HI, message, {"role": "tool", "tool_call_id": call["id"], "content": "<|end|>"}]
    defaults = {"tools": TOOLS, "response_format": saying(f"{FINAL}Oz"), "max_tokens": 9}
    [prompt] = oss.encode_chats([messages[1:]], {"reasoning_effort": "low"})
    assert oss.tokenizer.decode(prompt).endswith(
        f'{THINK}So{NEXT} to=functions.g<|channel|>commentary json<|message|>{{"n": 1}}<|call|>'
        f"<|start|>functions.g<|message|><|end|>{NEXT}"
    )
    assert prompt.count(oss.tokenizer.convert_tokens_to_ids("<|end|>")) == 3

    defaults |= {"response_format": ANSWERING, "max_tokens": 50}
    row = RowParser(Columns()).parse({"messages": HI}, "json", defaults, oss)
    [output] = oss.generate([row.prompt], row.params)
    assert reply_fields(output) == {"text": "Oz", "reasoning": "So"}
    with pytest.raises((ApiError, ValueError), match="reasoning_effort='none' means nothing"):
        respond(oss, reasoning_effort="none")


def test_the_chat_command_prints_and_remembers_only_the_answer(oss, monkeypatch, capsys):
    asked, encode = [], oss.encode_chats

    def noting(conversations, *arguments, **keywords):
        asked.append([message["content"] for message in conversations[0]])
        return encode(conversations, *arguments, **keywords)

    monkeypatch.setattr(oss, "encode_chats", noting)
    monkeypatch.setattr("jaxmind.LLM", lambda *_, **__: nullcontext(oss))
    monkeypatch.setattr("sys.stdin", io.StringIO("a\nb\n"))
    main(["chat", "model", f"--response-format={json.dumps(ANSWERING)}"])
    printed = capsys.readouterr()
    assert (printed.out, printed.err, asked[-1]) == ("Oz\nOz\n", "So\nSo\n", ["a", "Oz", "b"])


@pytest.mark.integration
@pytest.mark.cpu_defaults
def test_lm_eval_scores_the_answer_and_stops_only_there(folder):
    from jaxmind.integrations.lm_eval import JaxmindLM

    def ask(prompt, text, length=50):
        said = saying(text)
        said["lark"] += ' ". No"?'  # Optional, since a stop must leave a grammar satisfied.
        options = {"response_format": said, "logit_bias": liking(llm, "."), "until": [".", "n"]}
        return SimpleNamespace(args=(prompt, options | {"max_gen_toks": length}))

    reply = f"{THINK}So. Then{NEXT}{FINAL}Oz"
    with LLM(folder, **SMALL) as llm:
        requests = [ask(TURN, reply), ask(TURN, reply, length=15), ask("Plain", "Oz")]
        for think_end_token in (None, "<|message|>"):
            lm = JaxmindLM(llm, think_end_token=think_end_token)
            assert lm.generate_until(requests) == ["Oz", "", "Oz"]
            assert lm.truncated["thoughts"] == 1


@pytest.mark.integration
@pytest.mark.cpu_defaults
@pytest.mark.parametrize("skips", [True, False])
def test_a_pipeline_gives_the_parts_and_keeps_only_answers_in_its_history(folder, skips):
    calling, answering = (
        GenerationConfig(response_format=said, skip_special_tokens=skips)
        for said in (CALLING, ANSWERING)
    )
    with pipeline(folder, TurbomindEngineConfig(session_len=200, max_batch_size=2)) as pipe:
        response = pipe("Hi", calling, tools=TOOLS, reasoning_effort="high")
        assert joined([response]) == ("", "So", [("g", {"n": 1})], False)
        streamed = list(pipe.stream_infer("Hi", gen_config=calling, tools=TOOLS))
        assert len(streamed) > 1 and joined(streamed) == joined([response])
        session = pipe.chat("Hi", gen_config=answering)
        for _ in pipe.chat("And?", session, answering, stream_response=True):
            pass
        assert session.history == [("Hi", "Oz"), ("And?", "Oz")]
        assert joined([session.response]) == ("Oz", "So", [], False)
