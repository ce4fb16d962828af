"""Runs users' callbacks in order, on a thread of their own, where they cannot stall the engine."""

import logging
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue

logger = logging.getLogger(__name__)

_PATIENCE = 10.0  # Seconds. A callback that never returns must not hang `close`.


class Callbacks:
    def __init__(self) -> None:
        self._queue: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = threading.Thread(
            target=_serve, args=[self._queue], name="jaxmind-callbacks", daemon=True
        )
        self._thread.start()
        self._stop = weakref.finalize(self, self._queue.put, None)
        self._stop.atexit = False  # The engine's threads may still call `run` while Python exits.

    def run(self, callback: Callable[[], object]) -> None:
        if self._stop.alive:
            self._queue.put(callback)
        else:  # Its request came while the engine was closing.
            callback()

    def close(self) -> None:
        """Waits for those that are queued."""
        self._stop()
        if self._thread is not threading.current_thread():
            self._thread.join(_PATIENCE)


def _serve(queue: SimpleQueue[Callable[[], object] | None]) -> None:
    while (callback := queue.get()) is not None:
        try:
            callback()
        except BaseException:
            logger.exception("A request's callback raised")
        del callback  # It may be all that keeps an engine alive.
