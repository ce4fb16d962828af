"""Counts what XLA compiles, without trusting the engine's own count."""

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
    """Every compiled program updates the pool in place, and has no scratch as big as a layer's."""
    runner = llm._client.cores[0].runner
    sizes = [pool.addressable_shards[0].data.nbytes for pool in jax.tree.leaves(runner.caches)]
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
        assert memory.alias_size_in_bytes >= sum(sizes), key
        assert memory.temp_size_in_bytes < min(sizes), key
