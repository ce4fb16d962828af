"""Stalls an LLM's engine thread, so that a test can act at a known point of a request."""

import threading
from contextlib import contextmanager
from itertools import count


@contextmanager
def held_before_step(llm, number):
    """Steps count from 1. Yields an event that is set once that step is waiting to begin."""
    core, reached, released = llm._client.cores[0], threading.Event(), threading.Event()
    step, numbers = core.step, count(1)

    def stall():
        if next(numbers) == number:
            reached.set()
            released.wait()
        return step()

    core.step = stall
    try:
        yield reached
    finally:
        del core.step
        released.set()
