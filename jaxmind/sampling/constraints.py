"""Changes to logits that depend on the request and its history: biases, bans and penalties.

The history lives on the device, because the host learns of each token a step late. Penalties read
a running count of each token, so their cost does not grow with the context.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int32

from jaxmind.sampling.settings import Settings
from jaxmind.sampling_params import MAX_BIASES, MAX_PROCESSOR_ARGS

MAX_PHRASES, MAX_PHRASE_LEN = 256, 16
FOREVER = 2**31 - 1
# A token's count is the sum of these: the first at most once, the second for each time.
IN_PROMPT, GENERATED = 1, 2


class Bias(NamedTuple):
    token: int
    value: float
    until: int = FOREVER  # The first position that it spares.


class Constraints(NamedTuple):
    """One request's tables, or, with a leading axis, many requests'. -1 marks unused entries."""

    bias_tokens: Int32[Array | np.ndarray, "*rows biases"]
    bias_values: Float[Array | np.ndarray, "*rows biases"]
    bias_until: Int32[Array | np.ndarray, "*rows biases"]
    phrases: Int32[Array | np.ndarray, "*rows phrases phrase_len"]  # Banned; right-aligned.
    processor_args: Float[Array | np.ndarray, "*rows args"]
    # A bit for each token, the lowest first. It is set for those that `allowed_token_ids` omits.
    excluded: Int32[Array | np.ndarray, "*rows words"]

    @classmethod
    def build(
        cls,
        vocab: int,
        biases: Sequence[Bias] = (),
        phrases: Sequence[Sequence[int]] = (),
        processor_args: Sequence[float] = (),
        allowed: Sequence[int] | None = None,
    ) -> "Constraints":
        if len(biases) > MAX_BIASES:
            raise ValueError(
                f"biases, bans and stops held back name {len(biases)} tokens; "
                f"the limit is {MAX_BIASES}"
            )
        if len(phrases) > MAX_PHRASES or any(len(p) > MAX_PHRASE_LEN for p in phrases):
            raise ValueError(
                f"bad_words has {len(phrases)} spellings of up to {max(map(len, phrases))} tokens; "
                f"the limit is {MAX_PHRASES} of {MAX_PHRASE_LEN} tokens"
            )
        tokens, until = np.full((2, MAX_BIASES), -1, np.int32)
        values = np.zeros(MAX_BIASES, np.float32)
        for i, bias in enumerate(biases):
            tokens[i], values[i], until[i] = bias
        table = np.full((MAX_PHRASES, MAX_PHRASE_LEN), -1, np.int32)
        for i, phrase in enumerate(phrases):
            table[i, -len(phrase) :] = phrase
        args = np.pad(np.array(processor_args, np.float32), (0, MAX_PROCESSOR_ARGS))
        is_excluded = np.full(-(-vocab // 32) * 32, allowed is not None)
        is_excluded[list(allowed or ())] = False
        excluded = np.packbits(is_excluded, bitorder="little").view(np.int32)
        return cls(tokens, values, until, table, args[:MAX_PROCESSOR_ARGS], excluded)


def count_tokens(
    history: Int32[Array, " max_len"], length: Array, prompt_len: Array, vocab: int
) -> Int32[Array, " vocab"]:
    """The counts of a sequence so far. Each later sample adds GENERATED to its own."""
    position, counts = jnp.arange(len(history)), jnp.zeros(vocab, jnp.int32)
    prompt = jnp.where(position < prompt_len, history, vocab)
    output = jnp.where((position >= prompt_len) & (position < length), history, vocab)
    return counts.at[prompt].set(IN_PROMPT, mode="drop").at[output].add(GENERATED, mode="drop")


def constrain(
    logits: Float[Array, "rows vocab"],
    settings: Settings[Array],
    constraints: Constraints,
    counts: Int32[Array, "rows vocab"],
    recent: Int32[Array, "rows recent"],
    position: Int32[Array, " rows"],
) -> Float[Array, "rows vocab"]:
    """Adjust the logits for the token at `position`: biases and bans first, then penalties.

    `recent` holds the MAX_PHRASE_LEN - 1 tokens before it, with -1 for any that is not output.
    """
    rows, vocab = logits.shape
    row, is_constrained = jnp.arange(rows)[:, None], settings.constrained[:, None] > 0

    def add(logits: Array, where: Array, tokens: Array | np.ndarray, values: ArrayLike) -> Array:
        # -1 would wrap around to the last token, so unused entries point past it.
        targets = jnp.where(is_constrained & where & (tokens >= 0), tokens, vocab)
        return logits.at[row, targets].add(values, mode="drop")

    in_force = position[:, None] < constraints.bias_until
    logits = add(logits, in_force, constraints.bias_tokens, constraints.bias_values)

    # A phrase's last token is banned once the output ends with all its others.
    lead = constraints.phrases[..., :-1]
    begun = jnp.all((lead == -1) | (lead == recent[:, None]), axis=-1)
    logits = add(logits, begun, constraints.phrases[..., -1], -jnp.inf)

    is_excluded = unpack_bits(constraints.excluded, vocab)
    logits = jnp.where(is_constrained & is_excluded, -jnp.inf, logits)

    counts = jnp.where(is_constrained, counts, 0)  # Those of other rows are stale.
    repetition, times_generated = settings.repetition_penalty[:, None], counts // GENERATED
    discouraged = jnp.where(logits > 0, logits / repetition, logits * repetition)
    logits = jnp.where(counts > 0, discouraged, logits)
    logits -= settings.frequency_penalty[:, None] * times_generated
    return logits - settings.presence_penalty[:, None] * (times_generated > 0)


def unpack_bits(
    words: Int32[Array | np.ndarray, "rows words"], vocab: int
) -> Bool[Array, "rows vocab"]:
    """A row has a bit for each token, the lowest first."""
    bits = (words[..., None] >> jnp.arange(32)) & 1
    return bits.reshape(len(words), -1)[:, :vocab] == 1
