"""What every drafter provides. Drafts decide only how many tokens a pass yields, never which."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from jaxtyping import Array, Float, Int32

from jaxmind.layers.batch import PagedBatch
from jaxmind.models.decoder import Decoder
from jaxmind.models.spec import ModelSpec
from jaxmind.runtime.slot_state import SlotState
from jaxmind.runtime.step_inputs import Tables
from pallas_kernels.paged_attention import Cache


class DraftRows(NamedTuple):
    slot: Int32[Array, " rows"]
    position: Int32[Array, " rows"]  # Of the last known token, which is not computed yet.
    most: Int32[Array, " rows"]  # Drafts that can be of use. Pages reach to position + most.
    rope_scale: Float[Array, " rows"]
    tables: Tables
    page_size: int
    groups: Int32[Array, " slots"]  # Equal for samples of one prompt, unless negative.
    # From final hidden states, the tokens that the rows would sample at the given positions.
    draw: Callable[[Array, Array], Array]


@dataclass(frozen=True)
class Drafter(ABC):
    """It is static in the programs. Any weights are the model's, and any KV is among the caches."""

    num_drafts: int
    # Whether it can `review`. Otherwise only a round of speculation tells how its drafts fare.
    has_hindsight: ClassVar[bool] = False
    # Whether it has to `observe` every pass. Otherwise plain steps run the programs that they run
    # without speculation.
    observes: ClassVar[bool] = False

    @abstractmethod
    def propose(
        self, model: Decoder, caches: list[Cache], state: SlotState, rows: DraftRows
    ) -> tuple[list[Cache], Int32[Array, "rows drafts"], Int32[Array, " rows"]]:
        """The caches, each row's drafts, and how many of them count."""

    def observe(
        self,
        model: Decoder,
        caches: list[Cache],
        state: SlotState,
        slot: Int32[Array, " rows"],
        batch: PagedBatch,
        hidden: Float[Array, "tokens hidden"],
        num_kept: Int32[Array, " rows"],
    ) -> tuple[list[Cache], SlotState]:
        """Follow a pass of the model, of which each row's first `num_kept` tokens stand."""
        return caches, state

    def review(
        self, state: SlotState, rows: Int32[Array, "rows 3"], groups: Int32[Array, " slots"]
    ) -> Int32[Array, "rows 3"]:
        """The `DraftTally` that a round would have had, if it had yielded the latest tokens."""
        raise NotImplementedError

    def abstract_memory(self, model: Decoder, slots: int) -> Any:
        """The arrays of `SlotState.draft_memory`, as ShapeDtypeStructs with a row for each slot."""
        return None

    def cost(self, spec: ModelSpec) -> float:
        """Of proposing, in plain passes of the model."""
        return 0.0


def weights_read(spec: ModelSpec, tokens: int) -> float:
    """By a pass of the model over so many tokens."""
    parts = (part for layer in spec.layers for part in (layer.mixer, layer.mlp))
    return spec.vocab * spec.hidden + sum(part.weights_read(spec.hidden, tokens) for part in parts)
