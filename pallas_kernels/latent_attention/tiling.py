"""How many queries a tile holds. A row is one head of one token, so a tile's rows lie together.

Hopper fetches rows from a multiple of 8. A tile leaves room for the rows that this adds before it.
"""

import math

from pallas_kernels.paged_attention.tiles import TILE_ROWS

ROW_ALIGNMENT = 8
PANEL = 64  # The side of the squares in which a single token's queries are absorbed.
# With a single KV head, nothing but splits spreads one sequence over the multiprocessors.
MAX_SPLITS = 64


def tile_size(heads: int) -> int:
    """The tokens in a tile of a ragged batch."""
    if heads_per_tile(heads) < heads:
        return 1
    return (TILE_ROWS - most_leading_rows(heads)) // heads


def heads_per_tile(heads: int) -> int:
    """All of a token's heads, unless they do not fit."""
    divisors = (n for n in range(1, heads + 1) if heads % n == 0)
    return max(n for n in divisors if most_leading_rows(n) + n <= TILE_ROWS)


def most_leading_rows(heads: int) -> int:
    """How far past an aligned row a tile with so many heads for each token can start."""
    return ROW_ALIGNMENT - math.gcd(ROW_ALIGNMENT, heads)


def aligned(rows: int) -> int:
    return math.ceil(rows / ROW_ALIGNMENT) * ROW_ALIGNMENT
