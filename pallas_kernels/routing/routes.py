"""Where the tokens of a step have gone."""

from typing import NamedTuple

from jaxtyping import Array, Float32, Int32

TINY = 1e-20  # Added to a sum of scores, which may all have underflowed.


class Routes(NamedTuple):
    expert: Int32[Array, " tiles"]  # Spare tiles come last, with an index past the last expert.
    row: Int32[Array, "tokens top_k"]  # Counted through all tiles. Past them all for padding.
    weight: Float32[Array, "tokens top_k"]  # Undefined for padding.
