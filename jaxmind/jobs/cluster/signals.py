"""Hears SIGINT and SIGTERM at once, even while the main thread waits inside XLA."""

import os
import signal
import threading
from collections.abc import Callable

_STOPS = signal.SIGINT, signal.SIGTERM


def on_first_signal(hear: Callable[[signal.Signals], None]) -> None:
    """`hear` runs in a thread of its own. Python's handlers still run, and one must be set."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)

    def watch() -> None:
        while (number := os.read(reading, 1)[0]) not in _STOPS:
            pass
        hear(signal.Signals(number))

    threading.Thread(target=watch, name="jaxmind-signals", daemon=True).start()


def do_nothing(_number: int, _frame: object) -> None:
    """A handler that leaves the signal to `on_first_signal`."""
