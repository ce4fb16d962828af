"""Spreads prompts over several steps: for an even pace of decoding, or to use idle arithmetic."""

from collections import deque

from jaxmind.scheduling.limits import Limits
from jaxmind.scheduling.slot_table import SlotTable

# Once more than this share of both the slots and the pool is unused, filling them comes first.
_MOST_UNUSED = 1 / 8


def rides_along(limits: Limits, running: SlotTable, available_pages: int) -> bool:
    """Whether prompts should take only what decoding leaves of `limits.ridge`, where they cost
    next to nothing. The wait is harmless if the engine is full, with more requests behind."""
    slots = running.oldest_first
    num_decoding = int((running.length(slots) - running.num_reserved[slots] <= 1).sum())
    is_full = min(available_pages / limits.pages, running.num_free / limits.slots) < _MOST_UNUSED
    # Few rows would leave the GPU idle during attention, and many leave too little to be of use.
    has_use = limits.ridge / 8 <= num_decoding <= limits.ridge * 3 / 4
    return is_full and has_use and 0 < limits.ridge < limits.tokens


class Pacer:
    """TurboMind's rule: `floor` tokens a step, or more if a backlog would outlast `steps` steps."""

    def __init__(self, floor: int, steps: int) -> None:
        self._floor, self._steps = floor, steps
        # Remembered, or the shares would shrink with the backlog and never finish it in time.
        self._shares: deque[int] = deque(maxlen=steps)

    def budget(self, num_seqs: int, backlog: int) -> int:
        """For the next step, given the tokens that so many sequences have left to compute."""
        self._shares.append(-(-(backlog - num_seqs) // self._steps))
        return max(self._floor, num_seqs + max(self._shares))
