"""Writes one sample as a choice: whole, or in parts that join to the whole."""

from dataclasses import replace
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


class ChoiceWriter:
    def __init__(
        self,
        request: ApiRequest,
        index: int,
        prompt_logprobs: list[TokenLogprobs],
        token_texts: TokenTexts,
    ) -> None:
        """`index` is the prompt's."""
        self._request, self._index, self._token_texts = request, index, token_texts
        self._prompt, self._prompt_logprobs = request.prompts[index], prompt_logprobs
        self._echo = request.echoes[index] if request.echoes else None
        self._offset_tracker = OffsetTracker(token_texts, self._prompt, len(self._echo or ""))
        self._first = True

    def write(self, delta: Delta, *, whole: bool) -> dict[str, Any]:
        request = self._request
        if request.echo_only:
            delta = replace(
                delta, text="", token_ids=[], logprobs=[], top_logprobs=[], finish_reason="length"
            )
        choice = {
            "index": self._index * request.params.n + delta.sample,
            **(self._chat(delta, whole) if request.chat else self._completion(delta)),
            "finish_reason": delta.finish_reason,
        }
        if request.show_token_ids:
            choice["token_ids"] = delta.token_ids
            if self._first:
                choice["prompt_token_ids"] = self._prompt
        if request.show_prompt_logprobs and self._first:
            count = request.params.prompt_logprobs or 0
            choice["prompt_logprobs"] = vllm_prompt_logprobs(
                self._prompt_logprobs, count, self._token_texts
            )
        self._first = False
        return choice

    def _chat(self, delta: Delta, whole: bool) -> dict[str, Any]:
        opening = {"role": "assistant", "refusal": None} if self._first else {}
        logprobs = None
        if (count := self._request.params.logprobs) is not None:
            logprobs = chat_logprobs(_logprobs_of(delta), count, self._token_texts)
        message = {**opening, "content": delta.text}
        return {"message" if whole else "delta": message, "logprobs": logprobs}

    def _completion(self, delta: Delta) -> dict[str, Any]:
        echo, logprobs = self._echo if self._first else None, None
        if (count := self._request.params.logprobs) is not None:
            tokens, offsets = _logprobs_of(delta), self._offset_tracker.offsets(delta.token_ids)
            if echo is not None:
                tokens = self._prompt_logprobs + tokens
                offsets = OffsetTracker(self._token_texts, []).offsets(self._prompt, echo) + offsets
            logprobs = completion_logprobs(tokens, offsets, count, self._token_texts)
        return {"text": (echo or "") + delta.text, "logprobs": logprobs}


def _logprobs_of(delta: Delta) -> list[TokenLogprobs]:
    return zip_logprobs(delta.token_ids, delta.logprobs, delta.top_logprobs)
