"""The entries that hold recurrent states: one for each running sequence, and snapshots in the rest.

A snapshot is of use only beside the KV of the same tokens. So it hangs on the page that holds its
last token, and whatever finds that page finds it too: a prefix, a session or a fork.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from jaxmind.scheduling.block_pool import BlockPool
from jaxmind.scheduling.limits import Limits


class Snapshot(NamedTuple):
    length: int  # The tokens that the state has taken in.
    entry: int


NO_SNAPSHOT = Snapshot(0, 0)


class StatePool(BlockPool):
    def __init__(self, limits: Limits) -> None:
        super().__init__(limits.states)
        self._page_size = limits.page_size
        # Most snapshots are never used, and would soon push out the few that are.
        self._favoured: OrderedDict[int, None] = OrderedDict()
        self._most_favoured = (limits.states - limits.seats + 1) // 2
        self._lengths_by_page: dict[int, set[int]] = {}  # Some may have been evicted since.

    def latest(self, pages: list[int], longest: int) -> Snapshot:
        """The longest snapshot of at most so many of the tokens in these pages."""
        for page in reversed(pages[: -(-longest // self._page_size)]):
            for length in sorted(self._lengths_by_page.get(page, ()), reverse=True):
                if length <= longest and (entry := self.find((page, length))):
                    return Snapshot(length, entry)
        return NO_SNAPSHOT

    def favour(self, entry: int) -> None:
        """A sequence starts from this snapshot, or waits to. It is evicted after the others."""
        self._favoured[entry] = None
        self._favoured.move_to_end(entry)
        if len(self._favoured) > self._most_favoured:
            self._favoured.popitem(last=False)

    @property
    def has_unused(self) -> bool:
        """Whether `take` would spare the favoured snapshots."""
        return bool(self.free or self._oldest_unused())

    def take(self) -> int:
        if not self.free and (unused := self._oldest_unused()):
            self.cached.move_to_end(unused, last=False)
        entry = super().take()
        self._favoured.pop(entry, None)
        return entry

    def attach(self, snapshot: Snapshot, page: int) -> None:
        """The entry must be held or cached. Once it is released, it stays until it is needed."""
        self.publish(snapshot.entry, (page, snapshot.length))
        self._lengths_by_page.setdefault(page, set()).add(snapshot.length)

    def detach(self, pages: Iterable[int]) -> None:
        """Take all snapshots off these pages."""
        for page in self._lengths_by_page.keys() & pages:
            self.forget((page, length) for length in self._lengths_by_page.pop(page))

    def _oldest_unused(self) -> int:
        return next((entry for entry in self.cached if entry not in self._favoured), 0)
