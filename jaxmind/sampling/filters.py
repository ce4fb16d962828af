"""Top-k, top-p and min-p without sorting the vocabulary: each is a floor on the logits.

A shortlist of the likeliest tokens settles most floors, and a search finds the others. Tokens that
tie with the last one kept are kept too, and the likeliest token always survives.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, UInt32

from jaxmind.sampling.blocks import largest

_SHORTLIST = 64
_BITS_PER_PASS = 2
_SIGN = 1 << 31


@jax.jit
def find_floor(
    logits: Float[Array, "rows vocab"], top_k: Array, top_p: Array, min_p: Array
) -> Float[Array, "rows 1"]:
    """The least logit that the three leave, applied in that order."""
    top_k, top_p, min_p = top_k[:, None], top_p[:, None], min_p[:, None]
    best, _ = largest(logits, _SHORTLIST)
    top, rank = best[:, :1], jnp.arange(_SHORTLIST)

    def search(unsettled: Array, floor: Array, weigh: Callable[[], Array], goal: Array) -> Array:
        def searched() -> Array:
            return jnp.where(unsettled, jnp.fmax(_threshold(logits, weigh(), goal), floor), floor)

        return lax.cond(jnp.any(unsettled), searched, lambda: floor)

    floor = jnp.where(rank == top_k - 1, best, -jnp.inf).max(axis=1, keepdims=True)
    floor = search(top_k > _SHORTLIST, floor, lambda: jnp.ones_like(logits), top_k.astype(float))

    def mass(x: Array, floor: Array = floor) -> Array:
        return jnp.where(x < floor, 0, jnp.exp(x - top))

    goal = top_p * mass(logits).sum(axis=1, keepdims=True)
    enough = (top_p < 1) & (jnp.cumsum(mass(best), axis=1) >= goal)
    unsettled = (top_p < 1) & ~enough[:, -1:] & (best[:, -1:] > floor)
    floor = jnp.fmax(floor, jnp.where(enough, best, -jnp.inf).max(axis=1, keepdims=True))
    floor = search(unsettled, floor, lambda: mass(logits), goal)
    return jnp.fmin(jnp.fmax(floor, top + jnp.log(min_p)), top)


def truncate(
    logits: Float[Array, "rows vocab"], floor: Float[Array, "rows 1"]
) -> Float[Array, "rows vocab"]:
    # Compared this way round, NaN survives to fail its request.
    return jnp.where(logits < floor, -jnp.inf, logits)


@jax.jit
def _threshold(
    logits: Float[Array, "rows vocab"],
    weights: Float[Array, "rows vocab"],
    goal: Float[Array, "rows 1"],
) -> Float[Array, "rows 1"]:
    """The largest value such that logits from it up weigh `goal`, fixed from its top bits down."""
    goal = jnp.maximum(goal, 1e-30)

    def refine(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        found, stride = state
        digit = jnp.zeros_like(found)
        for candidate in range(1, 1 << _BITS_PER_PASS):
            above = logits >= _float_at(found + candidate * stride)
            digit += jnp.where(above, weights, 0).sum(axis=1, keepdims=True) >= goal
        return found + digit * stride, stride >> _BITS_PER_PASS

    start = jnp.zeros_like(goal, jnp.uint32), jnp.uint32(1 << (32 - _BITS_PER_PASS))
    search = partial(lax.fori_loop, 0, 32 // _BITS_PER_PASS, refine, start)
    # A loop would keep the enclosing conditional out of a CUDA graph, and so stall the host.
    found, _ = lax.platform_dependent(cuda=partial(search, unroll=True), default=search)
    return _float_at(found)


def _float_at(rank: UInt32[Array, "rows 1"]) -> Float[Array, "rows 1"]:
    """The float32 at this place among all float32 values in order, with infinities for NaN."""
    positive = rank >= jnp.uint32(_SIGN)
    value = jnp.where(positive, rank ^ jnp.uint32(_SIGN), ~rank).view(jnp.float32)
    return jnp.where(jnp.isnan(value), jnp.where(positive, jnp.inf, -jnp.inf), value)
