"""Looks ahead at the pool, so as not to admit a sequence that would soon be preempted."""

import numpy as np

from jaxmind.scheduling.limits import Limits
from jaxmind.scheduling.slot_table import SlotTable

# Pages that lie idle cost throughput too, so no more than this share is held back.
_MOST_RESERVED = 1 / 8


def leaves_room(limits: Limits, running: SlotTable, pages_left: int) -> bool:
    """Whether so many pages will do for the running sequences' next tokens."""
    if pages_left < 0 or pages_left >= int(limits.pages * _MOST_RESERVED):
        return pages_left >= 0
    return pages_left >= _peak_growth(limits, running)


def _peak_growth(limits: Limits, running: SlotTable) -> int:
    """If each runs to its limit. One that stops earlier only leaves more room."""
    slots = running.oldest_first[:, None]
    length, limit = running.length(slots), running.pause_len[slots]
    later = length + np.linspace(0, limits.lookahead, 9, dtype=np.int64)
    held = running.num_pages[slots]
    if limits.window:  # The pages that they are owed have been set aside already.
        held = np.maximum(held, limits.pages_for(length))
    grown = np.maximum(limits.pages_for(np.minimum(later, limit - 1)), held)
    # Pages come back a little late, and those of a prefix hit perhaps not at all.
    has_ended = later > limit + 2 * limits.longest_burst
    pages = np.where(has_ended, running.num_hit_pages[slots], grown)
    return int((limits.pages_to_compute(pages) - limits.pages_to_compute(held)).sum(axis=0).max())
