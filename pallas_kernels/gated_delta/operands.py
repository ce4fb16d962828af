"""A layer's sizes, its weights, and the pools that hold its state."""

from dataclasses import dataclass, field
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Shaped

L2_EPS = 1e-6  # Under the root of the norm of q and of k.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DeltaWeights:
    """Each may be of any float type."""

    conv: Float[Array, "conv_width channels"]  # The last row multiplies the newest token.
    a_log: Float[Array, " value_heads"]
    dt_bias: Float[Array, " value_heads"]
    norm: Float[Array, " value_dim"]  # The gated RMSNorm's factors.
    eps: float = field(metadata={"static": True})


class DeltaState(NamedTuple):
    """An entry is all that a layer remembers of one sequence."""

    recurrent: Float32[Array, "entries value_heads value_dim key_dim"]
    conv: Shaped[Array, "entries history channels"]  # The last inputs, oldest first.


class Pending(NamedTuple):
    """The tokens that each row has verified last, which its entry has not taken in."""

    qkv: Float[Array, "rows width key_heads head_channels"]  # The convolution's inputs.
    gates: Float32[Array, "rows width key_heads group_x2"]  # The log-decays, and then the betas.

    @classmethod
    def zeros(cls, rows: int, width: int, shape: "DeltaShape", dtype: DTypeLike) -> "Pending":
        by_head = rows, width, shape.key_heads
        qkv = jnp.zeros((*by_head, shape.head_channels), dtype)
        return cls(qkv, jnp.zeros((*by_head, 2 * shape.group), jnp.float32))


class DeltaShape(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @classmethod
    def of(cls, qkvz: Array, ba: Array, weights: DeltaWeights) -> "DeltaShape":
        """Checks that the operands agree."""
        *tokens, key_heads, width = qkvz.shape
        group, value_dim = ba.shape[-1] // 2, len(weights.norm)
        key_dim = width // 2 - group * value_dim
        shape = cls(key_heads, key_heads * group, key_dim, value_dim, len(weights.conv))
        chex.assert_shape(qkvz, (*tokens, key_heads, shape.head_channels + group * value_dim))
        chex.assert_shape(ba, (*tokens, key_heads, 2 * group))
        chex.assert_shape(weights.conv, (shape.conv_width, shape.channels))
        chex.assert_shape([weights.a_log, weights.dt_bias], (shape.value_heads,))
        return shape

    @property
    def group(self) -> int:
        """The value heads of one key head."""
        return self.value_heads // self.key_heads

    @property
    def head_channels(self) -> int:
        """The convolution's channels for one key head."""
        return 2 * self.key_dim + self.group * self.value_dim

    @property
    def channels(self) -> int:
        return self.key_heads * self.head_channels

    @property
    def recurrent(self) -> tuple[int, int, int]:
        """The shape of an entry of `DeltaState.recurrent`."""
        return self.value_heads, self.value_dim, self.key_dim

    @property
    def history(self) -> tuple[int, int]:
        """The shape of an entry of `DeltaState.conv`."""
        return self.conv_width - 1, self.channels


def state_shapes(entries: int, shape: DeltaShape, dtype: DTypeLike, platform: str) -> DeltaState:
    """A state of ShapeDtypeStructs, for activations of `dtype`."""
    # A CPU keeps 16-bit floats as raw bits: it would widen the whole pool to scatter floats.
    floats = jnp.uint16 if platform == "cpu" and jnp.dtype(dtype).itemsize == 2 else dtype

    def pool(entry: tuple[int, ...], dtype: DTypeLike) -> Array:
        return jax.ShapeDtypeStruct((entries, *entry), dtype)  # type: ignore[return-value]

    return DeltaState(pool(shape.recurrent, jnp.float32), pool(shape.history, floats))
