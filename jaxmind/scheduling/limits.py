"""What a scheduler has to work with, and the longest sequence that this allows."""

import math
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

Counts = TypeVar("Counts", int, np.ndarray)

# Smaller pages waste less memory and give longer prefix hits. Larger ones are less work for the
# host, and take a kernel fewer copies.
_PAGE_SIZE = 32
# Entries that admission always leaves: for a snapshot to start from, and one to take.
SPARE_STATES = 2
LEAST_STATES = SPARE_STATES + 1


def page_size_for(block_size: int) -> int:
    """A pool's size is counted in blocks, and its pages divide those evenly."""
    return math.gcd(block_size, _PAGE_SIZE)


class Sharing(NamedTuple):
    """What shared-prefix attention can do, and when it pays."""

    tile_tokens: int = 0  # The model decides this.
    max_parts: int = 16  # That one row merges.
    min_rows: int = 3  # With fewer, the merge costs more than a second read, which L2 serves.
    min_keys: int = 128  # In one part.
    min_saving: int = 16384  # Keys that a step no longer reads, to make up for one more kernel.
    parallel_tiles: int = 32  # Enough to fill a GPU.

    def max_tiles(self, rows: int) -> int:
        return rows // 2 + 2 * self.parallel_tiles


class Speculation(NamedTuple):
    """What a speculative step can yield, and what it costs."""

    num_drafts: int  # In one round.
    rounds: int  # In one step.
    costs: tuple[float, ...]  # Of a round in plain passes: for one row, for two, up to the most.
    adaptive: bool = True  # Whether steps stay plain while drafts do not pay.
    has_hindsight: bool = True  # Whether a plain step can tell how drafts would have fared.

    @property
    def max_rows(self) -> int:
        return len(self.costs)

    @property
    def max_samples(self) -> int:
        """For each row of a step."""
        return self.rounds * (self.num_drafts + 1)


@dataclass(frozen=True)
class Limits:
    tokens: int  # In one step.
    slots: int
    pages: int  # Each serves one cache group at a time.
    page_size: int
    prefix_caching: bool = True
    # Pairs of (most rows, tokens that each row decodes in one step), by rising rows.
    bursts: tuple[tuple[int, int], ...] = ()
    windows: tuple[int | None, ...] = (None,)  # For each cache group. None is full attention.
    pages_per_block: int = 1
    lookahead: int = 0  # Admission leaves running sequences the pages for so many more tokens.
    sharing: Sharing | None = None
    ridge: int = 0  # A step of up to so many tokens takes little longer than reading the weights.
    adapter_places: int = 0  # How many different adapters can run at once.
    states: int = 0  # Entries for recurrent state, if the model has any.
    speculation: Speculation | None = None

    def __post_init__(self) -> None:
        assert self.slots <= self.tokens
        assert self.windows and set(self.windows) <= {None, self.window}
        assert not self.states or (self.seats > 0 and self.windows == (None,))

    @property
    def seats(self) -> int:
        """The most sequences that run at once. If entries are scarce, a few are still left to
        snapshots, or a full engine would compute shared prompts again and again."""
        if not self.states:
            return self.slots
        return min(self.slots, self.states - max(SPARE_STATES, math.isqrt(self.states)))

    def burst(self, rows: int) -> int:
        return next(length for most_rows, length in self.bursts if rows <= most_rows)

    @property
    def longest_burst(self) -> int:
        speculative = self.speculation.max_samples if self.speculation else 1
        return max([speculative, *(length for _, length in self.bursts)])

    @cached_property
    def window(self) -> int | None:
        """That of every sliding group, if there is one."""
        return next(filter(None, self.windows), None)

    @cached_property
    def sliding_groups(self) -> list[int]:
        return [group for group, window in enumerate(self.windows) if window]

    @cached_property
    def full_groups(self) -> list[int]:
        return [group for group, window in enumerate(self.windows) if not window]

    @cached_property
    def window_pages(self) -> int:
        """The most pages of one group that a query's window can touch."""
        return self.pages_for(self.window - 1) + 1 if self.window else 0

    def pages_for(self, positions: Counts) -> Counts:
        """In each group."""
        return -(-positions // self.page_size)

    def first_visible(self, position: int) -> int:
        """The index of the first page that a query at `position` sees in a sliding group."""
        return max(0, position - self.window + 1) // self.page_size if self.window else 0

    def pages_to_compute(self, pages_per_group: Counts) -> Counts:
        """The fewest that will do in all, if sliding pages are reused as they leave the window."""
        total = len(self.full_groups) * pages_per_group
        if self.window:
            total += len(self.sliding_groups) * np.minimum(pages_per_group, self.window_pages)
        return total


def capacity(limits: Limits) -> int:
    """The longest sequence that can always finish alone in the pool."""
    pages_per_group = limits.pages // len(limits.windows)
    if pages_per_group >= limits.window_pages:  # From there on, only the full groups grow.
        if not limits.full_groups:
            return sys.maxsize
        spare = limits.pages - len(limits.sliding_groups) * limits.window_pages
        pages_per_group = spare // len(limits.full_groups)
    return pages_per_group * limits.page_size
