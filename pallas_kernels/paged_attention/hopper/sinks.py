"""A softmax with a sink starts as if it had seen one key, whose score is the sink and whose value
is zero."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.mosaic import Ref
from pallas_kernels.paged_attention.hopper.work import Shape, Tile
from pallas_kernels.paged_attention.tiles import NO_SCORE


def sink_scores(shape: Shape, tile: Tile, sinks_ref: Ref, lane: Array) -> Array:
    """In base 2, for each softmax of the tile. `lane` counts those, in the layout of the result.

    A sink counts once, so every split but the first gets a score that has no weight.
    """
    head, scores = lax.rem(lane, shape.heads), lane.astype(jnp.float32)
    for index in range(shape.heads):
        sink = sinks_ref[tile.head_tile * shape.heads + index].astype(jnp.float32)
        score = jnp.where(tile.split == 0, sink * math.log2(math.e), NO_SCORE)
        scores = jnp.where(head == index, score, scores)
    return jnp.maximum(scores, NO_SCORE)
