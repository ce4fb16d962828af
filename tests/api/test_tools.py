"""Tools and reasoning through the engine. A grammar or a bias makes the random model say a text."""

import json

import pytest
from tokenizers import AddedToken

from jaxmind import LLM, SamplingParams
from jaxmind.protocol import CHAT_URL, ApiError, ResponseStream, build_response, parse_request
from jaxmind.protocol.columns import Columns
from jaxmind.protocol.plain import RowParser, check_samples, reply_fields
from tests.support import templates, tokenizers
from tests.support.checkpoints import SMALL
from tests.support.replies import joined

HI = [{"role": "user", "content": "Hi"}]
PARAMETERS = {"properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in "fg"
]
G = {"type": "function", "function": {"name": "g"}}
TAGS = ("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]")
TEMPLATE = """
{%- if tools %}{{ tools | length }}{% endif %}
{%- for m in messages %}{{ m.content }}
{%- for call in m.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[ARGS]{% endfor %}</s>
{%- endfor %}"""


@pytest.fixture(scope="module")
def mistral(tiny, tmp_path_factory):
    """All its tags are special tokens."""
    hf, folder = tokenizers.byte_level(), tmp_path_factory.mktemp("mistral")
    hf.add_tokens([AddedToken(tag, special=True) for tag in TAGS])
    hf.chat_template = TEMPLATE
    hf.save_pretrained(tiny().copy(folder))
    with LLM(folder, decode_burst=3, **SMALL) as llm:
        yield llm


def saying(*parts):
    """A grammar of one text, in which the tags are tokens."""
    rule = " ".join(f"<[{260 + TAGS.index(p)}]>" if p in TAGS else json.dumps(p) for p in parts)
    return {"type": "lark", "lark": f"start: {rule}"}


def liking(llm, *tokens):
    """A bias under which the model prefers these tokens, the first one most."""
    ids = llm.tokenizer.convert_tokens_to_ids(list(tokens))
    return {token: 100 - 30 * rank for rank, token in enumerate(ids)}


def run(llm, prompt, **fields):
    params = SamplingParams(**{"temperature": 0, "seed": 0, **fields})
    [output] = llm.generate([prompt], params)
    deltas = list(llm.stream([prompt], params))
    assert joined(deltas) == joined([output])
    assert "".join(delta.text for delta in deltas) == output.text
    assert [call for delta in deltas for call in delta.tool_calls] == output.tool_calls
    return output


@pytest.mark.parametrize("stop", [None, "zz"])
def test_special_tags_are_parsed_and_stay_out_of_the_text(mistral, stop):
    said = saying("[THINK]", "So", "[/THINK]", "Oz", "[TOOL_CALLS]", "f", "[ARGS]", '{"n":1}')
    output = run(mistral, "a", tools=TOOLS, response_format=said, stop=stop)
    assert (output.text, output.finish_reason) == ('SoOzf{"n":1}', "stop")
    assert joined([output]) == ("Oz", "So", [("f", {"n": 1})], False)
    [call] = output.tool_calls
    assert call["type"] == "function" and len(call["id"]) == 9 and call["id"].isalnum()


def test_a_forced_call_meets_its_schema(mistral):
    bias = {mistral.tokenizer.convert_tokens_to_ids("[THINK]"): -100}
    params = SamplingParams(n=4, seed=0, logit_bias=bias, parallel_tool_calls=False)
    for choice, names in (("required", {"f", "g"}), (G, {"g"})):
        [output] = mistral.chat(HI, params, tools=TOOLS, tool_choice=choice)
        for sample in output.samples:
            content, _, [(name, arguments)], _ = joined([sample])
            assert not content and name in names and arguments in ({"n": 1}, {"n": 2})
        assert len({sample.tool_calls[0]["id"] for sample in output.samples}) == 4


def test_a_model_thinks_before_a_forced_call_within_its_budget(mistral):
    bias = liking(mistral, "[THINK]", "a", "[TOOL_CALLS]")
    fields = {"tools": TOOLS, "tool_choice": G, "logit_bias": bias, "bad_words": ["[THINK][THINK]"]}
    output = run(mistral, "a", thinking_token_budget=1, **fields)
    assert output.reasoning == "a" and output.tool_calls[0]["function"]["name"] == "g"
    cut = run(mistral, "a", max_tokens=4, **fields)
    assert (cut.finish_reason, cut.reasoning_unfinished, cut.content) == ("length", True, "")
    with pytest.raises(ValueError, match="before it had finished its tool calls"):
        check_samples([cut], SamplingParams(**fields))


def test_a_budget_closes_the_thought_and_changes_nothing_else(llm):
    fields = {"max_tokens": 20, "ignore_eos": True, "temperature": 1}
    free = run(llm, "<think>", **fields)
    end_tag = llm.tokenizer.encode("</think>", add_special_tokens=False)
    assert free.reasoning_unfinished
    for budget in (0, 5):
        output = run(llm, "<think>", thinking_token_budget=budget, **fields)
        assert output.token_ids[: budget + len(end_tag)] == free.token_ids[:budget] + end_tag
        assert not output.reasoning_unfinished and len(output.token_ids) == 20
    for prompt in ("a", "<think></think>"):
        unthinking = run(llm, prompt, thinking_token_budget=0, **fields)
        assert unthinking.token_ids == run(llm, prompt, **fields).token_ids


@pytest.mark.parametrize("stop", [None, "zz"])
def test_a_character_that_the_budget_cuts_stays_out_of_the_answer(mistral, stop):
    [first_byte, *_] = mistral.tokenizer.encode("🦜", add_special_tokens=False)
    fields = {"logit_bias": {first_byte: 100}, "thinking_token_budget": 1, "stop": stop}
    output = run(mistral, "[THINK]", response_format=saying("7"), **fields)
    assert (output.reasoning, output.content) == ("\ufffd", "7")


def test_stops_can_spare_the_thinking(llm):
    said = {"type": "regex_schema", "regex_schema": r"<think>a\nb</think>\n\nc(\nd)?"}
    fields = {"response_format": said, "stop": "\n", "logit_bias": liking(llm, "Ċ")}
    spared = run(llm, "a", spare_thinking=True, **fields)
    assert joined([spared]) == ("c", "a\nb", [], False) and spared.finish_reason == "stop"
    stopped = run(llm, "<think>", stop="aa", logit_bias=liking(llm, "a"))
    assert (stopped.finish_reason, stopped.reasoning_unfinished) == ("stop", True)
    assert reply_fields(stopped) == {"text": "", "reasoning_unfinished": True}
    assert run(llm, "b", stop="aa", logit_bias=liking(llm, "a"), spare_thinking=True).text == ""


def test_a_schema_can_spare_the_thinking(llm):
    seven = {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}
    fields = {"response_format": seven, "logit_bias": liking(llm, "<", "7")}
    assert run(llm, "a", **fields).text == "7"
    assert run(llm, "a", spare_thinking=True, max_tokens=9, **fields).text == "<think><<"
    assert run(llm, "<think>\n</think>\n", spare_thinking=True, **fields).text == "7"
    assert joined([run(llm, "a", thinking_token_budget=2, **fields)]) == ("7", "<", [], False)


def test_chat_takes_vllms_keywords(llm):
    def weather(city: str):
        """Tells the weather.

        Args:
            city: Where.
        """

    def prompt(messages=HI, **keywords):
        [output] = llm.chat(messages, SamplingParams(max_tokens=1), **keywords)
        return llm.tokenizer.decode(output.prompt_token_ids)

    hermes = {"chat_template": templates.HERMES}
    assert prompt(tools=[weather], **hermes) == "[tools]weather\n[user]Hi[assistant]"
    assert prompt(tools=TOOLS, tool_choice="none", **hermes) == "[user]Hi[assistant]"
    assert prompt(add_generation_prompt=False) == "<s>[user]Hi\n"
    assert prompt(continue_final_message=True) == "<s>[user]Hi"

    call = '<tool_call>{"name": "f"}'
    params = SamplingParams(response_format={"type": "choice", "choice": [call]})
    assert joined(llm.chat(HI, params, tools=TOOLS, **hermes)) == ("", None, [("f", {})], False)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": TOOLS[:1], "tool_choice": G}, "names 'g', which is not a tool: there are f"),
        ({"tools": TOOLS, "tool_choice": "g"}, "tool_choice='g' is invalid"),
        ({"tools": TOOLS[0]}, "use a list"),
        ({"tools": [{"type": "web_search"}]}, "the tool .* is invalid"),
        ({"tools": [{"name": 'a"b'}]}, "name .* is invalid"),
        ({"tools": [{"name": "f", "parameters": "{}"}]}, "use a JSON Schema"),
        ({"tools": [len]}, "cannot be a tool"),
        ({"tools": TOOLS * 513}, "the limit is 1024"),
        ({"tools": TOOLS, "chat_template_kwargs": {"tools": TOOLS[:1]}}, "give one"),
        ({"add_generation_prompt": "no"}, "add_generation_prompt='no' is invalid"),
    ],
)
def test_bad_tools_are_refused(mistral, keywords, message):
    with pytest.raises(ValueError, match=message):
        mistral.chat(HI, **keywords)


def respond(llm, **fields):
    """The whole choice, and the choices of its stream."""
    request = parse_request(CHAT_URL, {"messages": HI, "seed": 0, **fields}, llm)
    deltas, stream = list(llm.stream(request.prompts, request.params)), ResponseStream(request, llm)
    [output] = llm.generate(request.prompts, request.params)
    whole = type(deltas[0])(**vars(deltas[0]) | vars(output.samples[0]))
    chunks = [chunk for delta in deltas for chunk in stream.chunks(0, delta)]
    return build_response(request, [[whole]], llm)["choices"][0], [c["choices"][0] for c in chunks]


def test_responses_and_rows_have_the_same_parts(mistral):
    call = ("[TOOL_CALLS]", "f", "[ARGS]", "{}")
    fields = {"tools": TOOLS, "response_format": saying("[THINK]", "So", "[/THINK]", *call, *call)}
    whole, parts = respond(mistral, **fields)
    message, calls = whole["message"], whole["message"]["tool_calls"]
    assert (message["content"], message["reasoning"], len(calls)) == (None, "So", 2)
    assert whole["finish_reason"] == parts[-1]["finish_reason"] == "tool_calls"
    assert "".join(part["delta"].get("reasoning_content", "") for part in parts) == "So"
    streamed = [call for part in parts for call in part["delta"].get("tool_calls", [])]
    assert streamed == [{"index": i, **call} for i, call in enumerate(calls)]
    assert "reasoning" not in respond(mistral, include_reasoning=False, **fields)[0]["message"]

    row = RowParser(Columns()).parse({"messages": HI, "seed": 0}, "json", fields, mistral)
    [output] = mistral.generate([row.prompt], row.params)
    assert reply_fields(output) == {"text": "", "reasoning": "So", "tool_calls": calls}

    whole, parts = respond(mistral, max_tokens=2, **fields)
    assert (whole["message"]["content"], whole["finish_reason"]) == (None, "length")
    assert whole["reasoning_unfinished"] and parts[-1]["reasoning_unfinished"]


def test_a_bad_schema_fails_only_a_forced_call(mistral):
    tools = [{"name": "f", "parameters": {"properties": {"a": {"$ref": "other.json"}}}}]
    assert respond(mistral, tools=tools, max_tokens=1)[0]["finish_reason"] == "length"
    with pytest.raises(ApiError, match="a schema in tools is invalid") as refusal:
        respond(mistral, tools=tools, tool_choice="required")
    assert (refusal.value.status, refusal.value.param) == (400, "tools")


def test_the_thought_can_stay_in_the_answer(llm):
    text = "<think>\nSo.</think>\n<answer>7</answer>"
    fields = {"response_format": saying(text), "separate_reasoning": False}
    assert joined([run(llm, "a", **fields)]) == (text, None, [], False)
    whole, parts = respond(llm, **fields)
    assert whole["message"]["content"] == "".join(p["delta"]["content"] for p in parts) == text
    opened = run(llm, "<think>", max_tokens=3, separate_reasoning=False)
    assert opened.text and joined([opened]) == (opened.text, None, [], False)
