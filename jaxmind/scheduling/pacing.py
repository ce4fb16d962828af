"""Spreads prompts over several steps: for an even pace of decoding, or to use idle arithmetic."""

from collections import deque

from jaxmind.scheduling.limits import Limits
from jaxmind.scheduling.slot_table import SlotTable

# Once more than this share of both the slots and the pool is unused, filling them comes first.
_MOST_UNUSED = 1 / 8
_LONGEST_RIDE = 64  # Steps.


def rides_along(limits: Limits, running: SlotTable, num_waiting: int, free_pages: int) -> bool:
    """Whether prompts should take only what decoding leaves of `limits.ridge`, where they cost
    next to nothing. The wait is harmless if the engine is full, with more requests behind."""
    lacks_slots = running.num_free < min(num_waiting, limits.seats * _MOST_UNUSED)
    lacks_pages = num_waiting > 0 and free_pages < limits.pages * _MOST_UNUSED
    if not (0 < limits.ridge < limits.tokens and (lacks_slots or lacks_pages)):
        return False
    slots = running.oldest_first
    backlog = running.length(slots) - running.num_reserved[slots]
    num_decoding = int((backlog <= 1).sum())
    # Few rows would leave the GPU idle during attention, and many leave too little to be of use.
    has_use = limits.ridge / 8 <= num_decoding <= limits.ridge * 3 / 4
    return has_use and backlog[backlog > 1].sum() <= _LONGEST_RIDE * (limits.ridge - num_decoding)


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
