"""What a pipeline gives back, and how the engine's updates become that."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, Self

import numpy as np

from jaxmind.engine.logs import LogprobLog
from jaxmind.engine.request_state import RequestState, RequestUpdate
from jaxmind.errors import ErrorCode
from jaxmind.outputs import FinishReason
from jaxmind.request import OutputKind
from jaxmind.text.detokenizer import Detokenizer
from jaxmind.text.replies.parser import ReplyParser
from jaxmind.text.tokenizer import Tokenizer

ResponseErrorCode = Literal[
    "invalid_request", "context_length_exceeded", "request_conflict", "internal_error"
]
_LMDEPLOY_CODES: dict[ErrorCode, ResponseErrorCode] = {
    "invalid_request": "invalid_request",
    "grammar_error": "invalid_request",
    "all_tokens_banned": "invalid_request",
    "context_length_exceeded": "context_length_exceeded",
    "request_conflict": "request_conflict",
    "internal_error": "internal_error",
    "engine_error": "internal_error",
}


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
    cached_tokens: int = 0  # Of the prompt, found in the prefix cache or the session's last turn.
    error_code: ResponseErrorCode | None = None  # These two come with the finish reason "error".
    error_message: str | None = None
    # The parts of `text`, as in `Output`.
    content: str = field(default="", compare=False)
    reasoning: str | None = field(default=None, compare=False)
    tool_calls: list[dict[str, Any]] = field(default_factory=list, compare=False)
    reasoning_unfinished: bool = field(default=False, compare=False)

    @classmethod
    def failure(
        cls, code: ErrorCode, message: str, generated: int, input_len: int, index: int
    ) -> Self:
        return cls(
            "",
            generated,
            input_len,
            "error",
            index=index,
            error_code=_LMDEPLOY_CODES[code],
            error_message=message,
        )

    def __str__(self) -> str:
        """A line for each field, as LMDeploy prints it."""
        counts = ("text", "input_token_len", "generate_token_len")
        lines = [f"{name}={getattr(self, name)}" for name in counts]
        lines += [f'finish_reason="{self.finish_reason}"', f"token_ids={self.token_ids}"]
        lines.append(f"logprobs={self.logprobs}")
        for name in ("logits", "last_hidden_state", "routed_experts"):
            if (tensor := getattr(self, name)) is not None:
                lines.append(f"{name}.shape={tensor.shape}")
            lines.append(f"{name}={tensor}")
        if self.error_code:
            lines += [f"error_code={self.error_code}", f"error_message={self.error_message}"]
        return "\n".join(lines)

    def extend(self, other: "Response") -> Self:
        """Take in the next item of the same stream."""
        growing = "text", "token_ids", "content", "tool_calls"
        joined = {name: getattr(self, name) + getattr(other, name) for name in growing}
        if self.reasoning is not None:
            joined["reasoning"] = self.reasoning + (other.reasoning or "")
        if self.logprobs or other.logprobs:
            joined["logprobs"] = (self.logprobs or []) + (other.logprobs or [])
        vars(self).update(vars(other) | joined)
        return self


class Responder:
    """Leaves out the stop: tokens are held back for as long as they may be part of one."""

    def __init__(
        self,
        state: RequestState,
        input_len: int,
        tokenizer: Tokenizer | None,
        reply: ReplyParser | None,
    ) -> None:
        self.state, self._input_len, self._tokenizer = state, input_len, tokenizer
        self._reply = reply
        self._shown = 0
        self._logprobs: list[dict[int, float]] = []  # Of the tokens not yet shown.

    def respond(self, update: RequestUpdate) -> Response | None:
        request, text, shown = self.state.request, update.text, update.num_visible
        if update.finish_reason == "error" and (error := update.error):
            counts = self._shown, self._input_len
            return Response.failure(error.code, str(error), *counts, request.index)
        if self.state.prompt_logprobs is not None:
            return self._scores(self.state.prompt_logprobs, update)
        if request.shows_stop and update.finish_reason:
            text, shown = text + self._stop_text(), len(self.state.tokens)
        if update.logprobs is not None:
            self._logprobs += update.logprobs.alternatives(update.token_ids)
        parts = self._reply_parts(update)
        if not (text or shown > self._shown or update.finish_reason or any(parts.values())):
            return None

        tokens = self.state.tokens[self._shown : shown]
        logprobs, self._logprobs = self._logprobs[: len(tokens)], self._logprobs[len(tokens) :]
        self._shown = shown
        return Response(
            text,
            shown,
            self._input_len,
            update.finish_reason,
            tokens,
            None if update.logprobs is None else logprobs,
            self._rows("logits"),
            self._rows("last_hidden_state"),
            request.index,
            cached_tokens=self.state.seq.num_cached_tokens,
            **parts,
        )

    def _reply_parts(self, update: RequestUpdate) -> dict[str, Any]:
        if not (self._reply and (transcript := self.state.transcript)):
            return {}
        is_last = update.finish_reason is not None
        stop_token = transcript.spelling(self.state.stop_token) if is_last else ""
        parts = self._reply.push(update.marked_text, is_last=is_last, stop_token=stop_token)
        return parts._asdict()

    def _scores(self, log: LogprobLog, update: RequestUpdate) -> Response | None:
        """Under `logprob_start_len` the logprobs are the prompt's, and the one token is dropped."""
        if not update.finish_reason:
            return None
        request = self.state.request
        first = request.scored_positions.start
        return Response(
            "",
            0,
            self._input_len,
            "abort" if update.finish_reason == "abort" else "length",
            [],
            log.alternatives(request.targets(first, first + len(log))),
            self._rows("logits"),
            self._rows("last_hidden_state"),
            request.index,
            cached_tokens=self.state.seq.num_cached_tokens,
        )

    def _stop_text(self) -> str:
        state = self.state
        word = (state.transcript and state.transcript.stop) or ""
        if state.stop_token is None or not self._tokenizer:
            return word
        *before, stop = state.request.prompt + state.tokens
        detokenizer = Detokenizer(self._tokenizer.decode_with_special, before)
        token = detokenizer.push([stop]) + detokenizer.flush()
        # A stop word may begin in the text and end with the stop token.
        return word if word.endswith(token) else token

    def _rows(self, kind: OutputKind) -> np.ndarray | None:
        """Up to the row that predicts the last token shown."""
        if (log := self.state.row_logs.get(kind)) is None:
            return None
        end = len(self.state.request.prompt) - 1 + self._shown
        return log.rows[: max(0, end - log.first)]
