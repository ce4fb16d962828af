"""Watches which process lowers an engine's programs."""

from multiprocessing.connection import wait
from types import SimpleNamespace

from jaxmind.runtime.lowering_pool import LoweringPool
from jaxmind.runtime.programs import Programs


def watch_lowering(monkeypatch, *, patient):
    """Records the keys that this process lowers, those that workers do, and the workers'
    processes. A `patient` engine waits for its workers to come up before it lowers anything."""
    seen = SimpleNamespace(here=[], by_workers={}, processes=[])
    start, lower_all = LoweringPool._start, Programs.lower_all
    own_lower, lowered_here = Programs.lower, []

    def watched_start(pool, placement):
        start(pool, placement)
        seen.processes.append(pool._workers[pool._starting[-1]].process)
        if patient:
            wait(pool._starting[-1:])

    def lower(programs, *arguments):  # A bound method is pickled by this name.
        lowered_here.append(own_lower(programs, *arguments))
        return lowered_here[-1]

    def watched_lower_all(programs, keys, workers):
        for key, lowered in lower_all(programs, keys, workers):
            if any(lowered is each for each in lowered_here):
                seen.here.append(key)
            else:
                seen.by_workers[key] = lowered
            yield key, lowered

    monkeypatch.setattr(LoweringPool, "_start", watched_start)
    monkeypatch.setattr(Programs, "lower", lower)
    monkeypatch.setattr(Programs, "lower_all", watched_lower_all)
    return seen
