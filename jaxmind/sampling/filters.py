"""Top-k, top-p and min-p without a sort: each is a threshold on the logits, found by search.

Tokens that tie with the last one kept are kept too, and the likeliest token always survives.
"""

from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, UInt32

_BITS_PER_PASS = 2
_SIGN = 1 << 31


def truncate(
    logits: Float[Array, "rows vocab"], top_k: Array, top_p: Array, min_p: Array
) -> Float[Array, "rows vocab"]:
    """Apply the three in that order. A search runs only if some row asks for it."""
    top = logits.max(axis=1, keepdims=True)
    nothing = jnp.full_like(top, -jnp.inf)

    def top_k_floor() -> Array:
        found = _threshold(logits, jnp.ones_like(logits), top_k[:, None].astype(jnp.float32))
        return jnp.where(top_k[:, None] > 0, found, nothing)

    floor = lax.cond(jnp.any(top_k > 0), top_k_floor, lambda: nothing)

    def top_p_floor() -> Array:
        mass = jnp.where(logits < floor, 0, jnp.exp(logits - top))
        found = _threshold(logits, mass, top_p[:, None] * mass.sum(axis=1, keepdims=True))
        return jnp.where(top_p[:, None] < 1, jnp.fmax(found, floor), floor)

    floor = lax.cond(jnp.any(top_p < 1), top_p_floor, lambda: floor)
    floor = jnp.fmin(jnp.fmax(floor, top + jnp.log(min_p[:, None])), top)
    # Compared this way round, NaN survives to fail its request.
    return jnp.where(logits < floor, -jnp.inf, logits)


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

    start = jnp.zeros(goal.shape, jnp.uint32), jnp.uint32(1 << (32 - _BITS_PER_PASS))
    search = partial(lax.fori_loop, 0, 32 // _BITS_PER_PASS, refine, start)
    # A loop would keep the enclosing conditional out of a CUDA graph, and so stall the host.
    found, _ = lax.platform_dependent(cuda=partial(search, unroll=True), default=search)
    return _float_at(found)


def _float_at(rank: UInt32[Array, "rows 1"]) -> Float[Array, "rows 1"]:
    """The float32 at this place among all float32 values in order, with infinities for NaN."""
    positive = rank >= jnp.uint32(_SIGN)
    value = jnp.where(positive, rank ^ jnp.uint32(_SIGN), ~rank).view(jnp.float32)
    return jnp.where(jnp.isnan(value), jnp.where(positive, jnp.inf, -jnp.inf), value)
