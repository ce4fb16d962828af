"""Counts what XLA compiles, without trusting the engine's own count."""

import math
import re
from contextlib import contextmanager

import jax


@contextmanager
def compilations():
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def assert_pool_stays_in_place(llm):
    """Every compiled program updates the pools in place, and has no scratch as big as a layer's KV.
    Pools of recurrent state are smaller than other scratch, so their copies are looked for."""
    runner = llm._client.cores[0].runner
    paged, states = (
        [pool.addressable_shards[0].data for pool in jax.tree.leaves(runner.caches[part])]
        for part in runner.programs.copied_pools.values()
    )
    kinds = {
        "forward",
        "decode",
        "copy_page",
        *(["speculate"] if runner.limits.speculation else []),
    }
    keys = [key for key in runner.programs.compiled if key.kind in kinds]
    assert {key.kind for key in keys} == kinds
    for key in keys:
        memory = runner.programs[key].memory_analysis()
        touched = paged if key.kind == "copy_page" else paged + states
        assert memory.alias_size_in_bytes >= sum(pool.nbytes for pool in touched), key
        assert memory.temp_size_in_bytes < min(pool.nbytes for pool in paged), key
        if states:
            copied = re.findall(r"\[([\d,]+)\]\S* copy\(", runner.programs[key].as_text())
            sizes = {math.prod(map(int, shape.split(","))) for shape in copied}
            assert sizes.isdisjoint(pool.size for pool in states), key
