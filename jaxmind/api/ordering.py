"""The order in which `generate` submits its prompts."""

import math
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

from jaxmind.sampling_params import SamplingParams

_OPENING = 64  # Characters or tokens.


def longest_first(pairs: Sequence[tuple[Any, SamplingParams]]) -> list[int]:
    """Indexes, by falling `max_tokens`: a long answer that starts last would run on alone.

    Prompts that begin alike keep their order and get no further apart, so no prefix hit is lost.
    """
    limits = [params.max_tokens or math.inf for _, params in pairs]
    prompts = [prompt for prompt, _ in pairs]
    order = list(range(len(pairs)))
    if len(set(limits)) < 2 or not _are_plain(prompts):
        return order
    # What all of them share is always cached.
    start = len(commonprefix(prompts))  # noqa: RUF071
    openings = [repr(prompt[start : start + _OPENING]) for prompt in prompts]
    longest: dict[str, float] = {}
    for opening, limit in zip(openings, limits, strict=True):
        longest[opening] = max(limit, longest.get(opening, 0))
    return sorted(order, key=lambda index: -longest[openings[index]])


def _are_plain(prompts: list[Any]) -> bool:
    """Whether all are texts, or all lists of ids. They have not been checked yet."""
    if all(type(prompt) is str for prompt in prompts):
        return True
    return all(type(prompt) is list and set(map(type, prompt)) <= {int} for prompt in prompts)
