"""Log-probabilities of given tokens and of the likeliest ones, in few passes over the logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32, Shaped

from jaxmind.sampling.blocks import largest

# Stands in for -inf in a running maximum, where the difference of two would be NaN.
_LOWEST = float(jnp.finfo(jnp.float32).min)


class Logprobs(NamedTuple):
    chosen: Float[Array, "*rows"]
    top_tokens: Int32[Array, "*rows top"]
    top_values: Float[Array, "*rows top"]

    @classmethod
    def zeros(cls, *rows: int, top: int) -> "Logprobs":
        tokens = jnp.zeros((*rows, top), jnp.int32)
        return cls(jnp.zeros(rows, jnp.float32), tokens, tokens.astype(jnp.float32))


class Softmax(NamedTuple):
    """What turns a row's logits into log-probabilities."""

    peak: Float[Array, " rows"]
    mass: Float[Array, " rows"]  # The sum of exp(logit - peak).
    likeliest: Int32[Array, " rows"]  # The first of equals.

    def logprobs(self, logits: Float[Array, "rows some"]) -> Float[Array, "rows some"]:
        return logits - self.peak[:, None] - jnp.log(self.mass)[:, None]


@jax.jit
def softmax_of(logits: Float[Array, "rows vocab"]) -> Softmax:
    # A GPU is bound by reading the logits, and a CPU vectorizes only simple reductions.
    return lax.platform_dependent(logits, cpu=_in_three_passes, default=_in_one_pass)


def pick(table: Shaped[Array, "rows width"], at: Int32[Array, " rows"]) -> Shaped[Array, "rows 1"]:
    return jnp.take_along_axis(table, at[:, None], axis=1, mode="clip")


def sharded_logprobs(
    shard: Float[Array, "rows width"],
    targets: Int32[Array, " rows"],
    *,
    top: int,
    vocab: int,
    axis: str,
) -> Logprobs:
    """Runs on each device of a mesh axis, which holds a shard of the padded vocabulary. The devices
    exchange only a few numbers for each row."""
    width = shard.shape[1]
    first = lax.axis_index(axis) * width
    if width * lax.axis_size(axis) > vocab:
        shard = jnp.where(first + jnp.arange(width) < vocab, shard, -jnp.inf)

    def from_all(columns: Array) -> Array:
        return lax.all_gather(columns, axis, axis=1, tiled=True)

    own = softmax_of(shard)
    own = own._replace(likeliest=first + own.likeliest)
    peaks, masses, likeliest = (from_all(part[:, None]) for part in own)
    peak = peaks.max(axis=1, keepdims=True)
    mass = (masses * jnp.exp(peaks - peak)).sum(axis=1)
    whole = Softmax(peak[:, 0], mass, pick(likeliest, peaks.argmax(axis=1))[:, 0])
    chosen = pick(from_all(pick(shard, targets - first)), targets // width)
    if top == 1:
        values, tokens = peak, whole.likeliest[:, None]
    else:
        values, at = largest(shard, top)
        values, best = largest(from_all(values), top)
        tokens = jnp.take_along_axis(from_all(first + at), best, axis=1)
    return Logprobs(whole.logprobs(chosen)[:, 0], tokens, whole.logprobs(values))


def _in_one_pass(logits: Float[Array, "rows vocab"]) -> Softmax:
    def merge(left: tuple[Array, ...], right: tuple[Array, ...]) -> tuple[Array, ...]:
        (peak, mass, token), (other_peak, other_mass, other_token) = left, right
        wins = (peak > other_peak) | ((peak == other_peak) & (token < other_token))
        scale = jnp.exp(-jnp.abs(peak - other_peak))
        return (
            jnp.where(wins, peak, other_peak),
            jnp.where(wins, mass + other_mass * scale, other_mass + mass * scale),
            jnp.where(wins, token, other_token),
        )

    peaks = jnp.where(logits == -jnp.inf, _LOWEST, logits)
    masses = jnp.where(logits == jnp.inf, jnp.nan, jnp.ones_like(logits))
    tokens = lax.broadcasted_iota(jnp.int32, logits.shape, 1)
    empty = jnp.float32(_LOWEST), jnp.float32(0), jnp.int32(logits.shape[1] - 1)
    return Softmax(*lax.reduce((peaks, masses, tokens), empty, merge, (1,)))


def _in_three_passes(logits: Float[Array, "rows vocab"]) -> Softmax:
    peak = logits.max(axis=1, keepdims=True, initial=_LOWEST)
    tokens = jnp.where(logits == peak, jnp.arange(logits.shape[1]), logits.shape[1] - 1)
    return Softmax(peak[:, 0], jnp.exp(logits - peak).sum(axis=1), tokens.min(axis=1))
