"""Everything that the decoder needs to know about a model, and nothing about its name."""

from dataclasses import dataclass
from typing import Literal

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
    trained_len: int
    max_len: int  # The context, once it is scaled.
    norm_eps: float
    mlp_bias: bool
    tied_head: bool
    logn: bool = False  # Whether queries past `trained_len` are scaled up.
    naming: Literal["llama", "internlm2"] = "llama"  # Of the checkpoint's tensors.
