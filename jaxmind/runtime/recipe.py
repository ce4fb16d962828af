"""What the device must know about a sequence besides its tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from jaxmind.runtime.embeddings import Span
from jaxmind.sampling.constraints import Constraints
from jaxmind.sampling.settings import Settings
from jaxmind.scheduling.sequence import Sequence

Tap = Literal["logits", "last_hidden_state", "hidden_states"]


@dataclass(frozen=True)
class Recipe:
    settings: Settings[float]
    stretch: float
    constraints: Constraints | None
    top: int | None  # Alternatives to report for each sample; None reports no logprobs.
    prompt_top: int | None
    spans: tuple[Span, ...] = ()
    taps: Mapping[Tap, int] = field(default_factory=dict)  # The first position to report.
    coda: tuple[int, ...] = ()  # At most one token after the prompt, scored but never computed.

    @property
    def salt(self) -> bytes:
        """Whatever shapes the KV besides the tokens."""
        return str(self.stretch).encode()

    def scored_tokens(self, seq: Sequence, start: int, end: int) -> list[int]:
        """Those that follow these positions, as far as they are scored."""
        tokens = seq.tokens[start + 1 : min(end + 1, seq.prompt_len)]
        return [*tokens, *self.coda] if start < seq.prompt_len <= end else tokens


class HasRecipe(Protocol):
    recipe: Recipe


Owners = Mapping[Sequence, HasRecipe]
