"""What the engine gives back. Fields read as attributes, or as a dict's items as in nano-vllm."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from itertools import starmap
from typing import Any, Literal

import numpy as np

from jaxmind.errors import ErrorCode
from jaxmind.vllm_outputs import CompletionOutput, Logprob, Origin

FinishReason = Literal["stop", "length", "abort", "error"]
HiddenStates = dict[int, np.ndarray]  # For each of the engine's hidden_layers, a row to a token.


@dataclass(frozen=True)
class _Record(dict[str, Any]):
    """Also a dict of its fields, so that `json.dumps` and pandas take it as it is."""

    def __post_init__(self) -> None:
        self.update(vars(self))

    def __ne__(self, other: object) -> bool:
        return not self == other  # dict's own would compare the items, and not the fields.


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
    stop_reason: str | int | None = None  # Which of `stop` or `stop_token_ids` ended it.
    weight_version: int = 0  # That of the weights that drew the last token.
    token_versions: list[int] | None = None  # The same for each token.
    hidden_states: HiddenStates | None = None  # Those that each token was drawn from.
    # [positions, layers, top_k], for the prompt and every token but the last.
    routed_experts: np.ndarray | None = field(default=None, compare=False)
    # The parts of `text`.
    content: str = ""  # The answer, without the thinking and the tool calls.
    reasoning: str | None = None  # The thinking, without its tags. None if there is none.
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # In OpenAI's shape.
    reasoning_unfinished: bool = False  # Whether the output ended in the thought, with no answer.


@dataclass(frozen=True)
class Output(Completion):
    """One prompt's result. The fields of Completion mirror the first of `samples`."""

    # Slots keep these out of `vars`, which has only the fields.
    __slots__ = ("_origin", "_views")

    prompt_token_ids: list[int]
    prompt_logprobs: list[float] | None  # For each prompt token after the first.
    prompt_top_logprobs: list[dict[int, float]] | None
    samples: list[Completion]
    prompt_hidden_states: HiddenStates | None = None
    prompt: str | None = field(default=None, compare=False)  # None if it was given as ids.

    # The rest are vLLM's shapes.
    @property
    def outputs(self) -> list[CompletionOutput]:
        return self._once("outputs", lambda: list(starmap(self._view, enumerate(self.samples))))

    @property
    def prompt_logprob_dicts(self) -> list[dict[int, Logprob] | None] | None:
        """vLLM's `prompt_logprobs`."""
        if (tops := self.prompt_top_logprobs) is None:
            return None
        origin, tokens = self._request, self.prompt_token_ids
        return self._once(
            "prompt", lambda: [None, *origin.logprobs(tokens[1:], tops, origin.prompt_alternatives)]
        )

    @property
    def request_id(self) -> str:
        return self._request.request_id

    @property
    def num_cached_tokens(self) -> int:
        return self._request.num_cached_tokens

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    def __getstate__(self) -> tuple[dict[str, Any], Origin]:
        lists = [self.prompt_top_logprobs, *(sample.top_logprobs for sample in self.samples)]
        tokens = (token for tops in lists for top in tops or () for token in top)
        return vars(self), self._request.without_tokenizer(tokens)

    def __setstate__(self, state: tuple[dict[str, Any], Origin]) -> None:
        vars(self).update(state[0])
        set_origin(self, state[1])

    @property
    def _request(self) -> Origin:
        return getattr(self, "_origin", Origin())

    def _once(self, name: str, make: Callable[[], Any]) -> Any:
        """Scripts index a view in their loops, so it is kept."""
        views: dict[str, Any] = getattr(self, "_views", {})
        if name not in views:
            views[name] = make()
            object.__setattr__(self, "_views", views)
        return views[name]

    def _view(self, index: int, sample: Completion) -> CompletionOutput:
        origin, tokens, tops = self._request, sample.token_ids, sample.top_logprobs
        return CompletionOutput(
            index,
            sample.text,
            tokens,
            None if sample.logprobs is None else sum(sample.logprobs, 0.0),
            None if tops is None else origin.logprobs(tokens, tops, origin.alternatives),
            sample.finish_reason,
            sample.stop_reason,
            sample.content,
            sample.reasoning,
            sample.tool_calls,
            sample.reasoning_unfinished,
            routed_experts=sample.routed_experts,
        )


RequestOutput = Output  # vLLM's name. `jaxmind.RequestOutput` is LMDeploy's.


def set_origin(output: Output, origin: Origin) -> None:
    object.__setattr__(output, "_origin", origin)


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
    draft_tokens: int = field(default=0, kw_only=True)  # Verified by speculation.
    accepted_draft_tokens: int = field(default=0, kw_only=True)


@dataclass(frozen=True)
class ScheduleMetrics(Metrics):
    """As TurboMind counts: an idle session is a waiting sequence, and a queued request is not."""

    queued_requests: int  # Those beyond `max_batch_size`.
