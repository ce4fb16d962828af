"""In plain jax.numpy, and so differentiable."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.backends import Backend
from pallas_kernels.grouped_matmul import plan_groups
from pallas_kernels.routing.routes import TINY, HeldExperts, Routes


def dispatch(
    x: Array,
    logits: Array,
    live: Array,
    scores: Array | None,
    top_k: int,
    normalised: bool,
    backend: Backend,
    held: HeldExperts | None,
    replayed: Array | None = None,
) -> tuple[Array, Routes]:
    tokens, experts = logits.shape
    best, chosen = jax.lax.top_k(logits, top_k)
    if replayed is not None:
        chosen = jnp.where(replayed < 0, chosen, replayed)
        best = jnp.take_along_axis(logits, chosen, axis=1, mode="clip")
    if scores is None:
        total = jax.nn.logsumexp(best if normalised else logits, axis=1, keepdims=True)
    else:
        best = jnp.take_along_axis(scores, chosen, axis=1)
        total = best.sum(axis=1, keepdims=True) + TINY if normalised else jnp.float32(1)
    if tokens > 1:
        chosen = jnp.where(live[:, None], chosen, experts)
    own = held.renumber(chosen, experts) if held else chosen
    groups = plan_groups(own, experts, backend, has_gaps=bool(held))
    tiles = x.at[groups.token].get(mode="promise_in_bounds")
    weight = jnp.exp(best - total) if scores is None else best / total
    return tiles, Routes(groups.expert, groups.row, weight, chosen)


def combine(y: Array, routes: Routes, residual: Array | None) -> Array:
    # Without a bounds check, XLA on a GPU makes a kernel of this that is ten times slower.
    chosen = y.at[routes.row].get(mode="fill", fill_value=0)
    total = (chosen * routes.weight[..., None]).sum(axis=1).astype(y.dtype)
    return total if residual is None else residual + total
