"""The processes of one engine: they compare their calls, and hear when one of them has left.

A process that is killed says nothing. JAX then ends the others, once its heartbeats are missed.
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NoReturn

import jax

from jaxmind.config import EngineConfig
from jaxmind.engine.cluster.channel import Channel
from jaxmind.runtime.devices import spans_processes
from jaxmind.validation import brief

logger = logging.getLogger(__name__)

_QUIET_SECONDS = 60  # A process that waits longer for another says so.
_RULE = "every process must make the same calls, with the same arguments and in the same order"


class ProcessLost(RuntimeError):
    """A process has left, and the engine has ended."""


class ProcessGroup:
    def __init__(self) -> None:
        self.index = jax.process_index()
        # By the kind of message, which is followed by their arguments.
        self.handlers: dict[str, Callable[..., None]] = {
            "share": self._note_share,
            "leave": self._note_departure,
            "farewell": self._note_farewell,
        }
        self.on_departure: Callable[[], None] = lambda: None
        # Called in all processes when they differ, with one number that is new each time.
        self.on_difference: Callable[[int], None] = lambda number: None
        self.departed: dict[int, str] = {}  # Why each has left. This process may be among them.
        self._farewells: set[int] = set()  # From those that have heard this process leave.
        self._shares: dict[int, dict[int, Any]] = defaultdict(dict)  # By exchange, then sender.
        self._num_exchanges, self._changed = 0, threading.Condition()
        self._channel = Channel(self._receive, lambda error: self.leave(f"has failed: {error!r}"))
        self.peers = self._channel.peers
        self._channel.open()

    def send(self, message: Any, to: Iterable[int]) -> None:
        """To those that have not left. Takes no lock, and does not wait."""
        self._channel.send(message, (peer for peer in to if peer not in self.departed))

    def send_or_raise(self, message: Any, to: list[int]) -> None:
        """Unless this raises, all get the message, even one that is about to `join`."""
        with self._changed:
            if self.departed.keys() & {self.index, *to}:
                raise ProcessLost(self.first_departure)
            self.send(message, to)

    def exchange(self, call: str, value: Any = None, timeout: float | None = None) -> list[Any]:
        """Each process's value, once all have got as far as this call."""
        with self._changed:
            self.check_whole()
            number = self._num_exchanges + 1
            self.send(("share", self.index, number, (call, value)), self.peers)
            self._num_exchanges = number
            shares = self._shares[number]
            shares[self.index] = call, value

            def is_over() -> bool:
                return len(shares) > len(self.peers) or self._cannot_complete(shares)

            try:
                if not self._changed.wait_for(is_over, timeout or _QUIET_SECONDS):
                    late = min(set(self.peers) - shares.keys())
                    if timeout:
                        raise TimeoutError(f"process {late} has not come to {call}")
                    logger.warning("Still waiting for process %d to come to %s", late, call)
                    self._changed.wait_for(is_over)
            except BaseException:  # The others may count on a call that will not be made.
                self.leave(f"has left during {call}")
                raise
            del self._shares[number]
            if len(shares) <= len(self.peers):
                self.check_whole()
        calls, values = zip(*(share for _, share in sorted(shares.items())), strict=True)
        if (odd := _first_odd(calls)) is not None:
            self._refuse(f"process 0 is in {calls[0]}, and process {odd} in {calls[odd]}")
        return list(values)

    def agree(self, call: str, facts: Mapping[str, Any], offer: Any = None) -> Any:
        """Raise in every process unless all have the same facts. Returns process 0's `offer`."""
        all_facts, offers = zip(*self.exchange(call, (facts, offer)), strict=True)
        self.compare(call, all_facts)
        return offers[0]

    def compare(self, call: str, all_facts: Sequence[Mapping[str, Any]]) -> None:
        """Raise unless these, from an exchange, are equal. A fact that is a digest is not shown."""
        for name in dict.fromkeys(chain.from_iterable(all_facts)):
            values = [each.get(name) for each in all_facts]
            if (odd := _first_odd(values)) is not None:
                shown = f" ({brief(values[0])} and {brief(values[odd])})"
                self._refuse(
                    f"processes 0 and {odd} differ in {name}"
                    f"{'' if isinstance(values[0], bytes) else shown}, in {call}"
                )

    def check_whole(self) -> None:
        if self.departed:
            raise ProcessLost(self.first_departure)

    @property
    def first_departure(self) -> str:
        index, reason = next(iter(self.departed.items()))
        return f"the engine has ended, since process {index} {reason}"

    def leave(self, reason: str) -> None:
        """Does not wait, so any thread may call it. Messages still arrive, until `join`."""
        with self._changed:
            if self.index in self.departed:
                return
            self.send(("leave", self.index, reason), self.peers)
            self._note_departure(self.index, reason)

    def join(self, patience: float = 0) -> None:
        """After `leave`. Waits so many seconds for the last messages of the others."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._farewells.union(self.departed).issuperset(self.peers), patience
            )
        self._channel.close()

    def _refuse(self, difference: str) -> NoReturn:
        self.on_difference(self._num_exchanges)
        raise ValueError(f"{difference}: {_RULE}")

    def _cannot_complete(self, shares: Mapping[int, Any]) -> bool:
        return self.index in self.departed or not self.departed.keys() <= shares.keys()

    def _receive(self, message: tuple[Any, ...]) -> None:
        kind, *arguments = message
        self.handlers[kind](*arguments)

    def _note_share(self, sender: int, number: int, share: Any) -> None:
        with self._changed:
            self._shares[number][sender] = share
            self._changed.notify_all()

    def _note_departure(self, sender: int, reason: str) -> None:
        with self._changed:
            if sender != self.index and self.index not in self.departed:
                self.send(("farewell", self.index), [sender])
            self.departed[sender] = reason
            self._changed.notify_all()
            self.on_departure()

    def _note_farewell(self, sender: int) -> None:
        with self._changed:
            self._farewells.add(sender)
            self._changed.notify_all()


@contextmanager
def starting_together(config: EngineConfig) -> Iterator[ProcessGroup | None]:
    """None for an engine within this process. If the start fails here, the others hear why."""
    if not spans_processes(config):
        yield None
        return
    group = ProcessGroup()
    try:
        yield group
    except BaseException as error:
        group.leave(f"has failed to start: {error!r}")
        group.join()
        raise


def _first_odd(values: Any) -> int | None:
    return next((index for index, value in enumerate(values) if value != values[0]), None)
