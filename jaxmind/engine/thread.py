"""Turns a loop in the background, and sleeps while it has no work."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from jaxmind.engine.core import EngineCore, Work

logger = logging.getLogger(__name__)


class EngineThread:
    def __init__(self, loop: EngineCore, on_step: Callable[[Work], None]) -> None:
        self._loop, self._on_step, self._stopping = loop, on_step, False
        # Unlike an Event, this is safe to ring from inside the garbage collector.
        self._doorbell: SimpleQueue[None] = SimpleQueue()
        loop.on_change = self._ring = partial(self._doorbell.put, None)
        self._thread = threading.Thread(target=self._run, name="jaxmind-loop", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Waits for the step under way."""
        self._stopping = True
        self._ring()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        try:
            while not self._stopping:
                while not self._doorbell.empty():
                    self._doorbell.get()
                # A step takes in all that has rung so far, and any later change rings again.
                self._on_step(self._loop.step())
                if self._loop.idle and not self._stopping:
                    self._doorbell.get()
        except BaseException as error:
            logger.exception("The engine's loop has died, and its requests fail")
            self._loop.abandon("error", f"the engine's loop has died: {error!r}")
