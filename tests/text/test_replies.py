"""A reply's reasoning, answer and tool calls, for every cut of the stream."""

import json
from functools import cache
from importlib.util import find_spec

import pytest
from tokenizers import AddedToken

from jaxmind import SamplingParams
from jaxmind.text.grammar import GrammarCompiler
from jaxmind.text.masks import allowed_tokens
from jaxmind.text.replies.reader import Reader
from tests.support import tokenizers
from tests.support.replies import TOOLS, Replies

TAGS = ("<think>", "</think>", "[THINK]", "[/THINK]", "<tool_call>", "</tool_call>")
TAGS += ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>")
TAGS += ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<function_calls>")
TAGS += ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>")
DEEPSEEK_TAGS = [
    f"<\uff5ctool▁{name}\uff5c>"
    for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
]
TAGS += (*DEEPSEEK_TAGS,)
OSLO, NOW = ("weather", {"city": "Oslo"}), ("now", {})
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
LLAMA = CALL.replace("arguments", "parameters")


def deepseek(*calls, separator=""):
    """A bar in a call stands for the tag within it."""
    begin_all, begin, within, end, end_all = DEEPSEEK_TAGS
    written = (begin + call.replace("|", within) + end for call in calls)
    return begin_all + separator.join(written) + end_all


@cache
def model(tags="plain text", template=""):
    hf = tokenizers.byte_level()
    hf.chat_template += template
    if tags != "plain text":
        hf.add_tokens([AddedToken(tag, special=tags == "special tokens") for tag in TAGS])
    return Replies(hf)


@pytest.fixture(params=["plain text", "added tokens", "special tokens"])
def tags(request):
    return request.param


@pytest.mark.parametrize(
    ("prompt", "text", "content", "reasoning", "unfinished"),
    [
        ("Q", " \nPlain <thin 🦜 \n", " \nPlain <thin 🦜 \n", None, False),
        ("Q", "", "", None, False),
        ("Q", "<thi", "<thi", None, False),
        ("Q", "\n<think>\nSo\n\n</thin 🦜\n</think>\n\nYes \n", "Yes \n", "So\n\n</thin 🦜", False),
        ("Q", "<|channel>thought\nSo\n<channel|>Yes", "Yes", "So", False),
        ("Q\n<|channel>thought\n", "So.<channel|>Yes", "Yes", "So.", False),
        ("Q\n<|channel>thought\n<channel|>", "Yes", "Yes", None, False),
        ("Q", "[THINK]a[/THINK][1]", "[1]", "a", False),
        ("Q", "<think>\n\n</think>\n\nYes", "Yes", "", False),
        ("Q\n<think>\n", "So.</think>Yes", "Yes", "So.", False),
        ("Q\n<think>\n", "<think>So.</think>Yes", "Yes", "So.", False),
        ("Q\n<think>\n\n</think>\n", "Yes", "Yes", None, False),
        ("Q", "<think>So, </thi", "", "So, </thi", True),
        ("Q\n<think>", "", "", "", True),
    ],
)
def test_reasoning_is_apart_from_the_answer(tags, prompt, text, content, reasoning, unfinished):
    for tools in (None, TOOLS):
        parts = model(tags).parse(text, prompt, tools=tools, tool_call_parser="hermes")
        assert parts == (content, reasoning, [], unfinished)


def test_a_tag_within_the_answer_opens_no_thought():
    text = "Write <think>a</think> first."
    assert model().parse(text, tools=None) == (text, None, [], False)


@pytest.mark.parametrize(
    ("parser", "text", "content", "calls"),
    [
        ("hermes", f"Wait.\n\n{TAGGED}\n{TAGGED}\n", "Wait.", [OSLO, OSLO]),
        ("hermes", f"Before {TAGGED} after", "Before\nafter", [OSLO]),
        ("hermes", f"<tool_call>{CALL}", "", [OSLO]),
        ("hermes", '<tool_call>{"name": "now"}</tool_call>', "", [NOW]),
        ("hermes", '<tool_call>{"name": "new", "arguments": "{}"}</tool_call>', "", [("new", {})]),
        (
            "hermes",
            '<tool_call>{"arguments": {"a": "}\\"\\\\\n", "b": [-1E3, null]}, "name": "now"}',
            "",
            [("now", {"a": '}"\\\n', "b": [-1000, None]})],
        ),
        (
            "qwen3_xml",
            "<tool_call>\n<function=weather>\n<parameter=city>\n  7\n\n</parameter>\n"
            "<parameter=zip>\n123\n</parameter><parameter=days>2</parameter>\n"
            "<parameter=metric>\nTrue\n</parameter>\n</function>\n</tool_call>",
            "",
            [("weather", {"city": "  7\n", "zip": "123", "days": 2, "metric": True})],
        ),
        (
            "glm45",
            "So.\n<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value> 7</arg_value>\n"
            "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call><tool_call>now</tool_call>",
            "So.",
            [("weather", {"city": " 7", "days": 2}), NOW],
        ),
        (
            "olmo3",
            '<function_calls>weather(city="Oslo")\nnow()\n</function_calls> So.',
            "So.",
            [OSLO, NOW],
        ),
        (
            "olmo3",
            r"""<function_calls>a.b-c(from='\'),</function_calls>', to=(true,None,{'x':-1e3}),)""",
            "",
            [("a.b-c", {"from": "'),</function_calls>", "to": [True, None, {"x": -1000}]})],
        ),
        (
            "gemma4",
            'So.<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_call>call:now{}',
            "So.",
            [OSLO, NOW],
        ),
        (
            "gemma4",
            '<|tool_call>call:a.b-c{x y:<|"|>"}:\\n<<|"|>, 7:[None,-1e3,{<|"|>:<|"|>:true}]}',
            "",
            [("a.b-c", {"x y": '"}:\\n<', "7": [None, -1000, {":": True}]})],
        ),
        ("glm47", "<tool_call>now</tool_call>", "", [NOW]),
        (
            "deepseek_v3",
            "So." + deepseek('function|now\n```json\n{"a": "```"}\n```', "function|{}"),
            "So.",
            [("now", {"a": "```"}), ("function", {})],
        ),
        ("deepseek_v31", deepseek("now|{}").removesuffix(DEEPSEEK_TAGS[-1]), "", [NOW]),
        ("llama3_json", f" {LLAMA}", "", [OSLO]),
        ("llama3_json", f"So: <|python_tag|>{LLAMA}; {LLAMA}", "So:", [OSLO, OSLO]),
        ("mistral", f'[TOOL_CALLS] [{CALL}, {{"name": "now", "id": "a"}}]', "", [OSLO, NOW]),
        (
            "mistral",
            'So.[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]now[CALL_ID]a1[ARGS]{}',
            "So.",
            [OSLO, NOW],
        ),
    ],
)
def test_calls_are_taken_out_of_the_answer(tags, parser, text, content, calls):
    assert model(tags).parse(text, tool_call_parser=parser) == (content, None, calls, False)


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("hermes", f"<tool_call>\n{CALL[:-1]}\n</tool_call>\n"),
        ("hermes", f"So <tool_call>{CALL[:-5]}"),
        ("hermes", f"<tool_call>{CALL} or not</tool_call>"),
        ("hermes", "Use the <tool_call> tag, or <tool_"),
        ("hermes", '<tool_call>{"name": "now", "args": {"a": 1}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": 1e999}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {"a": "\\ud83d"}}</tool_call>'),
        ("hermes", "<tool_call>[]</tool_call>"),
        ("qwen3_xml", "<tool_call><function=now><parameter=a>1</function></tool_call>"),
        ("glm45", "Use the <tool_call> tag"),
        ("glm45", "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>"),
        ("glm45", "<tool_call>weather<arg_key>city</arg_key></tool_call>"),
        ("deepseek_v3", deepseek("function|now\n```json\n{}")),
        ("deepseek_v31", deepseek("now|[1]")),
        ("gemma4", "Use the <|tool_call> tag"),
        ("gemma4", "<|tool_call>call:weather{city:Oslo}<tool_call|>"),
        ("gemma4", '<|tool_call>call:weather{city:<|"|>Oslo}<tool_call|>'),
        ("gemma4", "<|tool_call>call:weather{days:1 2}<tool_call|>"),
        ("gemma4", "<|tool_call>call:weather{days:[1}<tool_call|>"),
        ("gemma4", "<|tool_call>call:now{} or not<tool_call|>"),
        ("olmo3", "<function_calls></function_calls>"),
        ("olmo3", '<function_calls>weather("Oslo")</function_calls>'),
        ("olmo3", "<function_calls>weather(city=Oslo)</function_calls>"),
        ("olmo3", "<function_calls>weather(days=len([1]))</function_calls>"),
        ("olmo3", "<function_calls>weather(hours={1, 2})</function_calls>"),
        pytest.param("olmo3", f"<function_calls>now(a={'9' * 310}+1j)", id="overflow"),
        ("olmo3", '<function_calls>now()\nweather(city="Os'),
        ("llama3_json", '{"name": "Ann", "parameters": {}}'),
        ("llama3_json", f"Write {LLAMA}"),
        ("mistral", "[TOOL_CALLS]now[ARGS]{"),
    ],
)
def test_a_call_that_does_not_parse_stays_in_the_text(tags, parser, text):
    replies = model(tags)
    shown = replies.tokenizer.decode(replies.encode(text))
    assert replies.parse(text, tool_call_parser=parser) == (shown, None, [], False)


def test_a_bad_call_spoils_no_other_and_a_string_may_hold_the_tags():
    bad, quoted = f"<tool_call>{CALL[:-1]}</tool_call>", {"city": "</tool_call><tool_call>"}
    good = f"<tool_call>{json.dumps({'name': 'weather', 'arguments': quoted})}</tool_call>"
    parts = model().parse(bad + good, tool_call_parser="hermes")
    assert parts == (bad, None, [("weather", quoted)], False)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        *(({}, word, word) for word in ("Infinity", "NaN", "1e999", '["\\ud83d"]')),
        ({"type": ["string", "number"]}, "7", 7),
        ({"const": ["a"]}, '["a"]', ["a"]),
    ],
)
def test_an_unquoted_argument_is_json_that_its_schema_allows_or_else_text(schema, text, value):
    tools = [{"name": "f", "parameters": {"properties": {"a": schema}}}]
    call = f"<tool_call><function=f><parameter=a>{text}</parameter></function></tool_call>"
    assert model().parse(call, tools=tools, tool_call_parser="hermes")[2] == [("f", {"a": value})]


def test_a_python_call_may_name_a_tool_with_parentheses():
    text = "<function_calls>time (UTC)(days=1)</function_calls>"
    parts = model().parse(text, tools=[{"name": "time (UTC)"}], tool_call_parser="olmo3")
    assert parts == ("", None, [("time (UTC)", {"days": 1})], False)


def test_only_the_answer_of_a_request_with_tools_has_calls(caplog):
    replies = model(template="{# <tool_call> #}")
    assert replies.parse(f"<think>{TAGGED}</think>{TAGGED}") == ("", TAGGED, [OSLO], False)
    assert replies.parse(TAGGED * 2, parallel_tool_calls=False) == ("", None, [OSLO], False)
    for fields in ({"tools": None}, {"tool_choice": "none"}):
        assert replies.parse(TAGGED, **fields) == (TAGGED, None, [], False)
    assert Replies(tokenizers.byte_level()).parse(TAGGED) == (TAGGED, None, [], False)
    assert "not recognised" in caplog.text


def test_a_strict_functions_call_must_meet_its_schema():
    def parse(city):
        tool = {"name": "weather", "strict": True, "parameters": {"properties": {"city": city}}}
        return model().parse(TAGGED, tools=[tool], tool_call_parser="hermes")

    assert parse({"enum": ["Oslo"]}) == ("", None, [OSLO], False)
    assert parse({"enum": ["Rome"]}) == (TAGGED, None, [], False)
    with pytest.raises(ValueError, match="the parameters of weather are invalid"):
        parse({"$ref": "other.json"})


def test_a_checkpoints_own_response_template_is_followed(caplog):
    hf = tokenizers.byte_level()
    hf.add_tokens(["<|call|>", "<|idea|>", "<|done|>"], special_tokens=True)
    calls = {
        "open_pattern": r"\s*<\|call\|>(?P<name>\w+):",
        "close": [";", "</s>"],
        "content": "json",
        "repeats": True,
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }
    thinking = {"open": "<|idea|>\n", "close": "<|done|>"}
    hf.response_template = {"fields": {"tool_calls": calls, "reasoning_content": thinking}}
    text = '<|idea|>\nSo<|done|>Hi <|call|>now:{; <|call|>now:{};\n<|call|>weather:{"city": "Oslo"}'
    parsed = Replies(hf).parse(text, stop_token="</s>")
    if find_spec("transformers.utils.chat_parsing"):
        assert parsed == ("Hi now:{;", "So", [NOW, OSLO], False)
    else:
        assert "response_template is not used: it needs transformers" in caplog.text


@pytest.mark.parametrize(
    ("start", "unit"),
    [
        ("", " "),
        ("<think>", "</thin"),
        ("", "<tool_call>"),
        ("", TAGGED),
        ("<tool_call>", "["),
        ("<tool_call>", " "),
        ('<tool_call>{"a": "', "\\\\"),
        ("<tool_call><function=now><parameter=a>", "</paramete"),
    ],
)
def test_no_text_piles_up_to_be_read_again(monkeypatch, start, unit):
    sizes, feed = [], Reader.feed

    def measuring_feed(reader, piece):
        feed(reader, piece)
        sizes.append(len(reader._text))

    monkeypatch.setattr(Reader, "feed", measuring_feed)
    style = model().style
    tools, _ = style.tool_use(SamplingParams(tools=TOOLS, tool_call_parser="hermes"))
    parser = style.parsers([1])(tools)
    for character in start + unit * (3000 // len(unit)):
        parser.push(character)
    parser.push("", is_last=True)
    assert max(sizes) <= len("</tool_call>")


@cache
def compiler_of(replies):
    return GrammarCompiler(replies.tokenizer, len(replies.hf), {replies.hf.eos_token_id})


def guide_after(replies, text, **fields):
    """None if the grammar of forced calls refuses one of the text's tokens."""
    params = SamplingParams(**{"tools": TOOLS, "tool_choice": "required", **fields})
    grammar, compiler = replies.style.tool_use(params)[1], compiler_of(replies)
    thought = compiler.thought_before(grammar, replies.encode("Q"), may_open=True)
    guide = compiler.guide(grammar, 0, thought)
    for token in [*replies.encode(text), replies.hf.eos_token_id]:
        if not allowed_tokens(guide)[token]:
            return None
        guide.advance(token)
    return guide


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("", f"{TAGGED}\n{TAGGED}"),
        ("<tool_call><function=", TAGGED),
        ('<|start_header_id|>"parameters": ', LLAMA),
        ("<tool_call><arg_key>", TAGGED),
        (
            "<functions><function_calls>",
            '<function_calls>weather({"city": "Oslo"})\nweather({"city": "Oslo"})</function_calls>',
        ),
        ("<|tool_call>call:", '<|tool_call>call:weather{"city": "Oslo"}<tool_call|>' * 2),
        (DEEPSEEK_TAGS[0], deepseek(*['weather|{"city": "Oslo"}'] * 2)),
        (
            f"{DEEPSEEK_TAGS[0]}```json",
            deepseek(*['function|weather\n```json\n{"city": "Oslo"}\n```'] * 2, separator="\n"),
        ),
        ("[TOOL_CALLS]", f"[TOOL_CALLS][{CALL}, {CALL}]"),
        ("[TOOL_CALLS][ARGS]", '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}' * 2),
    ],
)
def test_a_forced_call_is_in_the_models_format_and_parses(tags, template, text):
    replies, calls = model(tags, f"{{# {template} #}}"), [OSLO] * text.count("Oslo")
    assert guide_after(replies, text)
    assert replies.parse(text, tool_choice="required") == ("", None, calls, False)
    assert bool(guide_after(replies, text, parallel_tool_calls=False)) == (len(calls) == 1)
    for wrong in ("", "Hi", text.replace('"Oslo"', "7"), text.replace("weather", "other")):
        assert not guide_after(replies, wrong)
    now = {"type": "function", "function": {"name": "now"}}
    assert not guide_after(replies, text, tool_choice=now)


def test_a_forced_call_may_follow_a_thought_or_give_way_to_a_schemas_answer():
    replies = model("special tokens")
    assert guide_after(replies, f"<think>Hi</think>\n\n{TAGGED}")
    assert not guide_after(replies, "<think>Hi</think>")
    either = {"tool_choice": "auto", "response_format": {"type": "json_object"}}
    assert guide_after(replies, TAGGED, **either) and guide_after(replies, '{"a": 1}', **either)
    assert not guide_after(replies, "Hi", **either)


def test_a_forced_call_may_follow_a_thought_whose_tag_is_a_token_and_a_word():
    replies = model("special tokens", "{# <|channel>thought <|tool_call>call: #}")
    call = "<|tool_call>call:now{}<tool_call|>"
    assert guide_after(replies, f"<|channel>thought\nHi\n<channel|>{call}")
    assert not guide_after(replies, f"<|channel>final\nHi\n<channel|>{call}")


def test_only_a_hidden_tag_with_a_word_after_it_is_a_header(tags):
    assert model(tags, "{# <|channel>thought #}").style.has_headers == (tags == "special tokens")
    assert not model(tags, "{# <think> #}").style.has_headers


def test_what_cannot_guide_a_call_is_checked_in_each():
    tool = {"name": "weather", "parameters": {"properties": {"city": {"not": {"const": "Oslo"}}}}}
    rome = TAGGED.replace("Oslo", "Rome")
    assert guide_after(model(), rome, tools=[tool]).schema_fault() is None
    for text in (f"{rome}\n{TAGGED}", f"{TAGGED}\n{rome}"):
        assert "city breaks not" in guide_after(model(), text, tools=[tool]).schema_fault()
