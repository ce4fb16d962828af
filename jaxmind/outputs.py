"""What the engine gives back. Fields read as attributes, or by name as in nano-vllm."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Literal

import numpy as np

from jaxmind.errors import ErrorCode

FinishReason = Literal["stop", "length", "abort", "error"]
HiddenStates = dict[int, np.ndarray]  # For each of the engine's hidden_layers, a row to a token.


@dataclass(frozen=True)
class _Record:
    def keys(self) -> list[str]:
        return [each.name for each in fields(self)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __contains__(self, name: object) -> bool:
        return name in self.keys()

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return getattr(self, name)


@dataclass(frozen=True)
class Completion(_Record):
    text: str  # Without special tokens or the stop that ended it.
    token_ids: list[int]  # With a final end-of-sequence token.
    finish_reason: FinishReason | None
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    error: str | None  # Why `finish_reason` is "error".
    _: KW_ONLY
    error_code: ErrorCode | None = None  # The kind of `error`.
    weight_version: int = 0  # Updates that the weights had had when the last token was drawn.
    token_versions: list[int] | None = None  # The same for each token.
    hidden_states: HiddenStates | None = None  # Those that each token was drawn from.
    # The parts of `text`.
    content: str = ""  # The answer, without the thinking and the tool calls.
    reasoning: str | None = None  # The thinking, without its tags. None if there is none.
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # In OpenAI's shape.
    reasoning_unfinished: bool = False  # Whether the output ended in the thought, with no answer.


@dataclass(frozen=True)
class Output(Completion):
    """One prompt's result. The fields of Completion mirror the first of `samples`."""

    prompt_token_ids: list[int]
    prompt_logprobs: list[float] | None  # For each prompt token after the first.
    prompt_top_logprobs: list[dict[int, float]] | None
    samples: list[Completion]
    prompt_hidden_states: HiddenStates | None = None


@dataclass(frozen=True)
class Delta(Completion):
    """What one completion gained since its last delta. Only the last has a `finish_reason`."""

    index: int  # Of the prompt.
    sample: int
    prompt_logprobs: list[float] | None  # In the first delta of a prompt's first sample.
    prompt_top_logprobs: list[dict[int, float]] | None
    prompt_hidden_states: HiddenStates | None = None


@dataclass(frozen=True)
class Score(_Record):
    """How likely a continuation is, given its context."""

    logprob: float
    token_logprobs: list[float]
    is_greedy: bool  # Whether each of its tokens is the likeliest.


@dataclass(frozen=True)
class Metrics(_Record):
    total_seqs: int
    active_seqs: int
    waiting_seqs: int
    total_blocks: int
    active_blocks: int  # Held by a sequence.
    cached_blocks: int  # Held by none, but kept for a prefix hit or a session.
    free_blocks: int
    preemptions: int
    prefix_hit_tokens: (
        int  # Found in the prefix cache, a running duplicate or a session's last turn.
    )
    compilations: int
    kernel_backend: str


@dataclass(frozen=True)
class ScheduleMetrics(Metrics):
    """As TurboMind counts: an idle session is a waiting sequence, and a queued request is not."""

    queued_requests: int  # Those beyond `max_batch_size`.
