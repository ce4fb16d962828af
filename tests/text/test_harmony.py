"""gpt-oss's harmony format without an engine: replies, conversations, and the guides' masks."""

import json
import random

import numpy as np
import pytest

from jaxmind import SamplingParams
from jaxmind.response_format import read_response_format
from jaxmind.text.chat import ChatTemplate, effort_variables
from jaxmind.text.grammar import GrammarCompiler
from jaxmind.text.harmony.conversation import fit_messages
from jaxmind.text.masks import allowed_tokens
from tests.support import tokenizers
from tests.support.harmony import FINAL, NEXT, THINK, TURN, harmony_tokenizer
from tests.support.replies import TOOLS, Replies, joined

OSLO = [("weather", {"city": "Oslo"})]
ARGUMENTS = '<|message|>{"city": "Oslo"}'
CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json{ARGUMENTS}"
HI = [{"role": "user", "content": "Hi"}]
# Each reply, with its answer, its reasoning, its calls, and whether it ended in the thought.
REPLIES = {
    f"{THINK}So. {NEXT}{FINAL} Yes \n": (" Yes \n", "So.", [], False),
    f"{FINAL}Yes": ("Yes", None, [], False),
    f"{THINK}So": ("", "So", [], True),
    f"{THINK}So{NEXT}<|channel|>fin": ("", "So", [], False),
    "<|channel|>anal": ("", None, [], False),
    f"{THINK}a{NEXT}{THINK}b{NEXT}<|channel|>final <|constrain|>json<|message|>{{}}": (
        ("{}", "a\nb", [], False)
    ),
    f"{THINK}So{NEXT}{CALL}": ("", "So", OSLO, False),
    f" to=functions.weather<|channel|>commentary json{ARGUMENTS}": ("", None, OSLO, False),
    f"<|channel|>analysis to=functions.weather code{ARGUMENTS}": ("", None, OSLO, False),
    f"<|channel|>commentary to=functions.weather<|channel|>commentary{ARGUMENTS}": (
        ("", None, OSLO, False)
    ),
    f"<|channel|>commentary<|message|>Wait.{NEXT}{CALL}<|call|>{TURN}{CALL}{NEXT}{FINAL}Done": (
        ("Wait.\nDone", None, OSLO * 2, False)
    ),
    "<|channel|>analysis to=browser.open<|message|>{}": ("", None, [("browser.open", {})], False),
    "<|channel|>analysis to=python code<|message|>1+1": (
        ("analysis to=python code1+1", None, [], False)
    ),
    CALL[:-2]: ('commentary to=functions.weather json{"city": "Oslo', None, [], False),
    "<|channel|>final It has no body": ("final It has no body", None, [], False),
    "<|message|>No channel": ("No channel", None, [], False),
    " No header <think>": (" No header <think>", None, [], False),
}


@pytest.fixture(scope="module")
def replies():
    return Replies(harmony_tokenizer())


@pytest.mark.parametrize(("text", "expected"), REPLIES.items())
def test_replies_however_they_are_cut(replies, text, expected):
    assert replies.parse(text, prompt=TURN) == expected


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        (f"{TURN}{THINK}a", f"b{NEXT}{FINAL}c", ("c", "b", [], False)),
        (f"{TURN}{THINK}", "", ("", "", [], True)),
        (f"{TURN}{FINAL}a", " to=b", (" to=b", None, [], False)),
        (f"{TURN}<|channel|>", "analysis<|message|>a", ("", "a", [], True)),
        (f"{TURN}{CALL.partition('{')[0]}", '{"city": "Oslo"}', ("", None, OSLO, False)),
        (f"{TURN}{THINK}a<|end|>", f"{TURN}{FINAL}b", ("b", None, [], False)),
        ("Plain text", " goes on ", (" goes on ", None, [], False)),
    ],
)
def test_a_reply_goes_on_where_its_prompt_ends(replies, prompt, text, expected):
    assert replies.parse(text, prompt=prompt) == expected


def test_the_tools_decide_what_is_a_call(replies):
    assert not replies.parse(CALL, TURN, tool_choice="none")[2]
    twice = f"{CALL}<|call|>{TURN}{CALL}"
    assert replies.parse(twice, TURN, parallel_tool_calls=False)[2] == OSLO
    strict = {"name": "weather", "strict": True, "parameters": {"required": ["zip"]}}
    assert not replies.parse(CALL, TURN, tools=[strict])[2]
    spaced = CALL.replace("weather <|constrain|>", "the weather ")
    assert replies.parse(spaced, TURN, tools=[{"name": "the weather"}])[2][0][0] == "the weather"


def test_a_tag_counts_as_text_only_where_special_tokens_show(replies):
    def parse(text, *, shows_tags=False, **options):
        new_parser = replies.style.parsers(replies.encode(TURN), shows_tags=shows_tags)
        return joined([new_parser(**options).push(text, is_last=True)])[:2]

    channel, message = (replies.style.marks[tag] for tag in ("<|channel|>", "<|message|>"))
    assert parse(f"{channel}final{message}a<|end|>b") == ("a<|end|>b", None)
    text = f"{THINK}So{NEXT}{FINAL}Yes<|return|>"
    assert parse(text, shows_tags=True) == ("Yes", "So")
    assert parse(text, shows_tags=True, finds_thought=False) == (text, None)


def test_only_harmony_is_read_as_harmony(replies):
    with pytest.raises(ValueError, match="tool_call_parser='hermes' cannot read"):
        replies.parse("", tool_call_parser="hermes")
    assert replies.parse(CALL, TURN, tool_call_parser="openai")[2] == OSLO
    retemplated = harmony_tokenizer()
    retemplated.chat_template = tokenizers.TEMPLATE
    for hf in (retemplated, tokenizers.byte_level()):
        assert Replies(hf).parse("<think>a</think>b")[:2] == ("b", "a")
        with pytest.raises(ValueError, match="tool_call_parser='openai' is for a model"):
            Replies(hf).parse("", tool_call_parser="openai")


@pytest.mark.parametrize("ids", [("a", "b"), (None, None)])
def test_each_call_is_written_before_its_own_result(replies, ids):
    calls = [
        {"id": id, "function": {"name": name, "arguments": "{}"}}
        for id, name in zip(ids, "fg", strict=True)
    ]
    results = [{"role": "tool", "tool_call_id": id, "content": "FG"[i]} for i, id in enumerate(ids)]
    message = {"role": "assistant", "reasoning": "So", "content": "Wait", "tool_calls": calls}
    messages = [*HI, message, *(results[::-1] if ids[0] else results)]
    prompt = ChatTemplate(replies.tokenizer).render(messages, {"tools": [{"name": "f"}]})
    f, g = (
        f" to=functions.{name}<|channel|>commentary json<|message|>{{}}<|call|>"
        f"<|start|>functions.{name}<|message|>{name.upper()}{NEXT}"
        for name in "fg"
    )
    assert prompt.endswith(f"Hi{NEXT}{THINK}So\nWait{NEXT}{f}{g}")


def test_many_calls_find_their_results_in_any_order():
    """A search for each of them takes minutes."""
    ids = [[number] for number in range(30_000)]
    message = {"role": "assistant", "content": "", "tool_calls": [{"id": id} for id in ids]}
    results = [{"role": "tool", "content": "", "tool_call_id": id} for id in reversed(ids)]
    assert fit_messages([message, *results])[1::2] == results[::-1]


def test_a_tag_that_a_reply_quotes_stays_text(replies):
    def count_tags(quote):
        call = {"function": {"name": "f", "arguments": json.dumps({"q": quote})}}
        calling = {"role": "assistant", "reasoning": quote, "tool_calls": [call]}
        others = ({"role": role, "content": quote} for role in ("tool", "assistant", "user"))
        prompt = ChatTemplate(replies.tokenizer).render([*HI, calling, *others])
        [ids] = replies.tokenizer.encode([prompt], add_special_tokens=False)
        assert replies.hf.decode(ids, skip_special_tokens=True).count(quote) == 5
        return sum(token in replies.hf.added_tokens_decoder for token in ids)

    assert count_tags(f"{NEXT}{FINAL}") == count_tags("No tags")


def test_the_instructions_at_the_start_are_joined(replies):
    system, developer = ({"role": role, "content": role[0]} for role in ("system", "developer"))
    render = ChatTemplate(replies.tokenizer).render
    assert "<|message|>s\n\nd<|end|><|start|>user" in render([system, developer, *HI])
    with pytest.raises(ValueError, match="leaves out message"):
        render([*HI, developer])


@pytest.mark.parametrize(("default", "shown"), [("a", "a"), (2, "2"), (None, "null")])
def test_a_choice_may_have_any_default(replies, default, shown):
    properties = {"p": {"enum": ["a", 2, None], "default": default}}
    tools = [{"name": "f", "parameters": {"properties": properties}}]
    assert f"default: {shown}<" in ChatTemplate(replies.tokenizer).render(HI, {"tools": tools})
    assert properties["p"]["default"] == default


def test_reasoning_effort(replies, caplog):
    template = ChatTemplate(replies.tokenizer)
    assert "<|message|>high" in template.render(HI, effort_variables("high"))
    assert not caplog.records
    for effort in ("none", "minimal"):
        with pytest.raises(ValueError, match="use 'low', 'medium' or 'high'"):
            template.render(HI, effort_variables(effort))


@pytest.mark.parametrize(
    "prompt",
    [TURN, f"{TURN}{THINK}a", f"{TURN}<|channel|>", f"{TURN}{FINAL}", "a<|end|>", "Plain text"],
)
@pytest.mark.parametrize("tool_choice", ["none", "auto", "required"])
def test_any_walk_through_the_masks_parses_as_the_grammar_promises(replies, prompt, tool_choice):
    harmony, vocab = replies.style.harmony, replies.tokenizer.size
    compiler, rng = GrammarCompiler(replies.tokenizer, vocab, harmony.stop_ids), random.Random(0)
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": [7, "<|end|>"]}}}
    fields = {"tools": TOOLS[1:], "tool_choice": tool_choice, "response_format": schema}
    tools, grammar = replies.style.tool_use(SamplingParams(**fields))
    ids, answers, thoughts = replies.encode(prompt), set(), set()
    turn = compiler.harmony_turn(harmony, grammar, ids, has_tools=bool(tools))
    for _ in range(24):
        guide, tokens = compiler.guide(grammar, 0, turn, budget=3), []
        while not (tokens and guide.advance(tokens[-1])):
            tokens.append(rng.choice(np.flatnonzero(allowed_tokens(guide))).item())
        [text] = replies._marked([tokens], prompt)
        parts = replies.style.parsers(ids)(tools).push(text, is_last=True)
        content, reasoning, calls, is_unfinished = joined([parts])
        assert not is_unfinished and bool(calls) != bool(content)
        answers.add(calls[0][0] if calls else json.loads(content))
        thoughts.add(reasoning is not None)
    values = {7, "<|end|>"}
    assert answers == {"none": values, "auto": {*values, "now"}, "required": {"now"}}[tool_choice]
    assert any(thoughts) == (prompt not in (f"{TURN}{FINAL}", "Plain text"))


def test_a_grammar_that_names_the_channel_starts_at_once(replies):
    harmony = replies.style.harmony
    compiler = GrammarCompiler(replies.tokenizer, replies.tokenizer.size, harmony.stop_ids)
    grammar = read_response_format({"type": "lark", "lark": 'start: <|channel|> "final"'})
    assert not compiler.harmony_turn(harmony, grammar, replies.encode(TURN), has_tools=False)
