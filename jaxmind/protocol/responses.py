"""A request's response, whole or as a stream of chunks. The same code writes both."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

from jaxmind.outputs import Delta
from jaxmind.protocol.choices import ChoiceWriter, PromptFields
from jaxmind.protocol.errors import check_outcome
from jaxmind.protocol.requests import ApiRequest
from jaxmind.protocol.token_text import token_texts_for

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM

_PROMPT_FIELDS = ("prompt_logprobs", "prompt_token_ids")


def build_response(
    request: ApiRequest, completions: list[list[Delta]], llm: "LLM"
) -> dict[str, Any]:
    """From each prompt's finished samples, in any order. Raises ApiError if one failed."""
    response = _Response(request, llm, whole=True)
    choices = [
        choice
        for index, samples in enumerate(completions)
        for delta in samples
        for choice in response.choices(index, delta)
    ]
    choices.sort(key=lambda choice: choice["index"])
    return response.wrap(choices, usage=response.usage())


class ResponseStream:
    def __init__(self, request: ApiRequest, llm: "LLM") -> None:
        self._response = _Response(request, llm, whole=False)
        self._include_usage, self._continuous = request.include_usage, request.continuous_usage

    def chunks(self, index: int, delta: Delta) -> list[dict[str, Any]]:
        """What a delta of the prompt at `index` adds. Raises ApiError if it failed."""
        choices = self._response.choices(index, delta)
        usage: dict[str, Any] = {"usage": None} if self._include_usage else {}
        if self._continuous:
            usage = {"usage": self._response.usage()}
        return [self._response.wrap([choice], **usage) for choice in choices]

    def closing_chunks(self) -> list[dict[str, Any]]:
        response = self._response
        return [response.wrap([], usage=response.usage())] if self._include_usage else []


class _Response:
    def __init__(self, request: ApiRequest, llm: "LLM", *, whole: bool) -> None:
        self._request, self._whole = request, whole
        self._token_texts = token_texts_for(llm.codec)
        self._writers: dict[tuple[int, int], ChoiceWriter] = {}
        self._prompts: dict[int, PromptFields] = {}
        self._held: dict[int, list[Delta]] = defaultdict(list)
        self._generated = 0

    def choices(self, index: int, delta: Delta) -> list[dict[str, Any]]:
        check_outcome(delta)
        self._generated += 0 if self._request.echo_only else len(delta.token_ids)
        self._held[index].append(delta)
        if index not in self._prompts:
            # Only the first sample brings the prompt's logprobs, and the others can overtake it.
            if self._request.params.prompt_logprobs is not None and delta.prompt_logprobs is None:
                return []
            self._prompts[index] = PromptFields(self._request, index, delta, self._token_texts)
        return [
            self._writer(index, held.sample).write(held, whole=self._whole)
            for held in self._held.pop(index)
        ]

    def usage(self) -> dict[str, int]:
        read = sum(map(len, self._request.prompts))
        return {
            "prompt_tokens": read,
            "completion_tokens": self._generated,
            "total_tokens": read + self._generated,
        }

    def wrap(self, choices: list[dict[str, Any]], **extra: Any) -> dict[str, Any]:
        request = self._request
        if request.chat:  # A chat has one prompt, and vLLM describes it beside the choices.
            for choice in choices:
                extra |= {name: choice.pop(name) for name in _PROMPT_FIELDS if name in choice}
        chat_kind = "chat.completion" if self._whole else "chat.completion.chunk"
        return {
            "id": request.id,
            "object": chat_kind if request.chat else "text_completion",
            "created": request.created,
            "model": request.model or "jaxmind",
            "choices": choices,
            **extra,
        }

    def _writer(self, index: int, sample: int) -> ChoiceWriter:
        if (index, sample) not in self._writers:
            prompt = self._prompts[index]
            self._writers[index, sample] = ChoiceWriter(self._request, prompt, self._token_texts)
        return self._writers[index, sample]
