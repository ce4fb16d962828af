"""Turns the body of an OpenAI request into prompts and parameters, or says what is wrong."""

import json
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from jaxmind.protocol.errors import ApiError, refusing_bad_input
from jaxmind.protocol.fields import Fields
from jaxmind.protocol.reader import (
    Chat,
    open_request,
    read_adapter,
    read_chat,
    read_sampling,
    refuse_the_rest,
)
from jaxmind.protocol.response_size import (
    TOKEN_BYTES,
    ResponseSize,
    check_response_size,
    logprob_bytes,
    longest_answers,
)
from jaxmind.sampling_params import MAX_SAMPLES, SamplingParams
from jaxmind.text.messages import ROLES, standard_role
from jaxmind.validation import brief, check_choice

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM

COMPLETIONS_URL, CHAT_URL = "/v1/completions", "/v1/chat/completions"

COMPLETION_TOKENS = 16  # OpenAI's default. A chat may fill the context.
# The output thread looks for every stop after every token, and all requests share it.
_MAX_STOPS, _MAX_STOP_CHARS = 64, 1024


@dataclass(frozen=True, kw_only=True)
class ApiRequest:
    prompts: list[list[int]]
    params: SamplingParams
    stream: bool = False
    chat: bool = False
    model: str | None = None
    adapter: str | None = None  # Chosen by `model`, or by `adapter_name`.
    user: str | None = None  # The client's own label.
    echoes: list[str] | None = None  # With `echo`, each prompt's text.
    echo_only: bool = False  # max_tokens=0: the engine must draw one token, which nobody sees.
    show_prompt_logprobs: bool = False  # In vLLM's field. `echo` reports them in `logprobs`.
    show_token_ids: bool = False
    include_reasoning: bool = True
    include_usage: bool = False
    continuous_usage: bool = False  # In every chunk of a stream, and not just the last.
    nonce: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def id(self) -> str:
        return f"{'chatcmpl' if self.chat else 'cmpl'}-{self.nonce}"

    @property
    def sequences(self) -> int:
        return len(self.prompts) * self.params.n

    @cached_property
    def size(self) -> ResponseSize:
        params = self.params
        ids = TOKEN_BYTES if self.show_token_ids else 0
        per_prompt_token = ids
        if self.show_prompt_logprobs:
            per_prompt_token += logprob_bytes(params.prompt_logprobs, as_objects=True)
        if self.echoes:
            per_prompt_token += logprob_bytes(params.logprobs)
        echoed = sum(len(json.dumps(text)) for text in self.echoes or ())
        one_copy = echoed + per_prompt_token * sum(map(len, self.prompts))
        # A whole chat describes its prompt once. Other responses repeat it in each choice.
        copies = 1 if self.chat and not self.stream else params.n
        per_token = TOKEN_BYTES + ids + logprob_bytes(params.logprobs, as_objects=self.chat)
        return ResponseSize(copies * one_copy, 0 if self.echo_only else per_token)


def parse_request(
    url: str, body: object, llm: "LLM", defaults: Mapping[str, Any] = {}
) -> ApiRequest:
    """`defaults` are SamplingParams fields: they override the model's, and the body overrides them.

    Raises only ApiError. Ids in `logit_bias` and the like are left for `LLM.submit` to check.
    """
    if url not in (COMPLETIONS_URL, CHAT_URL):
        raise ApiError(f"url={brief(url)} is not served: use {COMPLETIONS_URL} or {CHAT_URL}", 404)
    read = _chat if url == CHAT_URL else _completion
    with refusing_bad_input():
        adapter = read_adapter(fields := open_request(body), llm)
        request = read(fields, llm, defaults)
    if request.model and request.model in llm.adapter_names:
        if adapter not in (None, request.model):
            raise ApiError("model and adapter_name differ: give one", param="adapter_name")
        adapter = request.model
    request = replace(request, adapter=adapter)
    longest = longest_answers(request.prompts, request.params, llm.max_model_len)
    check_response_size(request.size, longest, request.params, stream=request.stream)
    return request


def _completion(body: Fields, llm: "LLM", defaults: Mapping[str, Any]) -> ApiRequest:
    prompts, echo = _read_prompts(body), body.take("echo", bool, default=False)
    add_special_tokens = body.take("add_special_tokens", bool, default=True)
    sampling = read_sampling(body, {"max_tokens": COMPLETION_TOKENS, **defaults}, llm, (int,))
    if echo_only := echo and sampling["max_tokens"] == 0:
        sampling |= {"max_tokens": 1}
    request = _request_without_prompts(body, sampling)
    params = request.params
    if params.tools:
        raise ApiError(f"tools need a conversation: use {CHAT_URL}", param="tools")
    if len(prompts) * params.n > MAX_SAMPLES:
        raise ApiError(f"{len(prompts)} prompts times n={params.n} is above {MAX_SAMPLES}")
    if echo and params.logprobs is not None:
        params = replace(params, prompt_logprobs=max(params.logprobs, params.prompt_logprobs or 0))

    ids = llm.encode(prompts, add_special_tokens=add_special_tokens, truncate_for=params)
    echoes = None
    if echo:
        decode = llm.codec.decode if llm.codec else lambda _: ""
        as_run = ids if params.truncate_prompt_tokens else prompts
        echoes = [prompt if isinstance(prompt, str) else decode(prompt) for prompt in as_run]
    return replace(request, prompts=ids, params=params, echoes=echoes, echo_only=echo_only)


def _read_prompts(body: Fields) -> list[Any]:
    """Each is a string or a list of integers."""

    def is_one(prompt: object) -> bool:
        are_ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)
        return are_ids or isinstance(prompt, str)

    prompt = body.require("prompt", str, list)
    prompts = [prompt] if is_one(prompt) else prompt
    if not all(map(is_one, prompts)):
        raise ApiError(
            f"prompt={brief(prompt)} is invalid: use a string, token ids, or a list of either",
            param="prompt",
        )
    return prompts


def _chat(body: Fields, llm: "LLM", defaults: Mapping[str, Any]) -> ApiRequest:
    chat = read_clients_chat(body, llm)
    include_reasoning = body.take("include_reasoning", bool, default=True)
    request = _request_without_prompts(
        body, read_sampling(body, {"max_tokens": None, **defaults}, llm, (bool,))
    )
    prompts = [chat.encode(llm, request.params)]
    return replace(request, prompts=prompts, chat=True, include_reasoning=include_reasoning)


def read_clients_chat(body: Fields, llm: "LLM") -> Chat:
    chat = read_chat(body, body.require("messages", list), llm)
    for message in chat.messages:
        check_choice("a message's role", standard_role(message["role"]), ROLES)
    # A template is a program that the client must not supply, and tools have their own field.
    for name in ("chat_template", "tools"):
        if name in chat.variables:
            raise ApiError(f"chat_template_kwargs may not set {name}", param="chat_template_kwargs")
    return chat


def _request_without_prompts(body: Fields, sampling: dict[str, Any]) -> ApiRequest:
    """Reads the rest of the body, so that every cheap check comes before tokenizing."""
    params = SamplingParams(**sampling)
    _check_stops(params)
    options = Fields(body.take("stream_options", default={}), "stream_options")
    # OpenAI has split `user` into these two. The second is only a hint for routing.
    label, _ = body.take("safety_identifier", str), body.take("prompt_cache_key", str)
    # These ask OpenAI to file the answer for its dashboard, and do not change it.
    body.take("store", bool)
    body.take("metadata", dict)
    request = ApiRequest(
        prompts=[],
        params=params,
        stream=body.take("stream", bool, default=False),
        model=body.take("model", str),
        user=body.take("user", str, default=label),
        show_prompt_logprobs=params.prompt_logprobs is not None,
        show_token_ids=body.take("return_token_ids", bool, default=False),
        include_usage=options.take("include_usage", bool, default=False),
        continuous_usage=options.take("continuous_usage_stats", bool, default=False),
    )
    options.finish({"include_obfuscation": (False,)})
    refuse_the_rest(body, params)
    if (request.include_usage or request.continuous_usage) and not request.stream:
        raise ApiError("stream_options needs stream=true", param="stream_options")
    return request


def _check_stops(params: SamplingParams) -> None:
    stops = params.stop or ()
    if len(stops) > _MAX_STOPS or any(len(stop) > _MAX_STOP_CHARS for stop in stops):
        raise ApiError(
            f"stop may hold {_MAX_STOPS} strings of up to {_MAX_STOP_CHARS} characters",
            param="stop",
        )
