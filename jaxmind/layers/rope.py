"""Rotary position embeddings and their scalings. Angles are always float32."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from pallas_kernels.prepare_qkv import Rotation


@dataclass(frozen=True)
class Rope:
    """Unscaled RoPE. A scaling overrides what it changes."""

    dim: int  # How many leading elements of a head rotate.
    theta: float

    def rotation(
        self, positions: Int32[Array, " tokens"], rope_scale: Float[Array, " tokens"], head_dim: int
    ) -> Rotation:
        angles = positions[:, None] * self.token_frequencies(rope_scale)
        still = (0, 0), (0, (head_dim - self.dim) // 2)  # The other elements rotate by 0.
        cos, sin = jnp.cos(angles) * self.gain, jnp.sin(angles) * self.gain
        return Rotation(jnp.pad(cos, still, constant_values=1), jnp.pad(sin, still))

    def frequencies(self) -> np.ndarray:
        return self.theta ** -(np.arange(0, self.dim, 2) / self.dim)

    def token_frequencies(self, rope_scale: Float[Array, " tokens"]) -> Float[Array, "... half"]:
        return jnp.asarray(self.frequencies(), jnp.float32)

    def rope_scale(self, length: Any) -> Any:
        """The one number by which a request's RoPE may differ from others'. It is set at admission,
        and again at `switch_len`. `length` is an integer, or an array of them."""
        return 1.0

    @property
    def length_rule(self) -> tuple[object, ...] | None:
        """What `rope_scale` depends on besides the length, or None if it is always 1."""
        return None

    @property
    def switch_len(self) -> int | None:
        """A sequence that grows past this is computed again, with a new `rope_scale`."""
        return None

    @property
    def gain(self) -> float:
        return 1.0


NO_ROPE = Rope(dim=0, theta=1.0)


@dataclass(frozen=True)
class LinearRope(Rope):
    factor: float

    def frequencies(self) -> np.ndarray:
        return super().frequencies() / self.factor


@dataclass(frozen=True)
class ProportionalRope(LinearRope):
    """Has the frequencies and pairs of the whole head, but only the fastest pairs turn. A partial
    RoPE differs in both: it treats the part that turns as if it were the head."""

    turning_pairs: int

    def frequencies(self) -> np.ndarray:
        return np.where(np.arange(self.dim // 2) < self.turning_pairs, super().frequencies(), 0)


@dataclass(frozen=True)
class DynamicRope(Rope):
    """Dynamic NTK: past the trained length, theta grows by `rope_scale ** (d / (d - 2))`."""

    factor: float
    trained_len: int

    def rope_scale(self, length: Any) -> Any:
        # Arithmetic in place of `if`, so that `length` can be an array.
        grows = (length > self.trained_len) * (self.factor > 1)
        return 1.0 + grows * self.factor * (length / self.trained_len - 1)

    @property
    def length_rule(self) -> tuple[object, ...]:
        return "dynamic", self.factor, self.trained_len

    def token_frequencies(self, rope_scale: Float[Array, " tokens"]) -> Float[Array, "... half"]:
        exponents = jnp.arange(0, self.dim, 2) / (self.dim - 2)
        return super().token_frequencies(rope_scale) * rope_scale[:, None] ** -exponents


@dataclass(frozen=True)
class Llama3Rope(Rope):
    """Divides the frequencies that complete under `low_turns` periods within the trained length,
    keeps those that complete over `high_turns`, and blends in between."""

    factor: float
    trained_len: int
    low_turns: float
    high_turns: float

    def frequencies(self) -> np.ndarray:
        plain = super().frequencies()
        turns = self.trained_len * plain / (2 * math.pi)
        kept = np.interp(turns, [self.low_turns, self.high_turns], [0, 1])
        return plain * (kept + (1 - kept) / self.factor)


@dataclass(frozen=True)
class YarnRope(Rope):
    """Like Llama3Rope, but blends by dimension, and sharpens attention."""

    factor: float
    trained_len: int
    low_turns: float
    high_turns: float
    whole_dims: bool
    attention_factor: float

    def frequencies(self) -> np.ndarray:
        first, last = (
            self.dim / 2 * math.log(self.trained_len / (2 * math.pi * turns), self.theta)
            for turns in (self.high_turns, self.low_turns)
        )
        if self.whole_dims:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.dim - 1)
        slowed = np.clip((np.arange(self.dim // 2) - first) / (last - first or 1e-3), 0, 1)
        return super().frequencies() * (1 - slowed + slowed / self.factor)

    @property
    def gain(self) -> float:
        return self.attention_factor


@dataclass(frozen=True)
class LongRope(Rope):
    """Divides each frequency by its own factor, from a list for short sequences or one for long."""

    trained_len: int
    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]
    attention_factor: float

    def rope_scale(self, length: Any) -> Any:
        """1 selects the short factors, and 2 the long ones."""
        return 1.0 + (length > self.trained_len)

    @property
    def length_rule(self) -> tuple[object, ...]:
        return "longrope", self.trained_len

    def token_frequencies(self, rope_scale: Float[Array, " tokens"]) -> Float[Array, "... half"]:
        short, long = (
            jnp.asarray(self.frequencies() / factors, jnp.float32)
            for factors in (self.short_factors, self.long_factors)
        )
        return jnp.where(rope_scale[:, None] > 1, long, short)

    @property
    def switch_len(self) -> int:
        return self.trained_len

    @property
    def gain(self) -> float:
        return self.attention_factor


def logn_gain(positions: Int32[Array, " tokens"], trained_len: int) -> Float[Array, " tokens"]:
    """LogN: a factor on each query that keeps attention as sharp as at the trained length."""
    return jnp.where(positions > trained_len, jnp.log(positions) / math.log(trained_len), 1.0)


@dataclass(frozen=True)
class QueryScaling:
    """Llama 4's factor on each query, which rises by a step at every multiple of `period`."""

    beta: float
    period: int

    def gain(self, positions: Int32[Array, " tokens"]) -> Float[Array, " tokens"]:
        return 1 + self.beta * jnp.log1p(positions // self.period)
