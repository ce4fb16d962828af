"""Checks the arguments of `token_logprobs`, as far as their values can be read before tracing."""

from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmind.api.differentiable.distribution import Filters
from jaxmind.models.routed_experts import can_replay, require_experts, row_shape
from jaxmind.models.spec import ModelSpec
from jaxmind.validation import brief, check_float, check_int


def checked_tokens(tokens: Any, mask: Any, segment_ids: Any, vocab: int) -> tuple[Any, Any, Any]:
    """Each as an array of the tokens' shape."""
    ids = _as_array("tokens", tokens)
    if ids.ndim not in (1, 2) or ids.dtype.kind not in "iu" or not ids.size:
        raise ValueError(
            f"tokens={brief(tokens)} is invalid: use integers, [length] or [seqs, length]"
        )
    mask = np.ones(ids.shape, bool) if mask is None else _checked_mask(mask)
    segments = np.ones(ids.shape, np.int32) if segment_ids is None else segment_ids
    segments = _as_array("segment_ids", segments)
    if segments.dtype.kind not in "iu":
        raise ValueError(f"segment_ids is {segments.dtype}: use integers, with 0 for padding")
    for name, array in (("attention_mask", mask), ("segment_ids", segments)):
        if array.shape != ids.shape:
            raise ValueError(f"{name} has shape {array.shape}, and tokens {ids.shape}")
    if all(isinstance(x, np.ndarray) for x in (ids, mask, segments)):
        wrong = ids[mask & (segments > 0) & ((ids < 0) | (ids >= vocab))]
        if wrong.size:
            raise ValueError(f"tokens has token id {wrong[0]}: use 0 to {vocab - 1}")
    return ids.astype(np.int32), mask, segments


def checked_experts(routed_experts: Any, spec: ModelSpec, mask: Any, segments: Any) -> Any:
    if routed_experts is None:
        return None
    require_experts(spec, "routed_experts")
    table = _as_array("routed_experts", routed_experts)
    (*seqs, length), row = mask.shape, row_shape(spec)
    if table.dtype.kind not in "iu":
        raise ValueError(f"routed_experts is {table.dtype}: use integers")
    if table.shape not in (shapes := [(*seqs, size, *row) for size in (length, length - 1)]):
        raise ValueError(f"routed_experts has shape {table.shape}: use {shapes[0]} or {shapes[1]}")
    if all(isinstance(x, np.ndarray) for x in (table, mask, segments)):
        live = (mask & (segments > 0))[..., : table.shape[-3], None]
        if len(wrong := np.argwhere(live & ~can_replay(spec, table))):
            raise ValueError(
                f"routed_experts{wrong[0].tolist()} is {table[*wrong[0]].tolist()}: use different "
                "experts of that layer, or -1 throughout to let its router choose"
            )
    return table


def check_temperature(temperature: Any) -> None:
    if not _is_array("temperature", temperature):
        check_float("temperature", temperature, 0, 1e6, open_low=True)


def checked_filters(top_k: Any, top_p: Any, min_p: Any, vocab: int) -> Filters | None:
    """None if they are sure to keep every token."""
    if not _is_array("top_k", top_k):
        top_k = top_k if 0 < check_int("top_k", top_k, -1) < vocab else 0
    elif top_k.dtype.kind not in "iu":
        raise ValueError(f"top_k is {top_k.dtype}: use an integer")
    for name, share in (("top_p", top_p), ("min_p", min_p)):
        if not _is_array(name, share):
            check_float(name, share, 0, 1)
    given = top_k, top_p, min_p
    if all(isinstance(x, Real) for x in given) and given == (0, 1, 0):
        return None
    return Filters(jnp.int32(top_k), jnp.float32(top_p), jnp.float32(min_p))


def _as_array(name: str, value: Any) -> Any:
    if isinstance(value, jax.Array):
        return value
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"{name} has rows of different lengths: pad them to one length, and mark the padding "
            "with 0 in attention_mask"
        ) from error


def _is_array(name: str, number: Any) -> bool:
    if not isinstance(number, jax.Array | np.ndarray):
        return False
    if number.ndim:
        raise ValueError(f"{name} has shape {number.shape}: use one number")
    return True


def _checked_mask(mask: Any) -> Any:
    """A mask whose values cannot be read here is left for the program to check."""
    on_device = isinstance(mask, jax.Array)
    if on_device and (
        mask.dtype == bool or isinstance(mask, jax.core.Tracer) or not mask.is_fully_addressable
    ):
        return mask
    values = _as_array("attention_mask", jax.device_get(mask))
    remedy = (
        "use 1 for a token and 0 for padding. Packed sequences take segment_ids, and additive "
        "masks are not supported"
    )
    if (wrong := values[(values != 0) & (values != 1)]).size:
        raise ValueError(f"attention_mask holds {wrong[0]}: {remedy}")
    if jnp.issubdtype(values.dtype, jnp.floating) and not values.any():
        raise ValueError(f"attention_mask is 0.0 throughout, like an additive mask: {remedy}")
    return mask if on_device else values.astype(bool)
