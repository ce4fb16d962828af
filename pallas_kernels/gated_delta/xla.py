"""Gated DeltaNet over a pool in plain jax.numpy: the CPU's path, and the fallback on any GPU.

One loop takes the single tokens and another the chunks. Both run to lengths known only at run
time, so padding costs nothing, and only a few entries are ever outside the pool.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.gated_delta import rule
from pallas_kernels.gated_delta.operands import DeltaShape, DeltaState, DeltaWeights
from pallas_kernels.gated_delta.plan import CHUNK, PADDING_ENTRY, DeltaPlan, Runs
from pallas_kernels.target import current_target

# Each iteration costs a GPU a round trip to the host, while a CPU wants its data in cache.
_CPU_SINGLES, _GPU_SINGLES = 1, 32


def gated_delta(
    qkvz: Float[Array, "tokens key_heads qkvz"],
    ba: Float[Array, "tokens key_heads group_x2"],
    weights: DeltaWeights,
    state: DeltaState,
    plan: DeltaPlan,
) -> tuple[Float[Array, "tokens values"], DeltaState]:
    shape, dtype = DeltaShape.of(qkvz, ba, weights), qkvz.dtype
    # 16-bit tokens move as raw bits: a CPU would widen them all in each iteration to move a few.
    bits = jnp.dtype("uint16") if dtype.itemsize == 2 else dtype
    inputs = qkvz.view(bits), ba.astype(dtype).view(bits)
    advance = jax.vmap(partial(_advance, weights, shape))

    def for_each(runs: Runs, size: int, at_once: int, out: Array, state: DeltaState) -> tuple:
        """Advance by `runs` of up to `size` tokens. Those taken `at_once` are of different rows."""
        total, within = len(runs.start), jnp.arange(size)
        at_once = min(at_once, total)

        def step(number: Array, carry: tuple[Array, DeltaState]) -> tuple[Array, DeltaState]:
            out, state = carry
            index = number * at_once + jnp.arange(at_once)
            start, length, entry, is_fresh = (
                x.at[index].get(mode="fill", fill_value=0) for x in runs
            )
            entry = jnp.where(length > 0, entry, PADDING_ENTRY)
            token = jnp.where(within < length[:, None], start[:, None] + within, len(out))
            own = [x.at[token].get(mode="fill", fill_value=0).view(dtype) for x in inputs]
            old = tuple(_read(pool, entry) for pool in state)
            zeros = jnp.zeros((at_once, size, out.shape[1]), dtype)
            # Nothing is fused across a conditional. Without one, a CPU would copy the pools to
            # keep reading them, and would not vectorise the update.
            result, new = lax.cond(
                length.any(), advance, lambda *_: (zeros, old), *own, old, length, is_fresh
            )
            out = out.at[token].set(result.view(bits), mode="drop")
            return out, DeltaState(*map(partial(_write, entry=entry), state, new))

        used = jnp.max(jnp.where(runs.length > 0, jnp.arange(total) + 1, 0))
        return lax.fori_loop(0, -(-used // at_once), step, (out, state))

    out = jnp.zeros((len(qkvz), shape.value_heads * shape.value_dim), bits)
    at_once = _CPU_SINGLES if current_target().platform == "cpu" else _GPU_SINGLES
    out, state = for_each(plan.singles, 1, at_once, out, state)
    if plan.chunks is not None:
        out, state = for_each(plan.chunks, min(CHUNK, len(qkvz)), 1, out, state)
    return out.view(dtype), state


def _read(pool: Array, entry: Array) -> Array:
    if len(entry) == 1:
        return lax.dynamic_slice_in_dim(pool, entry[0], 1)
    return pool[entry]


def _write(pool: Array, contents: Array, entry: Array) -> Array:
    if len(entry) == 1:  # A scatter's bounds check makes a CPU several times slower.
        return lax.dynamic_update_slice_in_dim(pool, contents, entry[0], 0)
    return pool.at[entry].set(contents)


def _advance(
    weights: DeltaWeights,
    shape: DeltaShape,
    qkvz: Array,
    ba: Array,
    contents: tuple[Array, Array],
    length: Array,
    is_fresh: Array,
) -> tuple[Array, tuple[Array, Array]]:
    """One run's output, and its entry's new contents."""
    size, (recurrent, history) = len(qkvz), contents
    qkv, z = rule.split_qkvz(qkvz, shape)
    window = jnp.concatenate([jnp.where(is_fresh, 0, history).view(qkv.dtype), qkv])
    tokens = rule.make_tokens(rule.convolve(window, weights), ba, weights, shape)
    recurrent = jnp.where(is_fresh, 0, recurrent)
    if size == 1:
        recurrent, out = rule.advance_token(recurrent, tokens)
    else:
        is_live = (jnp.arange(size) < length)[:, None, None]
        tokens = tokens._replace(log_decay=tokens.log_decay * is_live, beta=tokens.beta * is_live)
        recurrent, out = rule.advance_chunk(recurrent, rule.make_chunk(tokens))
    history = lax.dynamic_slice_in_dim(window, length, len(history)).view(history.dtype)
    return rule.gated_norm(out, z, weights).reshape(size, -1), (recurrent, history)
