"""Writes one sample as a choice: whole, or in parts that join to the whole."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from jaxmind.outputs import Delta
from jaxmind.protocol.logprobs import (
    TokenLogprobs,
    chat_logprobs,
    completion_logprobs,
    vllm_prompt_logprobs,
    zip_logprobs,
)
from jaxmind.protocol.requests import ApiRequest
from jaxmind.protocol.token_text import OffsetTracker, TokenTexts


class PromptFields:
    """What every sample of a prompt repeats about it. Each field is built once, and shared."""

    def __init__(
        self, request: ApiRequest, index: int, delta: Delta, token_texts: TokenTexts
    ) -> None:
        """`delta` is the one with the prompt's logprobs, if the request asks for them."""
        self.index, self.token_ids = index, request.prompts[index]
        self.echo = request.echoes[index] if request.echoes else None
        self._params, self._delta, self._token_texts = request.params, delta, token_texts

    @cached_property
    def echo_logprobs(self) -> dict[str, list[Any]]:
        offsets = OffsetTracker(self._token_texts, []).offsets(self.token_ids, self.echo or "")
        count = self._params.logprobs or 0
        return completion_logprobs(self._logprobs(), offsets, count, self._token_texts)

    @cached_property
    def vllm_logprobs(self) -> list[dict[str, Any] | None]:
        count = self._params.prompt_logprobs or 0
        return vllm_prompt_logprobs(self._logprobs(), count, self._token_texts)

    def _logprobs(self) -> list[TokenLogprobs]:
        (first, *rest), delta = self.token_ids, self._delta
        predicted = zip_logprobs(rest, delta.prompt_logprobs, delta.prompt_top_logprobs)
        return [TokenLogprobs(first, None, {}), *predicted]


class ChoiceWriter:
    def __init__(self, request: ApiRequest, prompt: PromptFields, token_texts: TokenTexts) -> None:
        self._request, self._prompt, self._token_texts = request, prompt, token_texts
        self._offset_tracker = OffsetTracker(token_texts, prompt.token_ids, len(prompt.echo or ""))
        self._first, self._num_calls = True, 0

    def write(self, delta: Delta, *, whole: bool) -> dict[str, Any]:
        request = self._request
        if request.echo_only:
            delta = replace(
                delta, text="", token_ids=[], logprobs=[], top_logprobs=[], finish_reason="length"
            )
        choice = {
            "index": self._prompt.index * request.params.n + delta.sample,
            **(self._chat(delta, whole) if request.chat else self._completion(delta)),
            "finish_reason": delta.finish_reason,
        }
        if self._num_calls and delta.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        if delta.stop_reason is not None and not request.echo_only:
            choice["stop_reason"] = delta.stop_reason
        if request.chat and delta.reasoning_unfinished:
            choice["reasoning_unfinished"] = True
        if request.show_token_ids:
            choice["token_ids"] = delta.token_ids
            if self._first:
                choice["prompt_token_ids"] = self._prompt.token_ids
        if request.show_prompt_logprobs and self._first:
            choice["prompt_logprobs"] = self._prompt.vllm_logprobs
        self._first = False
        return choice

    def _chat(self, delta: Delta, whole: bool) -> dict[str, Any]:
        opening = {"role": "assistant", "refusal": None} if self._first else {}
        logprobs = None
        if (count := self._request.params.logprobs) is not None:
            logprobs = chat_logprobs(_logprobs_of(delta), count, self._token_texts)
        message: dict[str, Any] = {**opening, "content": delta.content}
        if delta.reasoning and self._request.include_reasoning:
            # vLLM has the first name. SGLang, DeepSeek and older clients have the second.
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if calls := delta.tool_calls:
            numbered = [{"index": i, **call} for i, call in enumerate(calls, self._num_calls)]
            message["tool_calls"] = calls if whole else numbered
            self._num_calls += len(calls)
        if whole and not delta.content and (calls or delta.reasoning_unfinished):
            message["content"] = None
        return {"message" if whole else "delta": message, "logprobs": logprobs}

    def _completion(self, delta: Delta) -> dict[str, Any]:
        echo = self._prompt.echo if self._first else None
        logprobs = None
        if (count := self._request.params.logprobs) is not None:
            offsets = self._offset_tracker.offsets(delta.token_ids)
            logprobs = completion_logprobs(_logprobs_of(delta), offsets, count, self._token_texts)
            if echo is not None:
                of_prompt = self._prompt.echo_logprobs
                logprobs = {name: of_prompt[name] + column for name, column in logprobs.items()}
        return {"text": (echo or "") + delta.text, "logprobs": logprobs}


def _logprobs_of(delta: Delta) -> list[TokenLogprobs]:
    return zip_logprobs(delta.token_ids, delta.logprobs, delta.top_logprobs)
