"""Which adapter holds each of the device's places, and who may pass a sequence that waits for one.

A place changes hands when no running sequence uses it, the least recently used first. The device
runs steps in order, so that may happen while an earlier step is still in flight.
"""

from collections import OrderedDict
from itertools import islice

import numpy as np

from jaxmind.request import Adapter
from jaxmind.scheduling.sequence import Sequence
from jaxmind.scheduling.step import AdapterChanges

NO_ADAPTER = -1
_LOOKAHEAD = 8  # How far down the queue to look for others, in multiples of the slots.


class AdapterPlaces:
    def __init__(self, num_places: int, num_slots: int) -> None:
        self._places: dict[bytes, int] = {}  # By adapter key, the least recently used first.
        self._users = [0] * num_places
        self._by_slot = np.full(num_slots, NO_ADAPTER, np.int32)
        self._loads: list[tuple[int, Adapter]] = []
        self._num_passed = 0  # Since a place last changed hands.
        self._draining: int | None = None  # A place that takes no more of those who pass.

    def can_seat(self, seq: Sequence) -> bool:
        return seq.adapter is None or seq.adapter.key in self._places or 0 in self._users

    def let_others_pass(self, waiting: OrderedDict[Sequence, None], most: int) -> bool:
        """The first in line has to wait for a place, so move some that need none ahead of it.
        Returns whether there were any.

        Once a batch's worth has passed, one place is left to drain, so that nobody starves.
        """
        num_slots, passing = len(self._by_slot), list[Sequence]()
        for seq in islice(waiting, _LOOKAHEAD * num_slots):
            if len(passing) == most:
                break
            if self._draining is None and self._num_passed >= num_slots:
                self._draining = self._users.index(min(self._users))
            if seq.adapter is None:
                passing.append(seq)
            elif self._places.get(seq.adapter.key) not in (None, self._draining):
                passing.append(seq)
                self._num_passed += 1
        for seq in reversed(passing):
            waiting.move_to_end(seq, last=False)
        return bool(passing)

    def seat(self, seq: Sequence) -> None:
        place = NO_ADAPTER
        if adapter := seq.adapter:
            if adapter.key not in self._places:
                self._load(adapter)
            place = self._places[adapter.key]
            self._users[place] += 1
        self._by_slot[seq.slot] = place

    def vacate(self, seq: Sequence) -> None:
        if adapter := seq.adapter:
            place = self._places[adapter.key] = self._places.pop(adapter.key)  # Now the newest.
            self._users[place] -= 1

    def take_changes(self) -> AdapterChanges:
        loads, self._loads = self._loads, []
        return AdapterChanges(loads, self._by_slot.copy())

    def _load(self, adapter: Adapter) -> None:
        place = len(self._places)
        if place == len(self._users):
            idle = next(key for key, held in self._places.items() if not self._users[held])
            place = self._places.pop(idle)
        self._places[adapter.key] = place
        self._loads.append((place, adapter))
        self._num_passed, self._draining = 0, None
