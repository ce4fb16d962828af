"""Split-KV: when tiles are too few to fill a GPU, several thread blocks share each one's keys."""

from collections.abc import Sequence
from functools import reduce

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.paged_attention.tiles import NO_SCORE, Tiles

_FULL_GRID = 256  # Two thread blocks on each multiprocessor saturate the memory bus.
# The merge is unrolled over the splits. With more than _FEW_SPLITS it takes a second kernel, which
# pays only for sequences of more than _LONG keys.
_FEW_SPLITS, _MAX_SPLITS = 8, 16
_LONG = 4096
# Past _MAX_SPLITS, each must have so many keys to share. An idle one still writes its zeros.
_KEYS_PER_SPLIT = 512


def count_splits(
    tiles: Tiles, head_tiles: int, window: int | None, block: int, limit: int = _MAX_SPLITS
) -> int:
    """Each split has a thread block for every tile and head tile, and takes `block` keys a step.
    `limit` is for the longest sequences."""
    capacity = tiles.page_table.shape[1] * tiles.page_size
    keys = min(window or capacity, capacity)
    if_long = min(max(keys // _KEYS_PER_SPLIT, _MAX_SPLITS), limit)
    most = min(-(-keys // block), if_long if keys > _LONG else _FEW_SPLITS)
    return max(1, min(_FULL_GRID // ((tiles.max_live or len(tiles.seq)) * head_tiles), most))


def merge_splits(
    parts: Float[Array, "splits tokens heads head_dim"],
    logs: Sequence[Float[Array, "tokens heads 1"]],
) -> Float[Array, "tokens heads head_dim"]:
    """Average the splits' results, each by its softmax's denominator, given as a base-2 log."""
    # Unrolled, all this fuses into one kernel; as reductions it would take four.
    top = reduce(jnp.maximum, logs)
    weights = [jnp.exp2(log - top) for log in logs]
    total = reduce(jnp.add, [part * weight for part, weight in zip(parts, weights, strict=True)])
    return (total / reduce(jnp.add, weights)).astype(parts.dtype)


def merge_any_splits(
    parts: Float[Array, "splits tokens heads head_dim"], logs: Float[Array, "splits tokens heads 1"]
) -> Float[Array, "tokens heads head_dim"]:
    """`merge_splits`, also for so many that the unrolled form would take a second a layer to
    compile. Reductions take one more kernel."""
    if len(parts) <= _MAX_SPLITS:
        return parts[0] if len(parts) == 1 else merge_splits(parts, list(logs))
    log_total = lax.reduce(logs, jnp.float32(NO_SCORE), jnp.logaddexp2, (0,))
    return (parts * jnp.exp2(logs - log_total)).sum(axis=0).astype(parts.dtype)
