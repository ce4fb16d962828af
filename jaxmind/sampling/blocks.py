"""The vocabulary in blocks: one pass sums each block up, and the rest looks into only a few."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

BLOCK = 128
_QUICK_SORT = 2048  # The longest row that a GPU sorts in one kernel.


def in_blocks(x: Float[Array, "rows width"], size: int = BLOCK) -> Float[Array, "rows blocks size"]:
    return _pad_to(x, -(-x.shape[1] // size) * size).reshape(len(x), -1, size)


def largest(
    x: Float[Array, "rows width"], k: int
) -> tuple[Float[Array, "rows k"], Int32[Array, "rows k"]]:
    """`lax.top_k`. The k largest values lie in the k blocks with the largest peaks."""
    width = x.shape[1]
    size = BLOCK if width > 2 * k * BLOCK else 8
    if width <= max(_QUICK_SORT, 2 * k * size):
        values, at = lax.top_k(_pad_to(x, k), k)
        return values, at
    blocks = in_blocks(x, size)
    _, best = lax.top_k(blocks.max(axis=2), k)
    values, at = largest(jnp.take_along_axis(blocks, best[..., None], 1).reshape(len(x), -1), k)
    return values, jnp.take_along_axis(best, at // size, axis=1) * size + at % size


def _pad_to(x: Float[Array, "rows width"], width: int) -> Float[Array, "rows wider"]:
    return jnp.pad(x, ((0, 0), (0, max(0, width - x.shape[1]))), constant_values=-jnp.inf)
