"""What a pipeline gives back, and how a generation's news becomes that."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, Self

import numpy as np

from jaxmind.engine.request_state import News, RequestState
from jaxmind.outputs import FinishReason
from jaxmind.response_format import blames_response_format
from jaxmind.runtime.recipe import OutputKind
from jaxmind.text.detokenizer import Detokenizer
from jaxmind.text.tokenizer import Tokenizer

ErrorCode = Literal[
    "invalid_request", "context_length_exceeded", "request_conflict", "internal_error"
]


@dataclass
class Response:
    """In a stream, text, ids and logprobs are what is new; counts and tensors are all so far."""

    text: str
    generate_token_len: int
    input_token_len: int
    finish_reason: FinishReason | None = None
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, float]] | None = None
    logits: np.ndarray | None = None
    last_hidden_state: np.ndarray | None = None
    index: int = 0
    routed_experts: None = None
    _: KW_ONLY
    error_code: ErrorCode | None = None  # These two come with the finish reason "error".
    error_message: str | None = None

    @classmethod
    def failure(
        cls, code: ErrorCode, message: str, generated: int, input_len: int, index: int
    ) -> Self:
        return cls(
            "", generated, input_len, "error", index=index, error_code=code, error_message=message
        )

    def extend(self, other: "Response") -> Self:
        """Take in the next item of the same stream."""
        joined = {"text": self.text + other.text, "token_ids": self.token_ids + other.token_ids}
        if self.logprobs or other.logprobs:
            joined["logprobs"] = (self.logprobs or []) + (other.logprobs or [])
        vars(self).update(vars(other) | joined)
        return self


class Responder:
    """Leaves out the stop: tokens are held back for as long as they may be part of one."""

    def __init__(
        self, index: int, input_len: int, tokenizer: Tokenizer | None, *, include_stop: bool
    ) -> None:
        self._index, self._input_len = index, input_len
        self._tokenizer, self._include_stop = tokenizer, include_stop
        self._shown = 0
        self._logprobs: list[dict[int, float]] = []  # Of the tokens not yet shown.

    def respond(self, news: News) -> Response | None:
        generation, added = news
        if added.finish_reason == "error":
            cause = added.error or ""
            code: ErrorCode = (
                "invalid_request" if blames_response_format(cause) else "internal_error"
            )
            return Response.failure(code, cause, self._shown, self._input_len, self._index)
        seq, text = generation.seq, added.text
        shown = len(seq.tokens) - seq.prompt_len
        if self._include_stop and added.finish_reason:
            text += self._stop_text(generation)
        elif generation.transcript:
            shown = generation.transcript.cleared
        elif generation.stop_token is not None:
            shown -= 1
        self._logprobs += added.top_logprobs or []
        if not (text or shown > self._shown or added.finish_reason):
            return None

        tokens = seq.tokens[seq.prompt_len + self._shown : seq.prompt_len + shown]
        logprobs, self._logprobs = self._logprobs[: len(tokens)], self._logprobs[len(tokens) :]
        self._shown = shown
        return Response(
            text,
            shown,
            self._input_len,
            added.finish_reason,
            tokens,
            None if added.top_logprobs is None else logprobs,
            self._rows(generation, "logits"),
            self._rows(generation, "last_hidden_state"),
            self._index,
        )

    def _stop_text(self, generation: RequestState) -> str:
        word = (generation.transcript and generation.transcript.stop) or ""
        if generation.stop_token is None or not self._tokenizer:
            return word
        *before, stop = generation.seq.tokens
        detokenizer = Detokenizer(self._tokenizer.decode_with_special, before)
        token = detokenizer.push([stop]) + detokenizer.flush()
        # A stop word may begin in the text and end with the stop token.
        return word if word.endswith(token) else token

    def _rows(self, generation: RequestState, tap: OutputKind) -> np.ndarray | None:
        """Up to the row that predicts the last token shown."""
        if tap not in generation.taps:
            return None
        end = generation.seq.prompt_len - 1 + self._shown
        return generation.taps[tap].rows[: max(0, end - generation.recipe.taps[tap])]
