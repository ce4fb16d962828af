"""Top logprobs as Arrow can hold them."""

from collections.abc import Mapping, Sequence
from typing import Any


def ranked(tops: Sequence[Mapping[Any, float]] | None) -> list[list[dict[str, float]]] | None:
    """For each position, a list of `token_id` and `logprob`. In JSON, the ids were text."""
    if tops is None:
        return None
    return [[{"token_id": int(token), "logprob": top[token]} for token in top] for top in tops]
