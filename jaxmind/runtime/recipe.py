"""What the device must know about a sequence besides its tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from jaxmind.runtime.embeddings import EmbedSpan
from jaxmind.sampling.constraints import Constraints
from jaxmind.sampling.settings import Settings
from jaxmind.scheduling.sequence import Sequence

OutputKind = Literal["logits", "last_hidden_state", "hidden_states"]


@dataclass(frozen=True)
class Recipe:
    settings: Settings[float]
    rope_scale: float
    constraints: Constraints | None
    top: int | None  # Alternatives to report for each sample; None reports no logprobs.
    prompt_top: int | None
    spans: tuple[EmbedSpan, ...] = ()
    taps: Mapping[OutputKind, int] = field(default_factory=dict)  # The first position to report.
    last_target: tuple[
        int, ...
    ] = ()  # At most one token after the prompt, scored but never computed.

    @property
    def salt(self) -> bytes:
        """Whatever shapes the KV besides the tokens."""
        return str(self.rope_scale).encode()

    def scored_tokens(self, seq: Sequence, start: int, end: int) -> list[int]:
        """Those that follow these positions, as far as they are scored."""
        tokens = seq.tokens[start + 1 : min(end + 1, seq.prompt_len)]
        return [*tokens, *self.last_target] if start < seq.prompt_len <= end else tokens


class HasRecipe(Protocol):
    recipe: Recipe


Owners = Mapping[Sequence, HasRecipe]
