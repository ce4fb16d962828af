"""Vectors that a request supplies in place of some of its tokens' embeddings."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float


class EmbedSpan(NamedTuple):
    start: int  # A position in the whole sequence, history included.
    rows: Float[np.ndarray, "tokens hidden"]

    @property
    def end(self) -> int:
        return self.start + len(self.rows)


def clip_spans(spans: Iterable[EmbedSpan], start: int, end: int) -> tuple[EmbedSpan, ...]:
    """The parts that lie within these positions."""
    return tuple(
        EmbedSpan(first, span.rows[first - span.start : end - span.start])
        for span in spans
        if (first := max(start, span.start)) < min(end, span.end)
    )
