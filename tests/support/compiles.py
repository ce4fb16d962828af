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
    Scales and recurrent states may be smaller than other scratch, so their copies are sought."""
    runner = llm._client.cores[0].runner
    shards = jax.tree.map(lambda pool: pool.addressable_shards[0].data, runner.caches)
    paged = shards[runner.programs.copied_pools["copy_page"]]
    least_kv = min(max(pool.nbytes for pool in jax.tree.leaves(layer)) for layer in paged)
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
        pools = jax.tree.leaves(paged if key.kind == "copy_page" else shards)
        assert memory.alias_size_in_bytes >= sum(pool.nbytes for pool in pools), key
        assert memory.temp_size_in_bytes < least_kv, key
        if small := {pool.size for pool in pools if pool.nbytes <= memory.temp_size_in_bytes}:
            assert small.isdisjoint(_sizes_of_copies(runner.programs[key])), key


def _sizes_of_copies(program):
    shapes = re.findall(r"\[([\d,]+)\]\S* copy\(", program.as_text())
    return {math.prod(map(int, shape.split(","))) for shape in shapes}
