"""Everything that the decoder needs to know about a model, and nothing about its name."""

from dataclasses import dataclass
from typing import Literal

from jaxmind.layers.attention import AttentionSpec
from jaxmind.layers.rope import Rope
from jaxmind.layers.sharding import round_up
from jaxmind.models.quantization import Quantization, block_size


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
    norm_eps: float
    mlp_bias: bool
    tied_head: bool
    logn: bool = False  # Whether queries past `trained_len` are scaled up.
    naming: Literal["llama", "internlm2"] = "llama"  # Of the checkpoint's tensors.
    quantization: Quantization | None = None

    def padded_mlp(self, tp: int) -> int:
        """A width that gives each device an equal share, of whole int4 blocks if there are any."""
        return round_up(self.mlp, tp * (block_size(self.mlp) if self.quantization else 1))
