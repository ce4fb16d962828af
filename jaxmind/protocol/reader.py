"""Reads what a plain row and the body of an HTTP request share: how to sample, and how to chat.

Each field is applied or refused. A caller takes its own fields, and ends with `refuse_the_rest`.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxmind.lora_request import check_known_adapter
from jaxmind.protocol.errors import ApiError
from jaxmind.protocol.field_names import (
    ALIASES,
    GRAMMARS,
    REQUEST_FIELDS,
    UNSUPPORTED,
    UNSUPPORTED_SERVICES,
)
from jaxmind.protocol.fields import Fields
from jaxmind.sampling_params import MAX_LOGPROBS, SamplingParams
from jaxmind.text.chat import effort_variables, showing_tools
from jaxmind.text.messages import Message, read_messages, standard_role
from jaxmind.tools import callable_functions
from jaxmind.validation import brief, check_count, check_int

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM

# JSON types that are required here, since SamplingParams takes any iterable, and 1 for true.
_KINDS: dict[str, tuple[type, ...]] = {
    "stop": (str, list),
    "stop_token_ids": (list,),
    "bad_words": (list,),
    "ignore_eos": (bool,),
    "max_tokens": (int,),
    "allowed_token_ids": (list,),
    "skip_special_tokens": (bool,),
    "spaces_between_special_tokens": (bool,),
    "include_stop_str_in_output": (bool,),
    "spare_thinking": (bool,),
    "separate_reasoning": (bool,),
    "tools": (list,),
    "parallel_tool_calls": (bool,),
}
# SamplingParams takes any number of stops, but a request shares the engine with other people's.
_MAX_STOP_ENTRIES = 4096
_TEMPLATE_FLAGS = ("enable_thinking", "add_generation_prompt", "continue_final_message")


class Chat(NamedTuple):
    messages: list[Message]
    variables: dict[str, Any]  # For the chat template.

    def encode(self, llm: "LLM", params: SamplingParams) -> list[int]:
        try:
            callable_functions(params.tools, params.tool_choice)
        except ValueError as error:
            raise ApiError(str(error), param="tool_choice") from None
        variables = showing_tools(self.variables, params)
        return llm.encode_chats([self.messages], variables, truncate_for=params)[0]


def open_request(body: object) -> Fields:
    return Fields(body, "the request", ALIASES)


def read_sampling(
    body: Fields, defaults: Mapping[str, Any], llm: "LLM", logprobs_kinds: tuple[type, ...]
) -> dict[str, Any]:
    """The keywords for SamplingParams: the body's, then `defaults`, then the model's.

    `logprobs_kinds` says whether that field is a count, a flag, or either.
    """
    names = [name for name in REQUEST_FIELDS if name != "logprobs"]
    given = {name: body.take(name, *_KINDS.get(name, ())) for name in names}
    for name in ("stop", "stop_token_ids"):
        if isinstance(stops := given[name], list):
            _check_stop_count(name, stops)
    formats = [*filter(None, _vllm_formats(body))]
    if len(formats) + (given["response_format"] is not None) > 1:
        raise ApiError("give only one of response_format, structured_outputs and guided_*")
    if formats:
        [given["response_format"]] = formats
    stated = {name: value for name, value in given.items() if value is not None}
    sampling = {**llm.sampling_defaults, **defaults, **stated}
    do_sample = body.take("do_sample", bool)
    if do_sample is False:
        sampling["temperature"] = 0
    elif do_sample and given["temperature"] is None and sampling.get("temperature") == 0:
        sampling["temperature"] = llm.sampling_defaults.get("temperature") or 1.0
    return sampling | {"logprobs": _logprobs(body, defaults.get("logprobs"), logprobs_kinds)}


def read_adapter(body: Fields, llm: "LLM") -> str | None:
    """One of the names that the engine was started with."""
    if (name := body.take("adapter_name", str)) is not None:
        try:
            check_known_adapter(name, llm.adapter_names)
        except ValueError as error:
            raise ApiError(str(error), param="adapter_name") from None
    return name


def read_chat(body: Fields, conversation: object, llm: "LLM") -> Chat:
    messages = read_messages(conversation)
    if system := body.take("system", str):
        if standard_role(messages[0]["role"]) != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif messages[0]["content"] != system:
            raise ApiError("system and the first message differ: give one", param="system")

    given = {name: body.take(name, bool) for name in _TEMPLATE_FLAGS}
    given["documents"] = body.take("documents", list)
    variables = {name: value for name, value in given.items() if value is not None}
    for name, value in body.take("chat_template_kwargs", dict, default={}).items():
        if variables.setdefault(name, value) != value:
            raise ApiError(f"{name} differs from chat_template_kwargs: give one", param=name)
    if effort := body.take("reasoning_effort", str):
        implied = effort_variables(effort)
        if effort != "none" and not any(map(llm.chat_template.mentions, implied)):
            raise ApiError(
                f"reasoning_effort={brief(effort)} means nothing to this model: leave it out",
                param="reasoning_effort",
                code="unsupported_parameter",
            )
        variables = implied | variables
    return Chat(messages, variables)


def refuse_the_rest(body: Fields, params: SamplingParams) -> None:
    neutral = {"best_of": (params.n,), "reasoning_effort": ("none",)}
    body.finish(UNSUPPORTED | UNSUPPORTED_SERVICES | neutral)


def _check_stop_count(name: str, stops: list[Any]) -> None:
    try:
        check_count(name, stops, _MAX_STOP_ENTRIES)
    except ValueError as error:
        raise ApiError(str(error), param=name) from None


def _logprobs(body: Fields, default: int | None, kinds: tuple[type, ...]) -> int | None:
    """The number of alternatives, from a count or from a chat's flag and `top_logprobs`."""
    wanted = body.take("logprobs", *kinds)
    if type(wanted) is int:
        return wanted
    if wanted is None:
        wanted = default is not None
    top = body.take("top_logprobs") if bool in kinds else None
    if top is not None and check_int("top_logprobs", top, 0, MAX_LOGPROBS) and not wanted:
        raise ApiError("top_logprobs needs logprobs=true", param="top_logprobs")
    if not wanted:
        return None
    return (default or 0) if top is None else top


def _vllm_formats(body: Fields) -> list[dict[str, Any] | None]:
    nested = Fields(body.take("structured_outputs", default={}), "structured_outputs")
    formats = [
        _response_format(kind, source)
        for name, kind in GRAMMARS.items()
        for source in (nested.take(name), body.take(f"guided_{name}"))
    ]
    formats.append({"type": "json_object"} if nested.take("json_object", bool) else None)
    for name in ("disable_any_whitespace", "disable_additional_properties"):
        nested.take(name, bool)  # What these turn off is never on.
    nested.finish({})
    return formats


def _response_format(kind: str, source: object) -> dict[str, Any] | None:
    if source is None:
        return None
    return {"type": kind, kind: {"schema": source} if kind == "json_schema" else source}
