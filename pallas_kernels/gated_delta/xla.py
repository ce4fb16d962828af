"""Gated DeltaNet over a pool in plain jax.numpy: the CPU's path, and the fallback on any GPU.

One loop takes the single tokens and another the chunks. Both run to lengths known only at run
time, so padding costs nothing, and only a few entries are ever outside the pool.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.gated_delta import rule
from pallas_kernels.gated_delta.operands import DeltaShape, DeltaState, DeltaWeights, Pending
from pallas_kernels.gated_delta.plan import CHUNK, PADDING_ENTRY, DeltaPlan, Runs, VerifyPlan
from pallas_kernels.target import current_target

# Each iteration costs a GPU a round trip to the host, while a CPU wants its data in cache.
_CPU_SINGLES, _GPU_SINGLES = 1, 32
_TokensByRow = Any  # `rule.Tokens`, with a leading axis of rows.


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
    out, state = for_each(plan.singles, 1, _rows_at_once(), out, state)
    if plan.chunks is not None:
        out, state = for_each(plan.chunks, min(CHUNK, len(qkvz)), 1, out, state)
    return out.view(dtype), state


def verify_delta(
    qkvz: Float[Array, "tokens key_heads qkvz"],
    ba: Float[Array, "tokens key_heads group_x2"],
    weights: DeltaWeights,
    state: DeltaState,
    pending: Pending,
    plan: VerifyPlan,
) -> tuple[Float[Array, "tokens values"], DeltaState, Pending]:
    shape, runs = DeltaShape.of(qkvz, ba, weights), plan.runs
    within = jnp.arange(pending.qkv.shape[1])
    token = jnp.where(within < runs.length[:, None], runs.start[:, None] + within, len(qkvz))
    qkv, z = rule.split_qkvz(qkvz, shape)
    gates = jnp.concatenate(rule.gates(ba, weights), axis=2)
    qkv, gates = (x.at[token].get(mode="fill", fill_value=0) for x in (qkv, gates))
    new = Pending(qkv.reshape(pending.qkv.shape), gates)

    def prepare(history: Array, inputs: Array, gates: Array) -> tuple[rule.Tokens, Array]:
        window = jnp.concatenate([history, inputs.reshape(len(inputs), -1)])
        qkv = rule.split_heads(rule.convolve(window, weights), shape)
        return rule.join_tokens(qkv, *jnp.split(gates, 2, axis=2)), window

    history = jnp.where(runs.is_fresh[:, None, None], 0, state.conv[runs.entry]).view(qkvz.dtype)
    old_tokens, window = jax.vmap(prepare)(history, *pending)
    last_accepted = partial(lax.dynamic_slice_in_dim, slice_size=shape.conv_width - 1)
    # Without the barrier XLA may fuse the read into the write, and copy the pool to be safe.
    history = lax.optimization_barrier(jax.vmap(last_accepted)(window, plan.accepted))
    new_tokens, _ = jax.vmap(prepare)(history, *new)
    conv = state.conv.at[runs.entry].set(history.view(state.conv.dtype))

    recurrent, by_row = _verify_rows(state.recurrent, old_tokens, new_tokens, plan)
    out = jnp.zeros(z.shape, jnp.float32).at[token].set(by_row, mode="drop")
    out = rule.gated_norm(out, z, weights).reshape(len(qkvz), -1)
    return jnp.where(plan.is_live[:, None], out, 0), DeltaState(recurrent, conv), new


def _verify_rows(
    pool: Array, old: _TokensByRow, new: _TokensByRow, plan: VerifyPlan
) -> tuple[Array, Array]:
    """The pool after the accepted `old` tokens, and the `new` ones' outputs, shaped like v."""
    rows, runs = len(plan.accepted), plan.runs
    at_once = min(_rows_at_once(), rows)

    def step(number: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        pool, out = carry
        row = number * at_once + jnp.arange(at_once)
        own_old, own_new, (_, length, entry, is_fresh), accepted = jax.tree.map(
            lambda x: x.at[row].get(mode="fill", fill_value=0), (old, new, runs, plan.accepted)
        )
        recurrent = jnp.where(is_fresh[:, None, None, None], 0, _read(pool, entry))
        recurrent, _ = _advance_tokens(recurrent, own_old, accepted)
        _, result = _advance_tokens(recurrent, own_new, length)
        return _write(pool, recurrent, entry), out.at[row].set(result, mode="drop")

    used = jnp.max(jnp.where(runs.length + plan.accepted > 0, jnp.arange(rows) + 1, 0))
    return lax.fori_loop(0, -(-used // at_once), step, (pool, jnp.zeros_like(new.v)))


def _advance_tokens(recurrent: Array, tokens: _TokensByRow, counts: Array) -> tuple[Array, Array]:
    """Several rows' states after the first `counts` of their tokens, and those tokens' outputs."""

    def step(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        recurrent, out = carry
        token = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, index, 1, axis=1), tokens)
        advanced, result = jax.vmap(rule.advance_token)(recurrent, token)
        recurrent = jnp.where(index < counts[:, None, None, None], advanced, recurrent)
        return recurrent, lax.dynamic_update_slice_in_dim(out, result, index, axis=1)

    return lax.fori_loop(0, counts.max(), step, (recurrent, jnp.zeros_like(tokens.v)))


def _rows_at_once() -> int:
    return _CPU_SINGLES if current_target().platform == "cpu" else _GPU_SINGLES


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
