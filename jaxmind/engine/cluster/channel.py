"""Messages between processes, through the key-value store of JAX's own coordinator.

What one process sends to another arrives in order. Each message is a key, which its reader deletes.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count
from queue import SimpleQueue
from typing import Any

import jax

from jaxmind.engine.cluster.wire import decode, encode
from jaxmind.runtime.jax_internals import coordination_client

_LONGEST_WAIT_MS = 3_600_000  # The store has no wait without an end, so this one is repeated.
_channels = count()  # Every process opens its channels in the same order.


class Channel:
    def __init__(self, receive: Callable[[Any], None], fail: Callable[[Exception], None]) -> None:
        """`receive` gets each message, on a thread for its sender."""
        self._store, self._name = coordination_client(), f"jaxmind/{next(_channels)}"
        self._receive, self._fail, self._index = receive, fail, jax.process_index()
        self.peers = [peer for peer in range(jax.process_count()) if peer != self._index]
        self._outbox: SimpleQueue[tuple[bytes, list[int]] | None] = SimpleQueue()
        self._num_read = dict.fromkeys(self.peers, 0)
        self._is_closed = False
        self._threads = [
            threading.Thread(target=self._guarded, args=job, name="jaxmind-cluster", daemon=True)
            for job in [(self._write,), *((self._read, peer) for peer in self.peers)]
        ]

    def open(self) -> None:
        for thread in self._threads:
            thread.start()

    def send(self, message: Any, to: Iterable[int]) -> None:
        """Takes no lock, and does not wait."""
        if receivers := list(to):
            self._outbox.put((encode(message), receivers))

    def close(self) -> None:
        """What has been sent still goes out. Nothing more is received."""
        self._is_closed = True
        self._outbox.put(None)

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _guarded(self, job: Callable[..., None], *arguments: int) -> None:
        try:
            job(*arguments)
        except Exception as error:
            self._fail(error)

    def _key(self, sender: int, receiver: int, number: int) -> str:
        return f"{self._name}/{sender}/{receiver}/{number}"

    def _set(self, key: str, messages: list[bytes]) -> None:
        self._store.key_value_set_bytes(key, encode(messages), allow_overwrite=True)

    def _write(self) -> None:
        """Messages that gather during one write share the next."""
        numbers, items = {peer: count() for peer in self.peers}, []
        try:
            while None not in items:
                items = [self._outbox.get()]
                items += [self._outbox.get() for _ in range(self._outbox.qsize())]
                by_receiver = defaultdict(list)
                for message, receivers in filter(None, items):
                    for peer in receivers:
                        by_receiver[peer].append(message)
                for peer, messages in by_receiver.items():
                    self._set(self._key(self._index, peer, next(numbers[peer])), messages)
        finally:
            self._is_closed = True
            for peer, number in self._num_read.items():  # Wakes the readers.
                self._set(self._key(peer, self._index, number), [])

    def _read(self, peer: int) -> None:
        while not self._is_closed:
            key = self._key(peer, self._index, self._num_read[peer])
            try:
                data = self._store.blocking_key_value_get_bytes(key, _LONGEST_WAIT_MS)
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" in str(error):
                    continue
                raise
            for message in decode(data):
                if not self._is_closed:
                    self._receive(decode(message))
            self._num_read[peer] += 1
            with suppress(jax.errors.JaxRuntimeError):  # The next read would say why.
                self._store.key_value_delete(key)
