"""Messages between processes, through the key-value store of JAX's own coordinator.

What one process sends to another arrives in order. Each write is a key, which its reader deletes.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import count
from queue import SimpleQueue
from typing import Any

import jax

from jaxmind.engine.cluster.wire import decode, encode
from jaxmind.runtime.jax_internals import coordination_client

_LONGEST_WAIT_MS = 3_600_000  # The store has no wait without an end, so this one is repeated.
_PIECE_BYTES = 2**26  # Hidden states can pass the 2 GiB that one request to the store holds.
_MORE, _LAST = b"+", b"."  # The first byte of a piece.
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
        """Waits until what has been sent is out. What has not been received is dropped."""
        self._outbox.put(None)
        for thread in self._threads:
            thread.join()
        if self._threads:
            self._threads = []
            self._delete(f"{self._name}/{self._index}")

    def _guarded(self, job: Callable[..., None], *arguments: int) -> None:
        try:
            job(*arguments)
        except Exception as error:
            self._fail(error)

    def _key(self, sender: int, receiver: int, number: int) -> str:
        return f"{self._name}/{receiver}/{sender}/{number}"

    def _set(self, key: str, piece: bytes) -> None:
        self._store.key_value_set_bytes(key, piece, allow_overwrite=True)

    def _delete(self, key: str) -> None:
        """With all keys below it."""
        with suppress(jax.errors.JaxRuntimeError):  # It only tidies up.
            self._store.key_value_delete(key)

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
                    for piece in _in_pieces(encode(messages)):
                        self._set(self._key(self._index, peer, next(numbers[peer])), piece)
        finally:
            self._is_closed = True
            for peer, number in self._num_read.items():  # Wakes the readers.
                self._set(self._key(peer, self._index, number), _MORE)

    def _read(self, peer: int) -> None:
        gathered = bytearray()
        while not self._is_closed:
            key = self._key(peer, self._index, self._num_read[peer])
            try:
                piece = self._store.blocking_key_value_get_bytes(key, _LONGEST_WAIT_MS)
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" in str(error):
                    continue
                raise
            gathered += piece[1:]
            if piece[:1] == _LAST:
                for message in decode(gathered):
                    self._receive(decode(message))
                gathered.clear()
            self._num_read[peer] += 1
            self._delete(key)


def _in_pieces(data: bytes) -> Iterator[bytes]:
    for start in range(0, len(data), _PIECE_BYTES):
        end = start + _PIECE_BYTES
        yield (_MORE if end < len(data) else _LAST) + data[start:end]
