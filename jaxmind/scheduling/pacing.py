"""Spreads a burst of prompts over several steps, so that decoding keeps an even pace."""

from collections import deque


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
