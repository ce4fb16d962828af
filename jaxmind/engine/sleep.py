"""Puts all replicas to sleep and wakes them, with vLLM's levels, modes and tags.

Level 0 only stops the steps. Level 1 also frees the KV pool, and level 2 the weights too.
"""

import threading
from collections.abc import Sequence
from typing import Literal, get_args

from jaxmind.engine.client import EngineClient
from jaxmind.engine.engine_thread import PauseWhen
from jaxmind.engine.weight_updater import WeightUpdater
from jaxmind.interrupts import uninterrupted
from jaxmind.runtime.memory import explain_exhaustion
from jaxmind.validation import check_choice, check_int, check_strings

SleepMode = Literal["keep", "abort", "wait"]  # What becomes of the open requests.
_TAGS = ("weights", "kv_cache", "scheduling")


def sleep(client: EngineClient, updater: WeightUpdater, level: int, mode: SleepMode) -> None:
    check_int("level", level, 0, 2)
    check_choice("mode", mode, get_args(SleepMode))
    if level == 2:
        updater.writer.check_restorable()
    if mode == "abort":
        client.abort_all()
    when = PauseWhen.CAUGHT_UP if level else PauseWhen.SETTLED
    with client.paused(PauseWhen.IDLE if mode == "wait" else when), uninterrupted():
        if mode == "wait" and client.has_requests:
            raise RuntimeError("the engine is asleep, so no request can finish: call wake() first")
        client.sleeper = client.sleeper or threading.current_thread()
        for core in client.cores:
            core.sleep(frees_pool=level > 0)
        if level == 2:
            updater.writer.free()
            for core in client.cores:
                core.runner.free_adapters()


def wake(client: EngineClient, updater: WeightUpdater, tags: Sequence[str] | None) -> None:
    named = check_strings("tags", tags)
    for tag in named:
        check_choice("tags", tag, _TAGS)
    with client.paused(), uninterrupted():
        if set(named) == {"weights"}:
            updater.writer.allocate()
            return
        updater.check_complete()
        try:
            with explain_exhaustion("the KV pool", "free some, and call wake() again"):
                for core in client.cores:
                    core.wake()
        except MemoryError:
            for core in client.cores:
                core.sleep()
            raise
        client.sleeper = None
