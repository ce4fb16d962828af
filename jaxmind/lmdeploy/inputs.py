"""Reads a request's tensors: TurboMind's InputProcessor, as far as it runs on the host."""

from collections.abc import Mapping, Sized
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxmind.engine.input_processor import InputProcessor
from jaxmind.errors import RequestError
from jaxmind.request import EmbedSpan
from jaxmind.validation import as_array, brief, check_names

_NAMES = ("input_ids", "input_embeddings", "input_embedding_ranges")


def read_inputs(tensors: object, inputs: InputProcessor) -> tuple[list[int], tuple[EmbedSpan, ...]]:
    """The ids, and the embeddings by their position in them. Both are copies."""
    if not isinstance(tensors, Mapping):
        raise ValueError(f"the tensors are {brief(tensors)}: use {{'input_ids': [...]}}")
    check_names(tensors, _NAMES, "tensor")
    given, embeddings, ranges = map(tensors.get, _NAMES)
    ids = read_ids(given, inputs)
    if ranges is None:
        if embeddings is not None:
            raise ValueError("input_embeddings need input_embedding_ranges")
        return ids, ()
    if embeddings is None:
        raise ValueError("input_embedding_ranges need input_embeddings")
    bounds = _read_ranges(ranges, len(ids))
    rows = _read_embeddings(embeddings, len(bounds), inputs.spec.hidden)
    needed = sum(end - start for start, end in bounds)
    if needed > len(rows):
        raise ValueError(f"the ranges need {needed} rows, and input_embeddings has {len(rows)}")
    with np.errstate(over="ignore"):
        rows = rows[:needed].astype(inputs.dtype)
    if not np.isfinite(rows).all():
        raise ValueError(f"input_embeddings has values that are not finite in {inputs.dtype}")
    spans = []
    for start, end in bounds:
        if end > start:
            spans.append(EmbedSpan(start, rows[: end - start]))
            rows = rows[end - start :]
    return ids, tuple(spans)


def read_ids(ids: object, inputs: InputProcessor) -> list[int]:
    if isinstance(ids, Sized) and getattr(ids, "ndim", 1) == 1 and not isinstance(ids, str):
        check_length(len(ids), inputs)  # Before a long list costs anything.
    return inputs.token_ids(ids, "input_ids")


def check_length(tokens: int, inputs: InputProcessor) -> None:
    if tokens > inputs.length_limit.tokens:
        raise too_long(f"{tokens} tokens", inputs)


def too_long(size: str, inputs: InputProcessor) -> RequestError:
    limit = inputs.length_limit
    return RequestError(
        f"history and input have {size}, and the limit is {limit.tokens} tokens ({limit.reason}): "
        f"shorten them, or change {limit.remedy}",
        "context_length_exceeded",
    )


def _read_ranges(ranges: Any, length: int) -> list[list[int]]:
    if isinstance(ranges, list | tuple) and not ranges:
        return []
    array = as_array(ranges)
    if array.ndim != 2 or array.shape[1] != 2 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"input_embedding_ranges must be integers, [n, 2], not {_describe(array)}")
    previous = 0
    for start, end in (bounds := array.tolist()):
        if not previous <= start <= end <= length:
            raise ValueError(
                f"input_embedding_ranges has [{start}, {end}): ranges must be in order, "
                f"must not overlap, and must lie within the input's {length} tokens"
            )
        previous = end
    return bounds


def _read_embeddings(embeddings: Any, ranges: int, width: int) -> np.ndarray:
    """One matrix, or, as LMDeploy's Python layer takes them, a list with one for each range."""
    listed = isinstance(embeddings, list | tuple) and all(as_array(e).ndim == 2 for e in embeddings)
    parts = embeddings if listed else [embeddings]
    if listed and len(parts) != ranges:
        raise ValueError(f"input_embeddings lists {len(parts)} matrices for {ranges} ranges")
    arrays = [as_array(part) for part in parts]
    for array in arrays:
        if array.shape[1:] != (width,) or not jnp.issubdtype(array.dtype, jnp.floating):
            raise ValueError(
                f"input_embeddings must be floats, [k, {width}], not {_describe(array)}"
            )
    return np.concatenate([np.empty((0, width), np.float32), *arrays], dtype=np.float32)


def _describe(array: np.ndarray) -> str:
    return f"{array.dtype}, {list(array.shape)}"
