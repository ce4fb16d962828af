"""Carries calls from the engine's threads to the event loop, without ever making them wait."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any


class Relay:
    """Wakes the event loop once for a whole step. Waking it for each stream would have the
    engine give up the GIL hundreds of times a step."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._calls: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._woken = False

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        self._calls.append((function, arguments))
        if not self._woken:
            self._woken = True
            with suppress(RuntimeError):  # The loop has closed, so nobody is listening.
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        # Reset first, so that a call that misses this round wakes the loop again.
        self._woken = False
        for _ in range(len(self._calls)):
            function, arguments = self._calls.popleft()
            function(*arguments)
