"""Everything that the decoder needs to know about a model, and nothing about its name."""

from dataclasses import dataclass
from typing import Literal

from jaxmind.layers.attention import AttentionSpec
from jaxmind.layers.experts import ExpertSpec
from jaxmind.layers.norm import NormSpec
from jaxmind.layers.rope import Rope
from jaxmind.layers.sharding import round_up
from jaxmind.models.cache_groups import CacheGroups
from jaxmind.models.quantization import Quantization, stored_group_size
from pallas_kernels.gates import Gate

Naming = Literal["llama", "internlm2", "mixtral", "phi3"]


@dataclass(frozen=True)
class ModelSpec:
    vocab: int
    hidden: int
    mlp: int
    attention: AttentionSpec
    windows: tuple[int | None, ...]  # One for each layer; None attends to everything.
    rope: Rope
    trained_len: int
    max_len: int  # The context, once it is scaled.
    norm: NormSpec
    mlp_bias: bool
    tied_head: bool
    gate: Gate = "silu"
    experts: ExpertSpec | None = None
    dense_layers: tuple[int, ...] = ()  # These have the plain MLP, even if there are experts.
    sliding_rope: Rope | None = None  # In place of `rope`, in layers that have a window.
    post_norms: bool = False  # Whether attention's and the MLP's results are normalised too.
    embedding_gain: float = 1
    logit_cap: float | None = None
    logn: bool = False  # Whether queries past `trained_len` are scaled up.
    naming: Naming = "llama"  # Of the checkpoint's tensors.
    quantization: Quantization | None = None

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def cache_groups(self) -> CacheGroups:
        return CacheGroups.of(self.windows)

    def experts_in(self, layer: int) -> ExpertSpec | None:
        return None if layer in self.dense_layers else self.experts

    def padded_mlp(self, tp: int) -> int:
        """A width that gives each device an equal share, of whole int4 blocks if there are any."""
        return round_up(self.mlp, tp * (stored_group_size(self.mlp) if self.quantization else 1))
