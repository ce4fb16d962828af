"""Vectors that a request supplies in place of some of its tokens' embeddings."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float


class Span(NamedTuple):
    start: int  # A position in the whole sequence, history included.
    rows: Float[np.ndarray, "tokens hidden"]

    @property
    def end(self) -> int:
        return self.start + len(self.rows)


def clip_spans(spans: Iterable[Span], start: int, end: int) -> tuple[Span, ...]:
    """The parts that lie within these positions."""
    return tuple(
        Span(first, span.rows[first - span.start : end - span.start])
        for span in spans
        if (first := max(start, span.start)) < min(end, span.end)
    )
