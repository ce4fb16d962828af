"""Changes to logits that depend on the request and its history: biases, bans and penalties.

The history lives on the device, because the host learns of each token a step late.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from jaxmind.sampling.settings import Settings
from jaxmind.sampling_params import MAX_BIASES, MAX_PROCESSOR_ARGS

MAX_PHRASES, MAX_PHRASE_LEN = 256, 16
FOREVER = 2**31 - 1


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

    @classmethod
    def build(
        cls,
        biases: Sequence[Bias] = (),
        phrases: Sequence[Sequence[int]] = (),
        processor_args: Sequence[float] = (),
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
        return cls(tokens, values, until, table, args[:MAX_PROCESSOR_ARGS])


def constrain(
    logits: Float[Array, "rows vocab"],
    settings: Settings[Array],
    constraints: Constraints,
    history: Int32[Array, "rows max_len"],
    position: Int32[Array, " rows"],
) -> Float[Array, "rows vocab"]:
    """Adjust the logits for the token at `position`: biases and bans first, then penalties."""
    rows, vocab = logits.shape
    row, active = jnp.arange(rows)[:, None], settings.constrained[:, None] > 0
    position, prompt_len = position[:, None], settings.prompt_len[:, None]

    def aim(where: Array, tokens: Array | np.ndarray) -> Array:
        # -1 would wrap around to the last token, so unused entries point past it.
        return jnp.where(active & where & (tokens >= 0), tokens, vocab)

    def add(logits: Array, targets: Array, values: Array | np.ndarray | float) -> Array:
        return logits.at[row, targets].add(values, mode="drop")

    def change_once(logits: Array, targets: Array, change: Callable[[Array], Array]) -> Array:
        """However often a token is named, each time writes the same."""
        changed = change(logits.at[row, targets].get(mode="clip"))
        return logits.at[row, targets].set(changed, mode="drop")

    biased = aim(position < constraints.bias_until, constraints.bias_tokens)
    logits = add(logits, biased, constraints.bias_values)

    # A phrase's last token is banned once the output ends with all its others.
    behind = position + jnp.arange(1 - MAX_PHRASE_LEN, 0)
    recent = jnp.where(behind >= prompt_len, history[row, behind], -1)
    lead = constraints.phrases[..., :-1]
    begun = jnp.all((lead == -1) | (lead == recent[:, None]), axis=-1)
    logits = add(logits, aim(begun, constraints.phrases[..., -1]), -jnp.inf)

    at = jnp.arange(history.shape[1])
    seen, generated = (aim((at >= first) & (at < position), history) for first in (0, prompt_len))
    penalty = settings.repetition_penalty[:, None]
    logits = change_once(logits, seen, lambda x: jnp.where(x > 0, x / penalty, x * penalty))
    logits = add(logits, generated, -settings.frequency_penalty[:, None])
    return change_once(logits, generated, lambda x: x - settings.presence_penalty[:, None])
