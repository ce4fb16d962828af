"""What a layer type provides. A decoder layer has two sublayers: a mixer, which passes information
between tokens, and an MLP, which treats each token alone.

Each type is a frozen spec, which knows the checkpoint's side, and the module that it builds, which
knows the devices' side. Paths and tensor names are relative to the sublayer.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from flax import nnx
from jaxtyping import Array, Bool, Float

from jaxmind.layers.batch import BatchPlanner
from jaxmind.layers.cache_spec import CacheSpec
from jaxmind.layers.formats.base import WeightFormat
from jaxmind.layers.kernel_policy import KernelChoice
from jaxmind.layers.norm import Normed, NormSpec
from jaxmind.layers.rope import Rope
from jaxmind.layers.rules import Rules
from jaxmind.layers.shard_layout import ShardLayout
from jaxmind.layers.sharding import Placement

Input = Normed | Float[Array, "tokens hidden"]  # A plain array, if no norm precedes the sublayer.


@dataclass(frozen=True)
class BuildContext:
    """What all layers of a model have in common."""

    hidden: int
    norm: NormSpec
    weight_format: WeightFormat
    placement: Placement


class Sublayer(nnx.Module):
    @abstractmethod
    def shard_layouts(self) -> dict[str, ShardLayout]:
        """By path, for the parameters that differ from their rule's result."""


class Mixer(Sublayer):
    kernel: KernelChoice

    @property
    def tile_tokens(self) -> int | None:
        """The most tokens that can attend to a shared prefix together. None if none can."""
        return None

    def precompute(self) -> None:
        """Do now, in place, what depends on the weights alone."""

    @abstractmethod
    def plan(self, planner: BatchPlanner, cache_group: int) -> Any:
        """The metadata that `__call__` needs from the batch. Equal mixers share one plan."""

    @abstractmethod
    def __call__(
        self, x: Input, cache: Any, metadata: Any, residual: Array | None
    ) -> tuple[Float[Array, "tokens hidden"], Any]:
        """Returns the output, with any `residual` added, and the updated cache."""


class MLP(Sublayer):
    @abstractmethod
    def __call__(
        self, x: Input, residual: Array | None, live: Bool[Array, " tokens"] | None = None
    ) -> Float[Array, "tokens hidden"]:
        """Returns the output, with any `residual` added. Tokens that are not `live` are padding,
        which a layer may skip if it leaves their outputs finite."""


@dataclass(frozen=True)
class SublayerSpec(ABC):
    path: ClassVar[str]  # Within the decoder layer. Converted checkpoints store it.
    source: ClassVar[str]  # Within a layer of a Hugging Face checkpoint.

    @abstractmethod
    def rules(self, hidden: int, *, stacked: bool) -> Rules:
        """`stacked` is for checkpoints that hold all experts in one tensor."""

    @abstractmethod
    def weights_read(self, hidden: int, tokens: int) -> float:
        """How many weights a step of so many tokens reads, on average."""


@dataclass(frozen=True)
class MixerSpec(SublayerSpec):
    rope: Rope | None

    @property
    @abstractmethod
    def cache(self) -> CacheSpec: ...

    @abstractmethod
    def choose_kernel(self, placement: Placement) -> KernelChoice: ...

    @abstractmethod
    def build(self, context: BuildContext) -> Mixer: ...


@dataclass(frozen=True)
class MLPSpec(SublayerSpec):
    @abstractmethod
    def build(self, context: BuildContext) -> MLP: ...
