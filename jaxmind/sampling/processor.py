"""A user's own change to the logits, traced into the sampler."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array, Float, Int32

from jaxmind.sampling_params import MAX_PROCESSOR_ARGS


class SequenceState(NamedTuple):
    """What a logits processor knows about the sequence whose next token is being drawn."""

    tokens: Int32[Array, "*rows max_len"]  # The prompt, the tokens drawn so far, and then -1.
    length: Int32[Array, "*rows"]
    prompt_len: Int32[Array, "*rows"]
    args: Float[Array, "*rows args"]  # The request's `processor_args`, and then zeros.


Processor = Callable[[Float[Array, " vocab"], SequenceState], Float[Array, " vocab"]]


def process(processor: Processor, logits: Float[Array, "rows vocab"], rows: SequenceState) -> Array:
    """`rows` has a leading axis, and may have leftovers past each length."""
    known = jnp.arange(rows.tokens.shape[1]) < rows.length[:, None]
    rows = rows._replace(tokens=jnp.where(known, rows.tokens, -1))
    return jax.vmap(processor)(logits, rows).astype(jnp.float32)


def trace_once(processor: Processor, vocab: int, max_len: int) -> Processor:
    """So that mistakes show at the start, and every program sees the same closed-over values."""
    number, array = jax.ShapeDtypeStruct((), jnp.int32), jax.ShapeDtypeStruct
    args = array((MAX_PROCESSOR_ARGS,), jnp.float32)
    state = SequenceState(*(array((max_len,), jnp.int32), number, number, args))  # type: ignore[arg-type]
    try:
        traced, result = jax.make_jaxpr(lambda *both: processor(*both), return_shape=True)(
            array((vocab,), jnp.float32), state
        )
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise ValueError(f"logits_processor(logits, state) cannot be traced: {cause}") from error
    if (shape := getattr(result, "shape", result)) != (vocab,):
        raise ValueError(f"logits_processor must return logits of shape ({vocab},), not {shape}")
    return lambda logits, state: jaxpr_as_fun(traced)(logits, *state)[0]
