"""Turns the body of an OpenAI request into prompts and parameters, or says what is wrong."""

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from jaxmind.protocol.errors import INPUT_FAULTS, RequestError
from jaxmind.protocol.fields import Fields
from jaxmind.protocol.prompts import read_messages, read_prompts, read_template_variables
from jaxmind.protocol.sampling import ARRAY_FIELDS, check_stops, read_sampling
from jaxmind.sampling_params import MAX_LOGPROBS, MAX_SAMPLES, SamplingParams
from jaxmind.validation import PromptTooLong, brief, check_int

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM

COMPLETIONS_URL, CHAT_URL = "/v1/completions", "/v1/chat/completions"

_COMPLETION_TOKENS = 16  # OpenAI's default. A chat's is to fill the context.
# Fields of OpenAI and vLLM that we lack, each with the values that ask for what we do anyway.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "add_special_tokens": (False,),  # Of a chat, as is `echo`: completions support both.
    "allowed_token_ids": (),
    "audio": (),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "metadata": ({},),
    "modalities": (["text"],),
    "moderation": (),
    "parallel_tool_calls": (True, False),  # Moot without tools.
    "prediction": (),
    "priority": (0,),
    "prompt_cache_options": ({}, {"mode": "implicit"}),
    "prompt_cache_retention": ("in_memory",),
    "reasoning_effort": (),
    "service_tier": ("auto", "default"),
    "skip_special_tokens": (True,),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
    **dict.fromkeys(ARRAY_FIELDS, (False,)),
}


@dataclass(frozen=True, kw_only=True)
class Request:
    prompts: list[list[int]]
    params: SamplingParams
    stream: bool = False
    chat: bool = False
    model: str | None = None
    user: str | None = None  # The client's own label.
    echoes: list[str] | None = None  # With `echo`, each prompt's text.
    echo_only: bool = False  # max_tokens=0: the engine must draw one token, which nobody sees.
    show_prompt_logprobs: bool = False  # In vLLM's field; `echo` also has prompts scored.
    show_token_ids: bool = False
    include_usage: bool = False
    nonce: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def id(self) -> str:
        return f"{'chatcmpl' if self.chat else 'cmpl'}-{self.nonce}"

    @property
    def sequences(self) -> int:
        return len(self.prompts) * self.params.n


def parse_request(url: str, body: object, llm: "LLM", defaults: Mapping[str, Any] = {}) -> Request:
    """`defaults` are SamplingParams fields: they override OpenAI's, and the body overrides them.

    Raises RequestError alone. Ids in `logit_bias` and the like are left for `LLM.submit` to check.
    """
    if url not in (COMPLETIONS_URL, CHAT_URL):
        raise RequestError(
            f"url={brief(url)} is not served: use {COMPLETIONS_URL} or {CHAT_URL}", 404
        )
    read = _chat if url == CHAT_URL else _completion
    try:
        return read(Fields(body, "the request"), llm, defaults)
    except RequestError:
        raise
    except INPUT_FAULTS as error:
        # Clients shorten a conversation and try again when they see this code.
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
        raise RequestError(str(error), code=code) from None


def _completion(body: Fields, llm: "LLM", defaults: Mapping[str, Any]) -> Request:
    prompts, echo = read_prompts(body), body.take("echo", bool, default=False)
    add_special_tokens = body.take("add_special_tokens", bool, default=True)
    sampling = {"max_tokens": _COMPLETION_TOKENS, **defaults, **read_sampling(body)}
    sampling["logprobs"] = body.take("logprobs", int, default=defaults.get("logprobs"))
    if echo_only := echo and sampling["max_tokens"] == 0:
        sampling |= {"max_tokens": 1}
    request = _unprompted(body, sampling)
    params = request.params
    if len(prompts) * params.n > MAX_SAMPLES:
        raise RequestError(f"{len(prompts)} prompts times n={params.n} is above {MAX_SAMPLES}")
    if echo and params.logprobs is not None:
        params = replace(params, prompt_logprobs=max(params.logprobs, params.prompt_logprobs or 0))

    ids, echoes = llm.encode(prompts, add_special_tokens=add_special_tokens), None
    if echo:
        decode = llm.codec.decode if llm.codec else lambda _: ""
        echoes = [prompt if isinstance(prompt, str) else decode(prompt) for prompt in prompts]
    return replace(request, prompts=ids, params=params, echoes=echoes, echo_only=echo_only)


def _chat(body: Fields, llm: "LLM", defaults: Mapping[str, Any]) -> Request:
    messages, variables = read_messages(body, llm), read_template_variables(body, llm)
    given = read_sampling(body)
    if (limit := body.take("max_completion_tokens")) is not None:
        check_int("max_completion_tokens", limit, 1)
        if given.setdefault("max_tokens", limit) != limit:
            raise RequestError("max_tokens and max_completion_tokens differ: give one of them")
    logprobs = _chat_logprobs(body, defaults.get("logprobs"))
    request = _unprompted(body, {"max_tokens": None, **defaults, **given, "logprobs": logprobs})
    return replace(request, prompts=llm.encode_chats([messages], variables), chat=True)


def _chat_logprobs(body: Fields, default: int | None) -> int | None:
    wanted = body.take("logprobs", bool, default=default is not None)
    top = body.take("top_logprobs")
    if top is not None and check_int("top_logprobs", top, 0, MAX_LOGPROBS) and not wanted:
        raise RequestError("top_logprobs needs logprobs=true", param="top_logprobs")
    return ((default or 0) if top is None else top) if wanted else None


def _unprompted(body: Fields, sampling: dict[str, Any]) -> Request:
    """Reads the rest of the body, so that every cheap check comes before tokenizing."""
    params = SamplingParams(**sampling)
    check_stops(params)
    options = Fields(body.take("stream_options", default={}), "stream_options")
    # OpenAI has split `user` into these two. The second is only a hint for routing.
    label, _ = body.take("safety_identifier", str), body.take("prompt_cache_key", str)
    request = Request(
        prompts=[],
        params=params,
        stream=body.take("stream", bool, default=False),
        model=body.take("model", str),
        user=body.take("user", str, default=label),
        show_prompt_logprobs=params.prompt_logprobs is not None,
        show_token_ids=body.take("return_token_ids", bool, default=False),
        include_usage=options.take("include_usage", bool, default=False),
    )
    options.finish({"continuous_usage_stats": (False,), "include_obfuscation": (False,)})
    body.finish(_NEUTRAL | {"best_of": (params.n,)})
    if request.include_usage and not request.stream:
        raise RequestError("stream_options needs stream=true", param="stream_options")
    return request
