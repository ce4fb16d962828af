"""What the device must know about a sequence besides its tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from jaxmind.runtime.embeddings import Span
from jaxmind.sampling.constraints import Constraints
from jaxmind.sampling.settings import Settings
from jaxmind.scheduling.sequence import Sequence

Tap = Literal["logits", "last_hidden_state"]


@dataclass(frozen=True)
class Recipe:
    settings: Settings[float]
    stretch: float
    constraints: Constraints | None
    top: int | None  # Alternatives to report for each sample; None reports no logprobs.
    prompt_top: int | None
    spans: tuple[Span, ...] = ()
    taps: Mapping[Tap, int] = field(default_factory=dict)  # The first position to report.


class HasRecipe(Protocol):
    recipe: Recipe


Owners = Mapping[Sequence, HasRecipe]
