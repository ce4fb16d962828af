"""What a scheduler has to work with, and the longest sequence that this allows."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Limits:
    tokens: int  # In one step.
    slots: int
    pages: int  # Each serves one group of layers at a time.
    page_size: int
    prefix_caching: bool = True
    burst: Callable[[int], int] = lambda rows: 1  # Tokens per row when all `rows` decode.
    windows: tuple[int | None, ...] = (None,)  # For each group. None is full attention.

    def __post_init__(self) -> None:
        assert self.slots <= self.tokens
        assert self.windows and set(self.windows) <= {None, self.window}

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
    def window_columns(self) -> int:
        """The most that one query's window can touch."""
        return self.columns(self.window - 1) + 1 if self.window else 0

    def columns(self, positions: int) -> int:
        """A column is a run of `page_size` positions. It has a page in each group's table."""
        return -(-positions // self.page_size)

    def first_visible(self, position: int) -> int:
        """The first column that a query at `position` sees in a sliding group."""
        return max(0, position - self.window + 1) // self.page_size if self.window else 0

    def pages_to_compute(self, columns: int) -> int:
        """The fewest that will do, if sliding pages are reused as they leave the window."""
        sliding = len(self.sliding_groups) * min(columns, self.window_columns)
        return len(self.full_groups) * columns + sliding


def capacity(limits: Limits) -> int:
    """The longest sequence that can always finish alone in the pool."""
    columns = limits.pages // len(limits.windows)
    if columns >= limits.window_columns:  # From there on, only the full groups grow.
        if not limits.full_groups:
            return sys.maxsize
        spare = limits.pages - len(limits.sliding_groups) * limits.window_columns
        columns = spare // len(limits.full_groups)
    return columns * limits.page_size
