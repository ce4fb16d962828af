"""What a scheduler has to work with, and the longest sequence that this allows."""

import sys
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

Counts = TypeVar("Counts", int, np.ndarray)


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

    def __post_init__(self) -> None:
        assert self.slots <= self.tokens
        assert self.windows and set(self.windows) <= {None, self.window}

    def burst(self, rows: int) -> int:
        return next(length for most_rows, length in self.bursts if rows <= most_rows)

    @property
    def longest_burst(self) -> int:
        return max((length for _, length in self.bursts), default=1)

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
