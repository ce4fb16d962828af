"""The activations of a gated MLP, in operations that XLA and Mosaic GPU both have."""

import math
from typing import Literal

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

Gate = Literal["silu", "gelu"]


def apply_gate(kind: Gate, gate: Array, up: Array) -> Array:
    if kind == "silu":
        return gate * lax.logistic(gate) * up
    # GELU's tanh approximation, since 1 + tanh(z) = 2 logistic(2z).
    wide = gate.astype(jnp.float32)
    opening = lax.logistic(math.sqrt(8 / math.pi) * (wide + 0.044715 * wide * wide * wide))
    return (wide * opening).astype(up.dtype) * up
