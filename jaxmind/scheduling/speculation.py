"""Decides which steps speculate, from how many drafts their rows have had accepted of late.

A round of speculation yields one token and the accepted drafts, and costs more than a plain pass.
While that does not pay, steps are plain, and a rare probe tells when it would pay again. Nothing
here reads a clock, so equal runs form equal steps.
"""

import numpy as np

from jaxmind.scheduling.limits import Speculation
from jaxmind.scheduling.sequence import Sequence
from jaxmind.scheduling.step import DraftTally, SchedulerOutput

NO_GROUP = -1
# Accepted drafts in a round. Where rounds are cheap, a new sequence gets a few to show them.
_FIRST_GUESS = 0.75
_KEPT_SHARE = 3 / 4  # Of a row's average, at each further round.
# Tokens between probes. A review takes no pass of the model, and so keeps to the shortest.
_SHORTEST_WAIT, _LONGEST_WAIT = 4, 128


class Speculator:
    def __init__(self, speculation: Speculation, slots: int) -> None:
        self._speculation = speculation
        self.draft_tokens = self.accepted_draft_tokens = 0
        self._accepted = np.zeros(slots)  # Each slot's moving average, for one round.
        # Equal for samples of one prompt. A finished one keeps its group until its slot is reused.
        self._groups = np.zeros(slots, np.int32)
        self._shuns_drafts = np.zeros(slots, bool)
        self.forget()

    def forget(self) -> None:
        """So that what ran earlier has no effect on later steps."""
        self._groups[:] = NO_GROUP
        self._wait, self._waited = _SHORTEST_WAIT, 0

    def seat(self, seq: Sequence) -> None:
        self._accepted[seq.slot], self._shuns_drafts[seq.slot] = _FIRST_GUESS, seq.shuns_drafts
        group = hash(seq.shared_prefix_key) % 2**31 if seq.is_shareable else NO_GROUP
        self._groups[seq.slot] = group

    def disown(self, slot: int) -> None:
        """Its sequence has failed, so its tokens are drafted for no other."""
        self._groups[slot] = NO_GROUP

    def should_speculate(self, slots: np.ndarray) -> bool:
        """For a step in which all these rows decode."""
        speculation = self._speculation
        if len(slots) > speculation.max_rows or self._shuns_drafts[slots].any():
            return False
        if not speculation.adaptive or self._pays(self._accepted[slots].mean(), len(slots)):
            return True
        return not speculation.has_hindsight and self._waited >= self._wait

    def complete(self, step: SchedulerOutput) -> SchedulerOutput:
        """Add what the drafter needs to a step in which all rows decode."""
        speculation = self._speculation
        if not step.speculates:
            if not speculation.adaptive or len(step.slots) > speculation.max_rows:
                return step
            self._waited += int(step.max_samples.max())
            if not speculation.has_hindsight or self._waited < _SHORTEST_WAIT:
                return step
        self._waited = 0
        return step._replace(reviews=not step.speculates, draft_groups=self._groups.copy())

    def update(self, step: SchedulerOutput, tally: DraftTally, has_slot: np.ndarray) -> None:
        """Only the rows that still have their slots count."""
        rounds, drafted, accepted = (column[has_slot] for column in tally)
        slots, kept = step.slots[has_slot], _KEPT_SHARE**rounds
        latest = accepted / np.maximum(rounds, 1)
        self._accepted[slots] = kept * self._accepted[slots] + (1 - kept) * latest
        if step.speculates and len(slots):
            self.draft_tokens += int(drafted.sum())
            self.accepted_draft_tokens += int(accepted.sum())
            has_paid = self._pays(latest.mean(), len(slots))
            self._wait = _SHORTEST_WAIT if has_paid else min(2 * self._wait, _LONGEST_WAIT)

    def _pays(self, accepted: float, rows: int) -> bool:
        return bool(1 + accepted > self._speculation.costs[rows - 1])
