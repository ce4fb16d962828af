"""Writes one sample as a choice: whole, or in parts that join to the whole."""

from dataclasses import replace
from typing import Any

from jaxmind.outputs import Delta
from jaxmind.protocol.logprobs import (
    Scored,
    chat_logprobs,
    completion_logprobs,
    scored,
    vllm_prompt_logprobs,
)
from jaxmind.protocol.requests import ApiRequest
from jaxmind.protocol.spelling import Cursor, Speller


class ChoiceWriter:
    def __init__(
        self, request: ApiRequest, index: int, prompt_scores: list[Scored], speller: Speller
    ) -> None:
        """`index` is the prompt's."""
        self._request, self._index, self._speller = request, index, speller
        self._prompt, self._prompt_scores = request.prompts[index], prompt_scores
        self._echo = request.echoes[index] if request.echoes else None
        self._cursor = Cursor(speller, self._prompt, len(self._echo or ""))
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
                self._prompt_scores, count, self._speller
            )
        self._first = False
        return choice

    def _chat(self, delta: Delta, whole: bool) -> dict[str, Any]:
        opening = {"role": "assistant", "refusal": None} if self._first else {}
        logprobs = None
        if (count := self._request.params.logprobs) is not None:
            logprobs = chat_logprobs(_scores(delta), count, self._speller)
        message = {**opening, "content": delta.text}
        return {"message" if whole else "delta": message, "logprobs": logprobs}

    def _completion(self, delta: Delta) -> dict[str, Any]:
        echo, logprobs = self._echo if self._first else None, None
        if (count := self._request.params.logprobs) is not None:
            tokens, offsets = _scores(delta), self._cursor.offsets(delta.token_ids)
            if echo is not None:
                tokens = self._prompt_scores + tokens
                offsets = Cursor(self._speller, []).offsets(self._prompt, echo) + offsets
            logprobs = completion_logprobs(tokens, offsets, count, self._speller)
        return {"text": (echo or "") + delta.text, "logprobs": logprobs}


def _scores(delta: Delta) -> list[Scored]:
    return scored(delta.token_ids, delta.logprobs, delta.top_logprobs)
