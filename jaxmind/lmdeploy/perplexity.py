"""Scores whole sequences, for `get_ppl`."""

import statistics
from collections.abc import Mapping
from contextlib import closing
from itertools import compress
from numbers import Integral
from typing import Any

from jaxmind.engine.client import EngineClient
from jaxmind.engine.collector import Collector
from jaxmind.engine.input_processor import InputProcessor
from jaxmind.request import Request
from jaxmind.sampling_params import SamplingParams
from jaxmind.validation import brief

_PARAMS = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0)


def cross_entropies(
    sequences: list[object], inputs: InputProcessor, client: EngineClient
) -> list[float]:
    groups, entropies = [], [0.0] * len(sequences)
    for i, given in enumerate(sequences):
        ids = inputs.token_ids(given, f"input_ids[{i}]")
        if not 1 < len(ids) <= inputs.length_limit.tokens:
            raise ValueError(
                f"input_ids[{i}] has {len(ids)} tokens: "
                f"use 2 to {inputs.length_limit.tokens} ({inputs.length_limit.reason})"
            )
        groups.append(inputs.process(Request(ids, _PARAMS, i)))
    with closing(Collector(client).run([groups])) as updates:
        for update in updates:
            index, log = update.state.request.index, update.state.prompt_logprobs
            if update.error or log is None:
                raise RuntimeError(f"input_ids[{index}]: {update.error}")
            entropies[index] = -statistics.fmean(log.chosen())
    return entropies


def without_encodings(given: Any) -> Any:
    """`given`, with a tokenizer's result, or each in a list of them, replaced by its ids."""
    if _is_encoding(given):
        return _unpadded_rows(given)
    if isinstance(given, list | tuple) and given and all(map(_is_encoding, given)):
        return [row for encoding in given for row in _unpadded_rows(encoding)]
    return given


def _is_encoding(given: object) -> bool:
    return isinstance(given, Mapping) and "input_ids" in given


def _unpadded_rows(encoding: Mapping[str, Any]) -> list[Any]:
    rows = _rows("input_ids", encoding["input_ids"])
    if encoding.get("attention_mask") is None:
        return rows
    masks = _rows("attention_mask", encoding["attention_mask"])
    if list(map(len, masks)) != list(map(len, rows)):
        raise ValueError("attention_mask must have the shape of input_ids")
    return [list(compress(row, mask)) for row, mask in zip(rows, masks, strict=True)]


def _rows(name: str, values: Any) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, list | tuple):
        if all(isinstance(value, Integral) for value in values):
            return [values]
        if all(isinstance(row, list | tuple) or getattr(row, "ndim", 0) == 1 for row in values):
            return list(values)
    raise ValueError(f"{name}={brief(values)} is invalid: use a list of integers, or several")
