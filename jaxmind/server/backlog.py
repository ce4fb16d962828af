"""What the server holds of a request's output until it can be sent. Its size is bounded."""

from dataclasses import replace
from typing import Any

from jaxmind.outputs import Delta
from jaxmind.protocol import ApiRequest, response_size
from jaxmind.protocol.response_size import CHUNK_BYTES, longest_answers, too_large

IndexedDeltas = list[tuple[int, Delta]]  # Each with the index of its prompt.


class Backlog:
    """A stream's deltas leave as they are. Those of any other request leave as whole samples."""

    def __init__(self, request: ApiRequest, max_model_len: int) -> None:
        self._is_stream, self._size = request.stream, request.size
        self._ready: IndexedDeltas = []
        self._unfinished: dict[tuple[int, int], _GrowingSample] = {}  # By prompt and sample.
        self._bytes = 0 if request.stream else request.size.prompt_bytes
        params = request.params
        most_tokens = params.n * sum(longest_answers(request.prompts, params, max_model_len))
        may_overflow = self._size.with_tokens(most_tokens) > response_size.MAX_RESPONSE_BYTES
        # Whether the engine should report each step. Logprobs must be counted as they grow, but
        # text alone takes no more memory than the engine's own record of the tokens.
        self.wants_every_step = request.stream or (may_overflow and params.logprobs is not None)

    def add(self, index: int, delta: Delta) -> None:
        """Raises ApiError if the backlog would pass the limit."""
        self._bytes += len(delta.token_ids) * self._size.bytes_per_token
        self._bytes += CHUNK_BYTES if self._is_stream else 0
        if self._bytes > response_size.MAX_RESPONSE_BYTES:
            if self._is_stream:
                raise too_large("too much of the stream is unsent", "read faster, or ask for less")
            raise too_large(
                "the response has grown too large",
                "ask for fewer logprobs, samples or prompts, lower max_tokens, or stream it",
            )
        key = index, delta.sample
        if self._is_stream or (delta.finish_reason and key not in self._unfinished):
            self._ready.append((index, delta))
            return
        if key not in self._unfinished:
            self._unfinished[key] = _GrowingSample(delta)
        self._unfinished[key].extend(delta)
        if delta.finish_reason:
            self._ready.append((index, self._unfinished.pop(key).whole(delta)))

    def take(self) -> IndexedDeltas:
        ready, self._ready = self._ready, []
        if self._is_stream:
            self._bytes = 0
        return ready


class _GrowingSample:
    """Joins a sample's deltas, as far as a response reads them."""

    def __init__(self, first: Delta) -> None:
        self._first = first  # It has the prompt's logprobs.
        self._texts: list[str] = []
        self._contents: list[str] = []
        self._thoughts: list[str] = []
        self._tool_calls: list[dict[str, Any]] = []
        self._token_ids: list[int] = []
        self._logprobs: list[float] = []
        self._top_logprobs: list[dict[int, float]] = []

    def extend(self, delta: Delta) -> None:
        self._texts.append(delta.text)
        self._contents.append(delta.content)
        self._thoughts.append(delta.reasoning or "")
        self._tool_calls += delta.tool_calls
        self._token_ids += delta.token_ids
        self._logprobs += delta.logprobs or []
        self._top_logprobs += delta.top_logprobs or []

    def whole(self, last: Delta) -> Delta:
        return replace(
            self._first,
            text="".join(self._texts),
            content="".join(self._contents),
            reasoning=None if last.reasoning is None else "".join(self._thoughts),
            tool_calls=self._tool_calls,
            reasoning_unfinished=last.reasoning_unfinished,
            token_ids=self._token_ids,
            finish_reason=last.finish_reason,
            stop_reason=last.stop_reason,
            logprobs=self._logprobs,
            top_logprobs=self._top_logprobs,
        )
