"""The matrix that turns a latent into each head's key and value, and ways around doing so.

A query's product with a key is also that of the latent with the query times the keys' matrix. An
average of values is also the values' matrix times the average of the latents. So cached latents
are never expanded: the matrix is *absorbed* into what comes before and after attention.
"""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmind.layers.formats.dense import DenseWeight
from jaxmind.layers.linear import Linear
from jaxmind.layers.shard_layout import ShardLayout, pad_indexes
from jaxmind.layers.sharding import Placement


class LatentExpansion(Linear):
    """Each device's rows are its heads' keys, then their values. No quantized kernel multiplies by
    a transposed matrix, so this one is always dense."""

    weight: DenseWeight

    def __init__(
        self, placement: Placement, heads: int, rank: int, key_dim: int, value_dim: int
    ) -> None:
        super().__init__(placement, kv_heads=heads * (key_dim + value_dim), latent=rank)
        self.tp, self.heads, self.key_dim, self.value_dim = placement.tp, heads, key_dim, value_dim

    def absorb(self, q: Float[Array, "tokens heads key_dim"]) -> Float[Array, "tokens heads rank"]:
        """Queries that meet a latent as these would meet its keys."""
        absorbed = _einsum("thk,hkl->thl", q, self._by_head(self.weight.array[...], "keys"))
        if self.lora is None:
            return absorbed
        low = _einsum("thk,hkr->thr", q, self._by_head(self.lora.b[...], "keys"))
        return absorbed + _einsum("thr,rl->thl", self.lora.keep_own(low), self.lora.a[...])

    def values(
        self, latents: Float[Array, "tokens heads rank"]
    ) -> Float[Array, "tokens heads value_dim"]:
        """Each head's value, from a latent of its own."""
        values = _einsum("thl,hvl->thv", latents, self._by_head(self.weight.array[...], "values"))
        if self.lora is None:
            return values
        low = self.lora.keep_own(_einsum("thl,rl->thr", latents, self.lora.a[...]))
        return values + _einsum("thr,hvr->thv", low, self._by_head(self.lora.b[...], "values"))

    def expand(
        self, latent: Float[Array, "tokens rank"]
    ) -> tuple[Float[Array, "tokens heads key_dim"], Float[Array, "tokens heads value_dim"]]:
        outputs = self(latent).T
        keys, values = self._by_head(outputs, "keys"), self._by_head(outputs, "values")
        return keys.transpose(2, 0, 1), values.transpose(2, 0, 1)

    def layout(self, stored_heads: int) -> ShardLayout:
        """A checkpoint has each head's key, then its value."""
        rows = np.arange(stored_heads * (self.key_dim + self.value_dim))
        by_head = pad_indexes(rows, self.weight.matrix.shape[0]).reshape(self.heads, -1)
        parts = np.split(by_head, [self.key_dim], axis=1)
        return ShardLayout(rows=np.hstack([x.reshape(self.tp, -1) for x in parts]).ravel())

    def _by_head(
        self, rows: Float[Array, "outputs width"], part: Literal["keys", "values"]
    ) -> Float[Array, "heads dim width"]:
        width, key_rows = rows.shape[1], self.heads // self.tp * self.key_dim
        keys, values = jnp.split(rows.reshape(self.tp, -1, width), [key_rows], axis=1)
        return (keys if part == "keys" else values).reshape(self.heads, -1, width)


def _einsum(subscripts: str, x: Array, matrix: Array) -> Array:
    # Left alone, a GPU would multiply float32 in TF32.
    precision = "highest" if x.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, x, matrix, precision=precision)
