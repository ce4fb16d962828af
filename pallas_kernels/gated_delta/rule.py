"""The arithmetic of the gated delta rule in jax.numpy, for one sequence and in float32."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.gated_delta.operands import L2_EPS, DeltaShape, DeltaWeights

# A log-decay that leaves exactly nothing. It is finite, so that it can be multiplied by zero.
FORGET = -1e4

_product = partial(jnp.einsum, precision="highest")
_matmul = partial(jnp.matmul, precision="highest")


class Tokens(NamedTuple):
    """What the recurrence takes."""

    q: Float32[Array, "tokens key_heads key_dim"]
    k: Float32[Array, "tokens key_heads key_dim"]
    v: Float32[Array, "tokens key_heads group value_dim"]
    log_decay: Float32[Array, "tokens key_heads group"]
    beta: Float32[Array, "tokens key_heads group"]


class Chunk(NamedTuple):
    """All that a run of tokens can compute without the state."""

    q: Float32[Array, "value_heads tokens key_dim"]
    k: Float32[Array, "value_heads tokens key_dim"]
    v: Float32[Array, "value_heads tokens value_dim"]
    # Turns the errors of the state at the chunk's start, v - S @ k, into the tokens' updates.
    solver: Float32[Array, "value_heads tokens tokens"]
    scores: Float32[Array, "value_heads tokens tokens"]  # Each update's weight in each output.
    from_start: Float32[Array, "value_heads tokens 1"]  # The decay up to and at each token.
    to_end: Float32[Array, "value_heads tokens 1"]  # The decay after it.


def split_qkvz(qkvz: Array, shape: DeltaShape) -> tuple[Array, Array]:
    """The convolution's input [..., channels], and z [..., key_heads, group, value_dim]."""
    qkv, z = jnp.split(qkvz, [shape.head_channels], axis=-1)
    return qkv.reshape(*qkv.shape[:-2], -1), z.reshape(*z.shape[:-1], shape.group, -1)


def convolve(
    window: Float[Array, "window channels"],
    weights: DeltaWeights,
    position: Int32[Array, " tokens"] | None = None,
) -> Float32[Array, "tokens channels"]:
    """`window` is the history, and then the tokens. A token sees back only to its `position` 0."""
    history = len(weights.conv) - 1
    tokens, taps = len(window) - history, weights.conv.astype(jnp.float32)
    total = window[history:] * taps[history]
    for back in range(1, history + 1):
        earlier = window[history - back :][:tokens]
        if position is not None:
            earlier = jnp.where(position[:, None] >= back, earlier, 0)
        total += earlier * taps[history - back]
    return jax.nn.silu(total)


def make_tokens(
    convolved: Float32[Array, "tokens channels"],
    ba: Float[Array, "tokens key_heads group_x2"],
    weights: DeltaWeights,
    shape: DeltaShape,
) -> Tokens:
    return join_tokens(split_heads(convolved, shape), *gates(ba, weights))


def split_heads(convolved: Float32[Array, "tokens channels"], shape: DeltaShape) -> list[Array]:
    """q, k and v, by key head."""
    by_head = convolved.reshape(len(convolved), shape.key_heads, -1)
    return jnp.split(by_head, [shape.key_dim, 2 * shape.key_dim], axis=2)


def join_tokens(qkv: list[Array], log_decay: Array, beta: Array) -> Tokens:
    q, k, v = qkv
    return Tokens(
        q=_l2_norm(q) * q.shape[2] ** -0.5,
        k=_l2_norm(k),
        v=v.reshape(*beta.shape, -1),
        log_decay=log_decay,
        beta=beta,
    )


def gates(
    ba: Float[Array, "tokens key_heads group_x2"], weights: DeltaWeights
) -> tuple[Array, Array]:
    """The `log_decay` and `beta` of `Tokens`."""
    b, a = jnp.split(ba.astype(jnp.float32), 2, axis=2)
    a_log, dt_bias = (
        x.astype(jnp.float32).reshape(a.shape[1:]) for x in (weights.a_log, weights.dt_bias)
    )
    return jnp.maximum(-jnp.exp(a_log) * jax.nn.softplus(a + dt_bias), FORGET), jax.nn.sigmoid(b)


def advance_token(state: Float32[Array, "*entry"], tokens: Tokens) -> tuple[Array, Array]:
    """The state after a single token, and the output, shaped like v."""
    q, k, v, log_decay, beta = (x[0] for x in tokens)
    old, decay = state.reshape(*v.shape, -1), jnp.exp(log_decay)[..., None]
    # Both readings are of the old state, so that one pass over it gives them.
    by_q, by_k = jnp.unstack(_product("hgvd,hnd->hgvn", old, jnp.stack([q, k], 1)), axis=3)
    update = beta[..., None] * (v - decay * by_k)
    out = decay * by_q + update * (q * k).sum(axis=1)[:, None, None]
    new = old * decay[..., None] + update[..., None] * k[:, None, None, :]
    return new.reshape(state.shape), out[None]


def make_chunk(tokens: Tokens) -> Chunk:
    """A token whose `log_decay` and `beta` are 0 changes nothing.

    Each token's update depends linearly on the earlier ones, so all solve one triangular system.
    """
    size, _, group, value_dim = tokens.v.shape
    q, k = tokens.q.swapaxes(0, 1), tokens.k.swapaxes(0, 1)
    q_k, k_k = (_product("hid,hjd->hij", x, k) for x in (q, k))
    q, k, q_k, k_k = (jnp.repeat(x, group, axis=0) for x in (q, k, q_k, k_k))
    log_decay, beta = (x.reshape(size, -1).T[..., None] for x in (tokens.log_decay, tokens.beta))

    # Each span is summed by itself. A difference of running sums would lose a weak decay that
    # follows a strong one.
    ones = jnp.broadcast_to(jnp.tri(size), k_k.shape)
    spans = _matmul(ones, log_decay * jnp.tri(size, k=-1))
    between = jnp.tril(jnp.exp(spans))  # From token j to token i.
    return Chunk(
        q=q,
        k=k,
        v=tokens.v.reshape(size, -1, value_dim).swapaxes(0, 1),
        solver=_invert(beta * k_k * between) * beta.mT,
        scores=q_k * between,
        from_start=jnp.exp(spans[..., :1] + log_decay[:, :1]),
        to_end=between[:, -1, :, None],
    )


def advance_chunk(state: Float32[Array, "*entry"], chunk: Chunk) -> tuple[Array, Array]:
    """The state after the chunk, and the output [tokens, value_heads, value_dim]."""
    by_q, by_k = (_product("hid,hvd->hiv", x, state) * chunk.from_start for x in (chunk.q, chunk.k))
    updates = _matmul(chunk.solver, chunk.v - by_k)
    out = by_q + _matmul(chunk.scores, updates)
    written = _product("hiv,hid->hvd", updates * chunk.to_end, chunk.k)
    return state * chunk.from_start[:, -1:] + written, out.swapaxes(0, 1)


def gated_norm(out: Array, z: Float[Array, "*heads value_dim"], weights: DeltaWeights) -> Array:
    """In the shape and type of `z`."""
    out = out.reshape(z.shape).astype(jnp.float32)
    out *= lax.rsqrt(jnp.mean(out * out, axis=-1, keepdims=True) + weights.eps)
    return (out * weights.norm * jax.nn.silu(z.astype(jnp.float32))).astype(z.dtype)


def _l2_norm(x: Array) -> Array:
    return x * lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + L2_EPS)


@jax.custom_jvp
def _invert(lower: Float32[Array, "*heads size size"]) -> Float32[Array, "*heads size size"]:
    """The inverse of the identity plus the part of `lower` below its diagonal.

    Each round joins pairs of inverted diagonal blocks. A power series would take as many matmuls,
    but its terms reach 1e17 when keys repeat, and cancel.
    """
    size = lower.shape[-1]
    row, column = jnp.arange(size)[:, None], jnp.arange(size)

    def corners(level: Array | int) -> Array:
        return jnp.where((row > column) & ((row ^ column) >> level == 1), lower, 0)

    def join(level: Array, inverse: Array) -> Array:
        return inverse - _matmul(_matmul(inverse, corners(level)), inverse)

    return lax.fori_loop(1, (size - 1).bit_length(), join, (row == column) - corners(0))


@_invert.defjvp
def _invert_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _invert(*primals)
    return inverse, -_matmul(_matmul(inverse, jnp.tril(tangents[0], -1)), inverse)
