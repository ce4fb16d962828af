"""Everything that the decoder needs to know about a model, and nothing about its name."""

from dataclasses import dataclass

from jaxmind.layers.attention import AttentionSpec
from jaxmind.layers.rope import Rope


@dataclass(frozen=True)
class ModelSpec:
    vocab: int
    hidden: int
    mlp: int
    attention: AttentionSpec
    windows: tuple[int | None, ...]  # One for each layer; None attends to everything.
    rope: Rope
    max_len: int
    norm_eps: float
    mlp_bias: bool
    tied_head: bool
