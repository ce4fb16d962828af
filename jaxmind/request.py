"""The one record of what a caller asks of the engine. Every API builds it, and nothing edits it."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxmind.sampling_params import SamplingParams

# What can be reported for each position that the model computes.
OutputKind = Literal["logprobs", "logits", "last_hidden_state", "hidden_states"]


class EmbedSpan(NamedTuple):
    """Vectors that stand in for the embeddings of consecutive tokens."""

    start: int  # A position in the whole sequence, a session's history included.
    rows: np.ndarray  # [tokens, hidden]

    @property
    def end(self) -> int:
        return self.start + len(self.rows)


@dataclass(frozen=True, eq=False)
class Adapter:
    """One version of a LoRA adapter."""

    key: bytes  # Equal only for equal factors. It is part of the key of all KV that they shape.
    factors: tuple[Any, ...] = field(repr=False)  # As the runner writes them into a place.


class SessionKV(NamedTuple):
    """The KV that a session's last turn left behind. It holds no page: it names them in the
    pool's index, where they last until they are evicted."""

    keys: tuple[Hashable, ...]  # One for each page: by position, then by cache group.
    length: int  # Leading positions that still match the session's tokens.
    rope_scale: float
    adapter_key: bytes = b""

    def truncated(self, length: int) -> "SessionKV":
        return self._replace(length=min(self.length, length))


@dataclass(frozen=True, eq=False)
class Request:
    prompt: list[int]
    params: SamplingParams
    index: int = 0  # The caller's number for it, which comes back with its updates.
    _: KW_ONLY
    streaming: bool = False  # Whether each step's tokens are reported, or only the whole.
    replica: int | None = None  # The replica to run on, or None to take the least loaded.
    streams_used: int = 0  # Of its seed, from `params.seed_stream` on, by equal requests before it.
    adapter: Adapter | None = None  # None takes the engine's default, if it has one.
    banned_ids: tuple[int, ...] = ()
    input_embeds: tuple[EmbedSpan, ...] = ()
    # For each kind of output that is wanted besides those of `params`, its first position.
    outputs: Mapping[OutputKind, int] = field(default_factory=dict)

    # For scoring.
    context_len: int | None = None  # Leading tokens of the prompt that are not scored.
    last_target: int | None = None  # A token after the prompt, scored but never computed.

    # For a session's turn.
    session_kv: SessionKV | None = None
    keeps_session_kv: bool = False

    # For LMDeploy's rules on text.
    decode: Callable[[list[int]], str] | None = None  # In place of the tokenizer's.
    bans_special_stops: bool = False  # Whether min_tokens bans a stop that is a special token.
    shows_stop: bool = False  # Whether the caller puts the stop back into the text.

    @property
    def is_watched(self) -> bool:
        """Whether the output thread needs each step's samples, or only all tokens at the end."""
        return self.streaming or bool(self.params.stop) or self.params.logprobs is not None

    @property
    def scored_positions(self) -> range:
        """Those whose next token gets a prompt logprob."""
        end = len(self.prompt) - (self.last_target is None)
        return range((self.context_len or 1) - 1, end)

    def targets(self, start: int, end: int) -> list[int]:
        """The tokens that follow these scored positions."""
        tokens = self.prompt[start + 1 : end + 1]
        if self.last_target is not None and end == len(self.prompt):
            tokens.append(self.last_target)
        return tokens


def clip_spans(spans: Iterable[EmbedSpan], start: int, end: int) -> tuple[EmbedSpan, ...]:
    """The parts that lie within these positions."""
    return tuple(
        EmbedSpan(first, span.rows[first - span.start : end - span.start])
        for span in spans
        if (first := max(start, span.start)) < min(end, span.end)
    )
