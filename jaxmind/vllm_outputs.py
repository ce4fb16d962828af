"""vLLM's shapes for a result. They are made from an `Output` only when somebody reads them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Spell = Callable[[int], str | None]  # Gives a token's text.


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None  # From 1. None for a token that is not among the alternatives.
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None  # None, like `logprobs`, unless those were asked for.
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    # vLLM has these only in its server.
    content: str = ""
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    reasoning_unfinished: bool = False
    routed_experts: np.ndarray | None = field(default=None, compare=False, kw_only=True)

    def finished(self) -> bool:
        return self.finish_reason is not None


class Origin(NamedTuple):
    """What vLLM's shapes need to know of a request, beyond the fields of its output."""

    request_id: str = ""
    num_cached_tokens: int = 0
    alternatives: int | None = None  # As many as were asked for, at each position of the output.
    prompt_alternatives: int | None = None
    spell: Spell | None = None

    def logprobs(
        self, tokens: list[int], tops: list[dict[int, float]], alternatives: int | None
    ) -> list[dict[int, Logprob]]:
        """In each of `tops` the likeliest come first. In the result, the token itself does."""
        spell, positions = self.spell, []
        ranked = math.inf if alternatives is None else alternatives
        for own, top in zip(tokens, tops, strict=True):
            entries = {
                token: Logprob(
                    value, rank if rank <= ranked else None, spell(token) if spell else None
                )
                for rank, (token, value) in enumerate(top.items(), 1)
            }
            positions.append({own: entries[own], **entries})
        return positions

    def without_tokenizer(self, tokens: Iterable[int]) -> "Origin":
        """A copy that is small enough to pickle, and can spell only these tokens."""
        if not (spell := self.spell):
            return self
        return self._replace(spell={token: spell(token) for token in set(tokens)}.get)
