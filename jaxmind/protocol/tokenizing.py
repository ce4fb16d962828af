"""The requests that only ask the tokenizer, in vLLM's shapes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxmind.protocol.errors import ApiError, refusing_bad_input
from jaxmind.protocol.fields import Fields
from jaxmind.protocol.reader import open_request
from jaxmind.protocol.requests import read_clients_chat
from jaxmind.protocol.response_size import MAX_RESPONSE_BYTES, too_large
from jaxmind.sampling_params import SamplingParams
from jaxmind.text.chat import showing_tools
from jaxmind.text.tokenizer import Tokenizer
from jaxmind.validation import check_int

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM

TOKENIZE_URL, DETOKENIZE_URL = "/tokenize", "/detokenize"

# A client may count a text that is longer than the context, to know how much to cut. Tokenizing
# takes about 100 bytes for each character, so there is a limit all the same.
MAX_CHARACTERS = 1 << 21


def tokenize(given: object, llm: "LLM", check_model: Callable[[str], None]) -> dict[str, Any]:
    """The ids that a completion of `prompt`, or a chat of `messages`, would run."""
    body, tokenizer = _open(given, llm, check_model)
    with_strings = body.take("return_token_strs", bool, default=False)
    with refusing_bad_input():
        text = body.take("prompt", str)
        add_special_tokens = body.take("add_special_tokens", bool, default=text is not None)
        if (text is None) == (not body.has("messages")):
            raise ApiError("give either prompt or messages", param="prompt")
        if text is None:
            text = _render_chat(body, llm)
        body.finish({})
        if len(text) > MAX_CHARACTERS:
            raise ApiError(
                f"the text has {len(text)} characters, and the limit is {MAX_CHARACTERS}: split it"
            )
        [tokens] = tokenizer.encode([text], add_special_tokens=add_special_tokens)
    return {
        "count": len(tokens),
        "max_model_len": llm.max_model_len,
        "tokens": tokens,
        "token_strs": tokenizer.hf.convert_ids_to_tokens(tokens) if with_strings else None,
    }


def detokenize(given: object, llm: "LLM", check_model: Callable[[str], None]) -> dict[str, Any]:
    """The text of `tokens`, with its special tokens."""
    body, tokenizer = _open(given, llm, check_model)
    tokens = body.require("tokens", list)
    body.finish({})
    if len(tokens) * tokenizer.longest_token > MAX_RESPONSE_BYTES:
        raise too_large(f"{len(tokens)} tokens could make too long a text", "send fewer")
    with refusing_bad_input():
        for token in tokens:
            if type(token) is not int or not 0 <= token < tokenizer.size:
                check_int("a token", token, 0, tokenizer.size - 1)
    return {"prompt": tokenizer.decode_with_special(tokens)}


def _open(
    given: object, llm: "LLM", check_model: Callable[[str], None]
) -> tuple[Fields, Tokenizer]:
    body = open_request(given)
    if model := body.take("model", str):
        check_model(model)
    if llm.codec is None:
        raise ApiError("this model has no tokenizer")
    return body, llm.codec


def _render_chat(body: Fields, llm: "LLM") -> str:
    chat = read_clients_chat(body, llm)
    params = SamplingParams(tools=body.take("tools", list), tool_choice=body.take("tool_choice"))
    return llm.chat_template.render(chat.messages, showing_tools(chat.variables, params))
