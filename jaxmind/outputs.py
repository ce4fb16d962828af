"""What the engine gives back. Fields read as attributes, or by name as in nano-vllm."""

from dataclasses import dataclass, fields
from typing import Any, Literal

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True)
class _Record:
    def keys(self) -> list[str]:
        return [field.name for field in fields(self)]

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


@dataclass(frozen=True)
class Output(Completion):
    """One prompt's result. The fields of Completion mirror the first of `samples`."""

    prompt_token_ids: list[int]
    prompt_logprobs: list[float] | None  # For each prompt token after the first.
    prompt_top_logprobs: list[dict[int, float]] | None
    samples: list[Completion]


@dataclass(frozen=True)
class Delta(Completion):
    """What one completion gained since its last delta. Only the last has a `finish_reason`."""

    index: int  # Of the prompt.
    sample: int
    prompt_logprobs: list[float] | None  # In the first delta of a prompt's first sample.
    prompt_top_logprobs: list[dict[int, float]] | None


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
    prefix_hit_tokens: int  # Found in the prefix cache, a running twin or a session's last turn.
    compilations: int
    kernel_backend: str


@dataclass(frozen=True)
class ScheduleMetrics(Metrics):
    """As TurboMind counts: an idle session is a waiting sequence, and a queued request is not."""

    queued_requests: int  # Those beyond `max_batch_size`.
