"""The activations of a gated MLP, in operations that XLA and Mosaic GPU both have."""

import math
from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


@dataclass(frozen=True)
class ClampedGate:
    """A SiLU with a `slope` inside its sigmoid, times `up + 1`. First, the gate is clamped to
    `limit` from above, and `up` from both sides."""

    limit: float
    slope: float


Gate = Literal["silu", "gelu"] | ClampedGate


def apply_gate(kind: Gate, gate: Array, up: Array) -> Array:
    if isinstance(kind, ClampedGate):
        gate, up = jnp.minimum(gate, kind.limit), jnp.clip(up, -kind.limit, kind.limit)
        return gate * lax.logistic(kind.slope * gate) * (up + 1)
    if kind == "silu":
        return gate * lax.logistic(gate) * up
    # GELU's tanh approximation, since 1 + tanh(z) = 2 logistic(2z).
    wide = gate.astype(jnp.float32)
    opening = lax.logistic(math.sqrt(8 / math.pi) * (wide + 0.044715 * wide * wide * wide))
    return (wide * opening).astype(up.dtype) * up
