"""Decides whom a failed step ends, since the device does not say whose fault it was.

The sequences that were running are tried one at a time, and those that fail alone end. If none
does and they fail again, the batch itself is too much, and they all end.
"""

from collections import deque

from jaxmind.scheduling.scheduler import Scheduler
from jaxmind.scheduling.sequence import Sequence


class Recovery:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._untried: deque[Sequence] = deque()
        self._on_trial: Sequence | None = None
        self._passing_len = 0
        # A trial goes past all that the two steps in flight can have reached.
        self._trial_tokens = 2 * scheduler.limits.longest_burst + 2
        self._unexplained: set[int] = set()  # Ids from a failure that no trial has repeated.

    def blame(self) -> list[Sequence]:
        """After a failure, the sequences to end. `next_trial` must follow."""
        if self._on_trial:
            self._unexplained.clear()
            return [self._on_trial]
        suspects = list(self._scheduler.running) or list(self._scheduler.seqs.values())
        if repeated := [seq for seq in suspects if seq.id in self._unexplained]:
            return repeated
        self._untried.extend(suspects)
        self._unexplained = {seq.id for seq in suspects}
        return []

    @property
    def trial_is_over(self) -> bool:
        if (seq := self._on_trial) is None:
            return False
        has_ended = seq.id not in self._scheduler.seqs
        return has_ended or self._scheduler.num_known(seq) >= self._passing_len

    @property
    def on_trial(self) -> Sequence | None:
        return None if self.trial_is_over else self._on_trial

    def next_trial(self) -> None:
        self._on_trial = None
        while self._untried and not self._on_trial:
            if (seq := self._untried.popleft()).id in self._scheduler.seqs:
                self._on_trial = seq
                self._passing_len = self._scheduler.num_known(seq) + self._trial_tokens
