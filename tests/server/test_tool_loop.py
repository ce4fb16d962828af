"""Tools, reasoning and the tokenizer's routes, with the real command and the real client."""

import json

import pytest
from pydantic import BaseModel

from tests.server.harness import HELLO, MARKS, NAME, server_process
from tests.support import templates, tokenizers

pytestmark = MARKS

FLAGS = [f"--served-model-name={NAME}", "--max-body-bytes=4000", "--max-num-seqs=4"]
FLAGS += ["--max-model-len=400", "--allow-long-max-model-len", "--num-kvcache-blocks=64"]


class Weather(BaseModel):
    metric: bool


@pytest.fixture(scope="module")
def hf():
    hf = tokenizers.byte_level()
    hf.chat_template = templates.HERMES
    return hf


@pytest.fixture(scope="module")
def served(tiny, hf, tmp_path_factory):
    folder = tiny().copy(tmp_path_factory.mktemp("caller"))
    hf.save_pretrained(folder)
    with server_process(folder, tmp_path_factory.mktemp("serve") / "log", FLAGS, "key") as served:
        yield served
        served.wait_until_empty()


@pytest.fixture(scope="module")
def tools():
    from openai import pydantic_function_tool

    return [pydantic_function_tool(Weather, name="weather")]


def post(served, path, body, *headers):
    status, text = served.ask("POST", path, body, *headers)
    return status, json.loads(text)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_tool_loop_of_two_turns(served, hf, tools, streamed, tool_choice):
    def turn(messages, extra, **fields):
        completions = served.client.chat.completions
        extra |= {"enable_thinking": True, "thinking_token_budget": 4, "return_token_ids": True}
        extra["logit_bias"] = {hf.convert_tokens_to_ids("a"): 100}
        fields |= {"model": NAME, "messages": messages, "tools": tools, "extra_body": extra}
        if not streamed:
            return completions.create(**fields)
        with completions.stream(**fields) as stream:
            return stream.get_final_completion()

    written = '<tool_call>{"name": "weather", "arguments": {"metric": true}}</tool_call>'
    # Under "auto", a grammar of that one text stands in for a model that knows how to call.
    forced = {"guided_choice": [written]} if tool_choice == "auto" else {}
    [choice] = turn(HELLO, forced, tool_choice=tool_choice, parallel_tool_calls=False).choices
    message, [call] = choice.message, choice.message.tool_calls
    assert (choice.finish_reason, message.reasoning) == ("tool_calls", "aaaa")
    assert not message.content and (call.type, call.function.name) == ("function", "weather")
    arguments = Weather.model_validate_json(call.function.arguments).model_dump()

    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain</s>"}
    second = turn([*HELLO, message, result], {"guided_choice": ["It rains."]})
    [choice] = second.choices
    assert (choice.finish_reason, choice.message.content) == ("stop", "It rains.")
    assert not choice.message.tool_calls
    prompt = hf.decode(second.prompt_token_ids)
    assert json.dumps(arguments) in prompt and prompt.endswith("[tool]Rain</s>[assistant]<think>")
    assert hf.eos_token_id not in second.prompt_token_ids


def test_tokenize_and_detokenize(served, hf, tools):
    text = "é🦜</s>" * 100  # Longer than the context.
    ids = hf.encode(text)
    expected = {"count": len(ids), "max_model_len": 400, "tokens": ids, "token_strs": None}
    assert post(served, "/tokenize", {"model": NAME, "prompt": text}) == (200, expected)
    assert post(served, "/detokenize", {"tokens": ids}) == (200, {"prompt": f"<s>{text}"})
    bare = {"prompt": "END!", "add_special_tokens": False, "return_token_strs": True}
    assert post(served, "/tokenize", bare)[1]["token_strs"] == ["EN", "D!"]
    chat = hf.apply_chat_template(HELLO, tools=tools, add_generation_prompt=True)["input_ids"]
    assert post(served, "/tokenize", {"messages": HELLO, "tools": tools})[1]["tokens"] == chat


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/tokenize", {}, 400),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, 400),
        ("/tokenize", {"prompt": "\ud83d"}, 400),
        ("/tokenize", {"messages": HELLO, "chat_template": "a"}, 400),
        ("/tokenize", {"messages": HELLO, "chat_template_kwargs": {"chat_template": "a"}}, 400),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404),
        ("/tokenize", {"prompt": "a" * 4000}, 413),
        ("/detokenize", {"tokens": [260]}, 400),
        ("/detokenize", {"tokens": [-1]}, 400),
        ("/detokenize", {"tokens": [True]}, 400),
        ("/detokenize", {"tokens": [1] * 2000}, 413),
    ],
)
def test_the_tokenizers_routes_refuse_as_the_others_do(served, path, body, status):
    answer = post(served, path, body)
    assert answer[0] == status and answer[1]["error"]["message"]
    assert post(served, path, {}, {})[0] == 401
